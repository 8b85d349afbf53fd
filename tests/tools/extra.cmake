target_sources(${target} PRIVATE search/simulation.cpp ../tools/quality.cpp ../tools/wide.cpp)
target_include_directories(${target} PRIVATE ../tools)
target_link_libraries(${target} PRIVATE th_search)
