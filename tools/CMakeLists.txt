add_executable(calibrate calibrate.cpp)
target_link_libraries(calibrate PRIVATE th_search)

include(study.cmake)
add_executable(study study.cpp)
target_link_libraries(study PRIVATE th_study)
target_link_options(study PRIVATE ${static_cxx_runtime})
