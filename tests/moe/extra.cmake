target_link_libraries(${target} PRIVATE th_referee th_sources)
