add_executable(host_overhead host_overhead.cpp)
target_link_libraries(host_overhead PRIVATE tilehound th_referee)
target_link_options(host_overhead PRIVATE ${static_cxx_runtime})

add_executable(compare_configs compare_configs.cpp)
target_link_libraries(compare_configs PRIVATE th_search)
target_link_options(compare_configs PRIVATE ${static_cxx_runtime})

add_executable(repeat_winners repeat_winners.cpp)
target_link_libraries(repeat_winners PRIVATE th_db th_policy)
target_link_options(repeat_winners PRIVATE ${static_cxx_runtime})

add_executable(launch_once launch_once.cpp)
target_link_libraries(launch_once PRIVATE th_ops)
target_link_options(launch_once PRIVATE ${static_cxx_runtime})
