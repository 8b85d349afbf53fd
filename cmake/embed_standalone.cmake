# Script mode: writes OUTPUT, a C++ source that embeds all of ROOT/standalone, and the files of ROOT/src that
# it includes, directly or not. A file under standalone/ stands in for the one with the same path under src/.
cmake_minimum_required(VERSION 3.25)
file(GLOB_RECURSE pending RELATIVE "${ROOT}/standalone" "${ROOT}/standalone/*")
file(GLOB api RELATIVE "${ROOT}/include" "${ROOT}/include/tilehound/*.h")
list(APPEND pending ${api})
set(done "")
set(entries "")
while(pending)
  list(POP_FRONT pending name)
  set(path "${ROOT}/standalone/${name}")
  if(NOT EXISTS "${path}")
    set(path "${ROOT}/src/${name}")
  endif()
  if(NOT EXISTS "${path}")
    set(path "${ROOT}/include/${name}")
  endif()
  if(name IN_LIST done OR NOT EXISTS "${path}")
    continue()
  endif()
  list(APPEND done "${name}")
  file(READ "${path}" text)
  string(APPEND entries "{\"${name}\", R\"embedded(${text})embedded\"},\n")
  string(REGEX MATCHALL "#include \"[^\"]+\"" included "${text}")
  list(TRANSFORM included REPLACE "#include \"(.*)\"" "\\1")
  list(APPEND pending ${included})
endwhile()

file(CONFIGURE OUTPUT "${OUTPUT}" @ONLY CONTENT [[
#include "emit/emit.hpp"
const tilehound::emit::Files& tilehound::emit::embedded_sources() {
  static const char* const table[][2] = {
@entries@};
  static const Files files = [] {
    Files result;
    for (const auto& entry : table) result.emplace(entry[0], entry[1]);
    return result;
  }();
  return files;
}
]])
