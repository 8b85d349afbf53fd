target_sources(${target} PRIVATE cli/program.cpp)
