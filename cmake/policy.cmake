# The policy layer's matrix library, and the weights and tables that it ships with.
find_package(Eigen3 3.3 REQUIRED NO_MODULE)
target_link_libraries(th_policy PRIVATE Eigen3::Eigen)
target_compile_definitions(th_policy PRIVATE EIGEN_MPL2_ONLY)
# Without inlining, Eigen is a hundred times slower, in a debug build too.
set_source_files_properties(src/policy/network.cpp PROPERTIES COMPILE_OPTIONS -O2 SKIP_UNITY_BUILD_INCLUSION ON)

file(GLOB shipped_files CONFIGURE_DEPENDS data/shipped/*)
add_custom_command(
  OUTPUT "${generated}/shipped.cpp"
  COMMAND "${CMAKE_COMMAND}" "-DFOLDER=${PROJECT_SOURCE_DIR}/data/shipped" "-DOUTPUT=${generated}/shipped.cpp"
          -P "${PROJECT_SOURCE_DIR}/cmake/embed_shipped.cmake"
  DEPENDS ${shipped_files} cmake/embed_shipped.cmake
  VERBATIM)
target_sources(th_policy PRIVATE "${generated}/shipped.cpp")
