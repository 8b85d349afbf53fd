target_link_libraries(${target} PRIVATE th_referee)
