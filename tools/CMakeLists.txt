add_executable(calibrate calibrate.cpp)
target_link_libraries(calibrate PRIVATE th_ops)
