# Python loads it too, and so cannot have it sanitized.
add_library(fake_driver SHARED base/fake_driver.c)
target_compile_options(fake_driver PRIVATE -fno-sanitize=all)
target_link_options(fake_driver PRIVATE -fno-sanitize=all)
set_target_properties(fake_driver PROPERTIES OUTPUT_NAME cuda SOVERSION 1 C_VISIBILITY_PRESET default
                      LIBRARY_OUTPUT_DIRECTORY "${CMAKE_LIBRARY_OUTPUT_DIRECTORY}/fake-driver")
add_dependencies(${target} fake_driver)
