target_link_libraries(${target} PRIVATE th_referee)
if(TARGET tilehound_cudnn)
  add_dependencies(${target} tilehound_cudnn)
endif()
