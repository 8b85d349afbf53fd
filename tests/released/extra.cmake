target_sources(${target} PRIVATE cli/program.cpp)
target_link_libraries(${target} PRIVATE th_db)
add_dependencies(${target} tilehound_cli)
