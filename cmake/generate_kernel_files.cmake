# Script mode: writes OUTPUT, a C++ source that embeds every file under KERNELS and the wgmma wrappers, and a
# struct of knobs for each family into KNOBS.
include("${CMAKE_CURRENT_LIST_DIR}/wgmma_shapes.cmake")
include("${CMAKE_CURRENT_LIST_DIR}/wgmma_register_shapes.cmake")
include("${CMAKE_CURRENT_LIST_DIR}/wgmma_tf32_shapes.cmake")
include("${CMAKE_CURRENT_LIST_DIR}/wgmma_sparse_shapes.cmake")

function(embed name text)
  set(entries "${entries}      {\"${name}\", R\"embedded(${text})embedded\"},\n" PARENT_SCOPE)
endfunction()

function(write_knobs manifest)
  string(JSON family GET "${manifest}" name)
  string(JSON count LENGTH "${manifest}" knobs)
  math(EXPR last "${count} - 1")
  set(members "")
  foreach(index RANGE ${last})
    string(JSON name GET "${manifest}" knobs ${index} name)
    string(JSON default GET "${manifest}" knobs ${index} values 0)
    string(APPEND members "  int ${name} = ${default};\n")
  endforeach()
  file(CONFIGURE OUTPUT "${KNOBS}/${family}.hpp" CONTENT
       "#pragma once\nnamespace tilehound::${family} {\nstruct Knobs {\n${members}};\n}\n" @ONLY)
endfunction()

file(GLOB_RECURSE names RELATIVE "${KERNELS}" "${KERNELS}/*.h" "${KERNELS}/*.cuh" "${KERNELS}/*.json")
foreach(name IN LISTS names)
  file(READ "${KERNELS}/${name}" text)
  embed("${name}" "${text}")
  if(name MATCHES "/family.json$")
    write_knobs("${text}")
  endif()
endforeach()
wgmma_shapes(text)
embed("ptx/wgmma_shapes.cuh" "${text}")
wgmma_register_shapes(text)
embed("ptx/wgmma_register_shapes.cuh" "${text}")
wgmma_tf32_shapes(text)
embed("ptx/wgmma_tf32_shapes.cuh" "${text}")
wgmma_sparse_shapes(text)
embed("ptx/wgmma_sparse_shapes.cuh" "${text}")

file(WRITE "${OUTPUT}" "#include \"jit/program.hpp\"
std::map<std::string, std::string, std::less<>>& tilehound::jit::embedded_files() {
  static std::map<std::string, std::string, std::less<>> files = [] {
    const char* const table[][2] = {
${entries}    };
    std::map<std::string, std::string, std::less<>> result;
    for (const auto& entry : table) result.emplace(entry[0], entry[1]);
    return result;
  }();
  return files;
}
")
