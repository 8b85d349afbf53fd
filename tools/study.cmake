# All of `study` but its command line. The tests include this too, since some builds have no tools.
if(NOT TARGET th_study)
  set(study_sources compile_queue.cpp problems.cpp quality.cpp remake.cpp scores.cpp stock.cpp wide.cpp)
  list(TRANSFORM study_sources PREPEND "${CMAKE_CURRENT_LIST_DIR}/")
  add_library(th_study STATIC ${study_sources})
  target_include_directories(th_study PUBLIC "${CMAKE_CURRENT_LIST_DIR}")
  target_link_libraries(th_study PUBLIC th_search)
endif()
