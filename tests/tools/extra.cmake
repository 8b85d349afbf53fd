include("${PROJECT_SOURCE_DIR}/tools/study.cmake")
target_sources(${target} PRIVATE search/simulation.cpp)
target_link_libraries(${target} PRIVATE th_study th_search rownorm)
