# Each folder here that has a *_test.cpp becomes the program <folder>_tests, which links the layer of the same
# name. A folder's extra.cmake may add to that program, whose name it finds in `target`.
find_package(GTest REQUIRED)

set(TILEHOUND_TEST_OPTIMIZATION -O1 CACHE STRING "The optimisation flag for test code")
add_compile_options(${TILEHOUND_TEST_OPTIMIZATION})
# Libraries and programs can share the precompiled header only if their flags are the same.
set(CMAKE_POSITION_INDEPENDENT_CODE OFF)

file(GLOB support_sources CONFIGURE_DEPENDS support/*.cpp)
add_library(test_support STATIC ${support_sources})
target_include_directories(test_support PUBLIC .)
target_link_libraries(test_support PUBLIC th_gpu th_jit GTest::gtest)
target_compile_definitions(test_support PUBLIC TILEHOUND_SOURCE_FOLDER="${PROJECT_SOURCE_DIR}")
target_precompile_headers(test_support PRIVATE <gtest/gtest.h> <chrono> <filesystem> <future> <random>)

add_library(test_main OBJECT main.cpp)
target_link_libraries(test_main PUBLIC test_support)
add_library(test_main_with_referee OBJECT main.cpp)
target_link_libraries(test_main_with_referee PUBLIC test_support th_referee)
target_compile_definitions(test_main_with_referee PRIVATE TILEHOUND_TESTS_LINK_REFEREE)
target_precompile_headers(test_main REUSE_FROM test_support)
target_precompile_headers(test_main_with_referee REUSE_FROM test_support)

# Stand-ins with the real libraries' names and symbol versions, in a folder that the loader does not search.
foreach(library cublas cublasLt)
  add_library(fake_${library} SHARED dropin/fake_${library}.c)
  target_include_directories(fake_${library} SYSTEM PUBLIC "${TILEHOUND_CUDA_INCLUDE}")
  target_link_options(fake_${library} PRIVATE LINKER:--default-symver)
  set_target_properties(fake_${library} PROPERTIES OUTPUT_NAME ${library} SOVERSION 13 SKIP_BUILD_RPATH ON
                        C_VISIBILITY_PRESET default
                        LIBRARY_OUTPUT_DIRECTORY "${CMAKE_LIBRARY_OUTPUT_DIRECTORY}/fake-cublas")
endforeach()
target_link_libraries(fake_cublas PUBLIC fake_cublasLt)

add_library(fake_gpu SHARED support/fakes/gpu.cpp support/fakes/gpu_defaults.cpp)
target_include_directories(fake_gpu PRIVATE . ../src)
target_include_directories(fake_gpu SYSTEM PRIVATE "${TILEHOUND_CUDA_INCLUDE}")
set_target_properties(fake_gpu PROPERTIES OUTPUT_NAME cuda SOVERSION 1 CXX_VISIBILITY_PRESET default UNITY_BUILD OFF
                      LIBRARY_OUTPUT_DIRECTORY "${CMAKE_LIBRARY_OUTPUT_DIRECTORY}/fake-gpu")

set(cli_links th_search th_sources th_runtime)
set(search_links ${cli_links})
set(runtime_links th_runtime tilehound)
set(portable_links th_ops)

function(add_test_folder name)
  set(target ${name}_tests)
  file(GLOB sources CONFIGURE_DEPENDS ${name}/*.cpp)
  add_executable(${target} ${sources})
  target_precompile_headers(${target} REUSE_FROM test_support)
  if(DEFINED ${name}_links)
    target_link_libraries(${target} PRIVATE ${${name}_links})
  elseif(TARGET th_${name})
    target_link_libraries(${target} PRIVATE th_${name})
  endif()
  file(GLOB extra CONFIGURE_DEPENDS ${name}/extra.cmake)
  if(extra)
    include("${extra}")
  endif()

  get_target_property(links ${target} LINK_LIBRARIES)
  if(th_referee IN_LIST links OR th_search IN_LIST links)
    target_link_libraries(${target} PRIVATE test_main_with_referee)
  else()
    target_link_libraries(${target} PRIVATE test_main)
  endif()
  add_test(NAME ${name} COMMAND ${target})
endfunction()

file(GLOB folders CONFIGURE_DEPENDS RELATIVE "${CMAKE_CURRENT_SOURCE_DIR}" */*_test.cpp)
list(TRANSFORM folders REPLACE "/.*" "")
list(REMOVE_DUPLICATES folders)
if(TILEHOUND_SANITIZE)
  list(REMOVE_ITEM folders dropin package)  # An ordinary program cannot link a sanitized library.
endif()
foreach(name IN LISTS folders)
  add_test_folder(${name})
endforeach()
add_dependencies(cli_tests tilehound_cli)
