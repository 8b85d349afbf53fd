# Everything but main(), so that the tests can reach the printers.
add_library(th_cli STATIC arguments.cpp console.cpp db_commands.cpp doctor_command.cpp gpu_commands.cpp gpu_time.cpp
            inputs.cpp listings.cpp output.cpp plan_commands.cpp report_charts.cpp report_page.cpp run_command.cpp)
target_sources(th_cli PRIVATE evolve_agents.cpp evolve_arguments.cpp evolve_commands.cpp evolve_log.cpp)
target_sources(th_cli PRIVATE chosen.cpp emit_command.cpp explain_command.cpp)
target_sources(th_cli PRIVATE search_arguments.cpp train_command.cpp)
target_link_libraries(th_cli PUBLIC th_emit)
target_include_directories(th_cli PUBLIC .)
target_link_libraries(th_cli PUBLIC th_evolve th_sources th_dropin_settings)
target_compile_definitions(th_cli PRIVATE TILEHOUND_VERSION="${PROJECT_VERSION}")

add_executable(tilehound_cli main.cpp)
target_link_libraries(tilehound_cli PRIVATE th_cli)
add_dependencies(tilehound_cli tilehound_dropin)
set_target_properties(tilehound_cli PROPERTIES OUTPUT_NAME tilehound)
