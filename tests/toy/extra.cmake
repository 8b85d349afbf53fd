set(toy_folder "${CMAKE_CURRENT_LIST_DIR}/rownorm/kernels")
file(GLOB_RECURSE toy_files CONFIGURE_DEPENDS RELATIVE "${toy_folder}" "${toy_folder}/*")
set(entries "")
foreach(file IN LISTS toy_files)
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS "${toy_folder}/${file}")
  file(READ "${toy_folder}/${file}" text)
  string(APPEND entries "{\"${file}\", R\"embedded(${text})embedded\"},\n")
endforeach()
file(CONFIGURE OUTPUT "${generated}/rownorm_kernels.inc" CONTENT "@entries@" @ONLY)

add_library(rownorm OBJECT toy/rownorm/operation.cpp)
target_link_libraries(rownorm PUBLIC th_ops)

# The command line and the C API as they are, with the one operation more.
add_executable(tilehound_with_rownorm $<TARGET_OBJECTS:tilehound_cli>)
target_link_libraries(tilehound_with_rownorm PRIVATE rownorm th_cli)
target_sources(${target} PRIVATE cli/program.cpp $<TARGET_OBJECTS:tilehound>)
target_link_libraries(${target} PRIVATE rownorm th_runtime)
add_dependencies(${target} tilehound_with_rownorm fake_gpu)
