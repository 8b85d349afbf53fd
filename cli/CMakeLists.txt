# Everything but main(), so that the tests can reach the printers.
file(GLOB cli_sources CONFIGURE_DEPENDS *.cpp)
list(FILTER cli_sources EXCLUDE REGEX "/main\\.cpp$")
add_library(th_cli STATIC ${cli_sources})
target_link_libraries(th_cli PUBLIC th_emit)
target_include_directories(th_cli PUBLIC .)
target_link_libraries(th_cli PUBLIC th_evolve th_sources th_dropin_settings)
target_compile_definitions(th_cli PRIVATE TILEHOUND_VERSION="${PROJECT_VERSION}")

add_executable(tilehound_cli main.cpp)
target_link_libraries(tilehound_cli PRIVATE th_cli)
add_dependencies(tilehound_cli tilehound_dropin)
set_target_properties(tilehound_cli PROPERTIES OUTPUT_NAME tilehound)
