cmake_minimum_required(VERSION 3.25)
project(tilehound VERSION 0.1.0 LANGUAGES C CXX)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_BUILD_RPATH_USE_ORIGIN ON)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/bin")
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/lib")
add_compile_options(-Wall -Wextra -Wno-missing-field-initializers -ffunction-sections -fdata-sections)
add_link_options(LINKER:--gc-sections)
include(GNUInstallDirs)

option(TILEHOUND_SANITIZE "Build with AddressSanitizer and UndefinedBehaviorSanitizer" OFF)
if(TILEHOUND_SANITIZE)
  add_compile_options(-fsanitize=address,undefined -fno-sanitize-recover=all -fno-omit-frame-pointer)
  add_link_options(-fsanitize=address,undefined)
else()
  # What is installed then needs only glibc. The sanitizers need the shared C++ runtime.
  set(static_cxx_runtime -static-libstdc++ -static-libgcc)
endif()

find_package(Threads REQUIRED)
# Only CUDA's headers are needed to build. scripts/setup.sh fills build/wheels where there is no toolkit.
find_path(TILEHOUND_CUDA_INCLUDE cuda.h REQUIRED PATH_SUFFIXES include
          HINTS "${PROJECT_SOURCE_DIR}/build/wheels/nvidia/cu13" ENV CUDA_HOME ENV CUDA_PATH /usr/local/cuda)
find_library(TILEHOUND_SQLITE NAMES libsqlite3.a sqlite3 REQUIRED)
find_library(TILEHOUND_ZLIB NAMES libz.a z REQUIRED)

set(generated "${PROJECT_BINARY_DIR}/generated")
file(GLOB_RECURSE kernel_files CONFIGURE_DEPENDS kernels/*)
file(GLOB knob_headers kernels/*/*/family.json)
list(TRANSFORM knob_headers REPLACE ".*/(.*)/family.json" "${generated}/knobs/\\1.hpp")
add_custom_command(
  OUTPUT "${generated}/embedded.cpp"
  BYPRODUCTS ${knob_headers}
  COMMAND "${CMAKE_COMMAND}" "-DKERNELS=${PROJECT_SOURCE_DIR}/kernels" "-DOUTPUT=${generated}/embedded.cpp"
          "-DKNOBS=${generated}/knobs" -P "${PROJECT_SOURCE_DIR}/cmake/generate_kernel_files.cmake"
  DEPENDS ${kernel_files} cmake/generate_kernel_files.cmake cmake/wgmma_shapes.cmake
          cmake/wgmma_register_shapes.cmake cmake/wgmma_tf32_shapes.cmake cmake/wgmma_sparse_shapes.cmake
  VERBATIM)

# A layer is every source under src/<name>, and links what follows its name.
function(add_layer name)
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS src/${name}/*.cpp)
  list(FILTER sources EXCLUDE REGEX "/src/(runtime/api|ops/[a-z_]+/[a-z_]+_module)/")
  add_library(th_${name} STATIC ${sources})
  target_link_libraries(th_${name} PUBLIC ${ARGN})
endfunction()

add_layer(base Threads::Threads ${CMAKE_DL_LIBS})
target_include_directories(th_base PUBLIC include kernels src "${generated}")
target_include_directories(th_base SYSTEM PUBLIC "${TILEHOUND_CUDA_INCLUDE}")
target_compile_definitions(th_base PRIVATE TILEHOUND_LIBRARY_FOLDER="${CMAKE_INSTALL_LIBDIR}")
# These two configure a header-only library before they include it.
set_source_files_properties(src/base/format.cpp src/base/hash.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
add_layer(gpu th_base)
add_layer(jit th_base)
target_sources(th_jit PRIVATE "${generated}/embedded.cpp")
add_layer(vendor th_gpu)
add_layer(ops th_jit th_vendor)
add_layer(db th_ops "${TILEHOUND_SQLITE}")
add_layer(policy th_ops)
include(cmake/policy.cmake)
add_layer(runtime th_db th_policy)
add_layer(sources th_ops "${TILEHOUND_ZLIB}")
add_layer(referee th_ops)
add_layer(search th_referee th_db th_policy th_sources)
add_layer(evolve th_search)
include(cmake/notes.cmake)

file(GLOB_RECURSE standalone_files CONFIGURE_DEPENDS standalone/* src/ops/* src/gpu/* include/*)
add_custom_command(
  OUTPUT "${generated}/standalone.cpp"
  COMMAND "${CMAKE_COMMAND}" "-DROOT=${PROJECT_SOURCE_DIR}" "-DOUTPUT=${generated}/standalone.cpp"
          -P "${PROJECT_SOURCE_DIR}/cmake/embed_standalone.cmake"
  DEPENDS ${standalone_files} cmake/embed_standalone.cmake
  VERBATIM)
add_layer(emit th_evolve)
target_sources(th_emit PRIVATE "${generated}/standalone.cpp")

# The C library. Hiding the archives' symbols is also what lets Debian's libsqlite3.a, which is compiled for
# programs, link into a shared library.
file(GLOB api_sources CONFIGURE_DEPENDS src/runtime/api/*.cpp)
add_library(tilehound SHARED ${api_sources})
add_library(tilehound::tilehound ALIAS tilehound)
target_link_libraries(tilehound PRIVATE th_runtime)
target_include_directories(tilehound PUBLIC "$<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>")
target_link_options(tilehound PRIVATE ${static_cxx_runtime} LINKER:--exclude-libs,ALL LINKER:--no-undefined
                    "LINKER:--version-script=${PROJECT_SOURCE_DIR}/cmake/exports.map")
set_target_properties(tilehound PROPERTIES VERSION ${PROJECT_VERSION} SOVERSION 0
                      LINK_DEPENDS "${PROJECT_SOURCE_DIR}/cmake/exports.map")

add_subdirectory(dropin)
add_subdirectory(cli)
target_link_options(tilehound_cli PRIVATE ${static_cxx_runtime})
if(NOT TILEHOUND_SANITIZE)
  add_subdirectory(src/ops/attention/cudnn_module)
endif()
set(TILEHOUND_PYTHON "" CACHE FILEPATH "A Python with nanobind, for which to build the package in python/")
if(SKBUILD OR TILEHOUND_PYTHON)
  add_subdirectory(python)
endif()
if(NOT SKBUILD AND NOT TILEHOUND_SANITIZE)
  add_subdirectory(benchmarks)
  add_subdirectory(tools)
endif()
if(NOT SKBUILD)
  add_subdirectory(examples)
  enable_testing()
  add_subdirectory(tests)
endif()
include(cmake/install.cmake)
