# Script mode: writes OUTPUT, a C++ source that embeds every file in FOLDER.
file(GLOB names RELATIVE "${FOLDER}" "${FOLDER}/*")
foreach(name IN LISTS names)
  file(READ "${FOLDER}/${name}" text)
  string(APPEND cases "  if (name == \"${name}\") return R\"shipped(${text})shipped\"sv;\n")
endforeach()

file(WRITE "${OUTPUT}" "#include \"policy/shipped.hpp\"
std::string_view tilehound::policy::shipped_file(std::string_view name) {
  using std::string_view_literals::operator\"\"sv;
${cases}  return {};
}
")
