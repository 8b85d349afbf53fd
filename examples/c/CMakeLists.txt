cmake_minimum_required(VERSION 3.16)
project(tilehound_example LANGUAGES C)

if(NOT TARGET tilehound::tilehound)
  find_package(tilehound REQUIRED)
endif()

add_executable(multiply multiply.c)
set_target_properties(multiply PROPERTIES C_STANDARD 99 C_STANDARD_REQUIRED ON C_EXTENSIONS OFF)
target_link_libraries(multiply PRIVATE tilehound::tilehound ${CMAKE_DL_LIBS} m)
