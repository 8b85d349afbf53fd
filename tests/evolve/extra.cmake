target_sources(${target} PRIVATE cli/program.cpp)
target_link_libraries(${target} PRIVATE th_search)
add_dependencies(${target} tilehound_cli)
