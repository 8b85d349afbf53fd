target_link_libraries(${target} PRIVATE th_cli)
add_dependencies(${target} fake_driver fake_gpu)
