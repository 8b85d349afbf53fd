add_executable(host_overhead host_overhead.cpp)
target_link_libraries(host_overhead PRIVATE tilehound th_vendor)
target_link_options(host_overhead PRIVATE ${static_cxx_runtime})
