# What `tilehound run` and the library that it preloads agree on.
add_library(th_dropin_settings INTERFACE)
target_include_directories(th_dropin_settings INTERFACE "${PROJECT_SOURCE_DIR}")

# Everything but the entry points, so that the tests can reach it.
add_library(th_dropin STATIC gpus.cpp originals.cpp recorder.cpp server.cpp tally.cpp translate.cpp)
target_link_libraries(th_dropin PUBLIC th_runtime th_dropin_settings)

# It does not link cuBLAS, and its symbols have no version, so it goes with whichever cuBLAS a program has.
add_library(tilehound_dropin MODULE entry_points.cpp)
target_link_libraries(tilehound_dropin PRIVATE th_dropin)
target_link_options(tilehound_dropin PRIVATE ${static_cxx_runtime} LINKER:--exclude-libs,ALL
                    LINKER:--no-undefined "LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/exports.map")
set_target_properties(tilehound_dropin PROPERTIES LINK_DEPENDS "${CMAKE_CURRENT_SOURCE_DIR}/exports.map")
