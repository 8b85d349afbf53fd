add_executable(calibrate calibrate.cpp)
target_link_libraries(calibrate PRIVATE th_search)

add_executable(study study.cpp quality.cpp wide.cpp)
target_link_libraries(study PRIVATE th_search)
target_link_options(study PRIVATE ${static_cxx_runtime})
