target_sources(${target} PRIVATE cli/program.cpp)

# LD_LIBRARY_PATH decides whether it gets the stand-ins or the real libraries. As a module, it is loaded as
# Python would.
add_executable(cublas_user dropin/cublas_user.c)
add_library(cublas_user_module MODULE dropin/cublas_user.c)
foreach(user cublas_user cublas_user_module)
  target_include_directories(${user} PRIVATE "${PROJECT_SOURCE_DIR}/examples/c")
  target_link_libraries(${user} PRIVATE fake_cublas ${CMAKE_DL_LIBS})
  set_target_properties(${user} PROPERTIES SKIP_BUILD_RPATH ON C_VISIBILITY_PRESET default)
endforeach()
set_target_properties(cublas_user_module PROPERTIES
                      LIBRARY_OUTPUT_DIRECTORY "${CMAKE_LIBRARY_OUTPUT_DIRECTORY}/fake-cublas")
add_dependencies(${target} tilehound_cli cublas_user cublas_user_module fake_gpu)
