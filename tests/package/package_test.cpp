// What a user gets from `cmake --install`.
#include <gtest/gtest.h>

#include <cstdio>

#include "base/files.hpp"
#include "base/format.hpp"
#include "support/environment.hpp"
#include "support/paths.hpp"
#include "support/temp_folder.hpp"

namespace tilehound {
namespace {

// What the command printed. Paths reach it as variables, so that they need no quoting.
std::string output_of(const std::string& command) {
  FILE* pipe = popen(("exec 2>&1; " + command).c_str(), "r");
  std::string output;
  for (int c = fgetc(pipe); c != EOF; c = fgetc(pipe)) output += static_cast<char>(c);
  EXPECT_EQ(pclose(pipe), 0) << command << '\n' << output;
  return output;
}

class Package : public ::testing::Test {
 protected:
  const TempFolder folder_;
  const ScopedVariable prefix_{"PREFIX", folder_ / "a prefix"};
  const ScopedVariable build_{"BUILD", executable_path().parent_path().parent_path()};
  const ScopedVariable scripts_{"SCRIPTS", source_path("scripts")};
};

TEST_F(Package, TheCExampleBuildsOutsideTheCheckoutAndTheProgramRuns) {
  output_of(R"("$SCRIPTS/install-with-example.sh" "$BUILD" "$PREFIX")");
  const std::string libraries = output_of(R"(find "$PREFIX/bin" -type f ! -name tilehound -exec ldd {} +)");
  EXPECT_NE(libraries.find("libtilehound.so.0 => " + environment("PREFIX")), std::string::npos) << libraries;
  EXPECT_NE(output_of(R"("$PREFIX/bin/tilehound" shapes 12x345x678 --json)").find("345"), std::string::npos);
  output_of(R"(diff -r "$SCRIPTS/../include/tilehound" "$PREFIX/include/tilehound")");
}

TEST_F(Package, TheLibraryExportsOnlyItsApi) {
  const std::string names = output_of(R"(nm -D --defined-only -j "$BUILD/lib/libtilehound.so")");
  EXPECT_NE(names.find("tilehound_gemm\n"), std::string::npos) << names;
  for (const std::string_view name : split(names, '\n')) {
    EXPECT_TRUE(name.empty() || name.starts_with("tilehound_")) << name;
  }
}

TEST_F(Package, TheLibraryAndTheProgramNeedOnlyGlibc) {
  const std::string needed = output_of(
      R"(objdump -p "$BUILD/lib/libtilehound.so" "$BUILD/bin/tilehound" | awk '$1 == "NEEDED" { print $2 }')");
  EXPECT_NE(needed.find("libc.so"), std::string::npos) << needed;
  for (const std::string_view name : split(needed, '\n')) {
    const std::string_view stem = name.substr(0, name.find_first_of(".-"));
    EXPECT_TRUE(stem.empty() || stem == "libc" || stem == "libm" || stem == "libdl" || stem == "libpthread" ||
                stem == "ld")
        << name;
  }
}

TEST_F(Package, TheLayerCheckNamesAnIncludeThatGoesTheWrongWay) {
  folder_.write("a prefix/src/base/low.hpp", "#include <string>\n#include \"jit/high.hpp\"\n");
  folder_.write("a prefix/src/jit/high.hpp", "#include \"base/low.hpp\"\n");
  EXPECT_EQ(output_of(R"(! python3 "$SCRIPTS/check_layers.py" "$PREFIX")"),
            "src/base/low.hpp:2: src/base may not include src/jit/high.hpp\n");
}

}  // namespace
}  // namespace tilehound
