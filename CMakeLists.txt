cmake_minimum_required(VERSION 3.25)
project(tilehound VERSION 0.1.0 LANGUAGES C CXX)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/bin")
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/lib")
add_compile_options(-Wall -Wextra -Wno-missing-field-initializers)

find_package(Threads REQUIRED)
find_path(TILEHOUND_CUDA_INCLUDE cuda.h HINTS /usr/local/cuda/include REQUIRED)
find_library(TILEHOUND_SQLITE NAMES libsqlite3.a sqlite3 REQUIRED)
find_library(TILEHOUND_ZLIB NAMES libz.a z REQUIRED)

set(generated "${PROJECT_BINARY_DIR}/generated")
file(GLOB_RECURSE kernel_files CONFIGURE_DEPENDS kernels/*)
add_custom_command(
  OUTPUT "${generated}/embedded.cpp"
  BYPRODUCTS "${generated}/knobs/hopper.hpp" "${generated}/knobs/portable.hpp"
  COMMAND "${CMAKE_COMMAND}" "-DKERNELS=${PROJECT_SOURCE_DIR}/kernels" "-DOUTPUT=${generated}/embedded.cpp"
          "-DKNOBS=${generated}/knobs" -P "${PROJECT_SOURCE_DIR}/cmake/generate_kernel_files.cmake"
  DEPENDS ${kernel_files} cmake/generate_kernel_files.cmake cmake/wgmma_shapes.cmake
  VERBATIM)

# A layer is every source under src/<name>, and links what follows its name.
function(add_layer name)
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS src/${name}/*.cpp)
  add_library(th_${name} STATIC ${sources} src/base/error.hpp)
  set_target_properties(th_${name} PROPERTIES LINKER_LANGUAGE CXX)
  target_link_libraries(th_${name} PUBLIC ${ARGN})
endfunction()

add_layer(base Threads::Threads ${CMAKE_DL_LIBS})
target_include_directories(th_base PUBLIC include kernels src "${generated}")
target_include_directories(th_base SYSTEM PUBLIC "${TILEHOUND_CUDA_INCLUDE}")
add_layer(gpu th_base)
add_layer(jit th_base)
target_sources(th_jit PRIVATE "${generated}/embedded.cpp")
add_layer(vendor th_gpu)
add_layer(ops th_jit th_vendor)
add_layer(db th_ops "${TILEHOUND_SQLITE}")
add_layer(runtime th_db)
add_layer(sources th_ops "${TILEHOUND_ZLIB}")
add_layer(referee th_ops)
add_layer(search th_referee th_db)

foreach(part IN ITEMS cli tests)
  if(EXISTS "${PROJECT_SOURCE_DIR}/${part}/CMakeLists.txt")
    add_subdirectory(${part})
  endif()
endforeach()
