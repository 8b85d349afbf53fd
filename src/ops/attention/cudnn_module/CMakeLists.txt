# scripts/setup.sh fills build/cudnn. Without these headers, only attention's baseline is missing.
set(wheels "${PROJECT_SOURCE_DIR}/build/cudnn")
find_path(TILEHOUND_CUDNN_FRONTEND_INCLUDE cudnn_frontend.h HINTS "${wheels}/include")
find_path(TILEHOUND_CUDNN_INCLUDE cudnn.h HINTS "${wheels}/nvidia/cudnn_jit/include" "${TILEHOUND_CUDA_INCLUDE}")
if(NOT TILEHOUND_CUDNN_FRONTEND_INCLUDE OR NOT TILEHOUND_CUDNN_INCLUDE)
  message(WARNING "cuDNN's headers are missing, so attention will have no baseline; run scripts/setup.sh")
  return()
endif()

add_library(tilehound_cudnn MODULE module.cpp)
target_include_directories(tilehound_cudnn SYSTEM PRIVATE "${TILEHOUND_CUDNN_FRONTEND_INCLUDE}"
                           "${TILEHOUND_CUDNN_INCLUDE}" "${TILEHOUND_CUDA_INCLUDE}")
# Optimised enough that the host's time for a call is cuDNN's own, and no more: it is nearly all NVIDIA's
# headers, which is also why clang-tidy is spared it.
target_compile_options(tilehound_cudnn PRIVATE -Og)
target_link_libraries(tilehound_cudnn PRIVATE ${CMAKE_DL_LIBS})
target_link_options(tilehound_cudnn PRIVATE ${static_cxx_runtime} LINKER:--exclude-libs,ALL LINKER:--no-undefined
                    "LINKER:--version-script=${PROJECT_SOURCE_DIR}/cmake/exports.map")
set_target_properties(tilehound_cudnn PROPERTIES UNITY_BUILD OFF EXPORT_COMPILE_COMMANDS OFF)
add_dependencies(tilehound_cli tilehound_cudnn)
install(TARGETS tilehound_cudnn DESTINATION "${CMAKE_INSTALL_LIBDIR}")
