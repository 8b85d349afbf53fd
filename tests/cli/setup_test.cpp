// A copy of scripts/setup.sh, with a stand-in for everything that would install something.
#include "base/files.hpp"
#include "base/format.hpp"
#include "program.hpp"
#include "support/environment.hpp"

namespace tilehound::cli {
namespace {

// The wheels that it asks pip for. A version of 0 is no driver, or no toolkit.
std::string wheels_installed(int driver, int toolkit) {
  const TempFolder folder;
  folder.write("pip/__init__.py", "");
  folder.write("pip/__main__.py", R"(import os, sys
if "--target" in sys.argv:
    os.makedirs(sys.argv[sys.argv.index("--target") + 1]))");
  for (const char* command : {"apt-get", "sudo"}) {
    std::filesystem::permissions(folder.write(command, "#!/bin/sh\n"), std::filesystem::perms::owner_all);
  }
  if (toolkit > 0) {
    for (const std::string_view name : {"cuda", "nvrtc", "cublasLt"})
      folder.write(formatted("cuda/include/{}.h", name), formatted("#define CUDA_VERSION {}\n", toolkit));
    for (const std::string_view name : {"nvrtc", "cublas"})
      folder.write(formatted("cuda/lib64/lib{}.so.{}", name, toolkit / 1000), "");
  }
  const ScopedVariable variables[] = {{"PATH", folder.path().string() + ":" + environment("PATH")},
                                      {"PYTHONPATH", folder.path()},
                                      {"CXX", "true"},
                                      {"CUDA_HOME", folder / "cuda"},
                                      {"LD_LIBRARY_PATH", fake_driver_folder()},
                                      {"FAKE_CUDA_VERSION", std::to_string(driver)}};
  const std::string script = folder.write("scripts/setup.sh", read_file(source_path("scripts/setup.sh")));
  EXPECT_TRUE(ended(run_tool("bash", {script}), 0));
  const std::filesystem::path list = folder / "build/wheels/installed";
  return std::filesystem::exists(list) ? read_file(list) : "";
}

TEST(Setup, InstallsTheLibrariesThatTheDriverCanRun) {
  if (!std::filesystem::exists(source_path("scripts"))) GTEST_SKIP() << "a bundle has no scripts";
  struct Case {
    int driver, toolkit;
    bool headers, cuda_12;
  };
  for (const auto& [driver, toolkit, headers, cuda_12] : {Case{12080, 0, true, true},
                                                          {12080, 13000, false, true},
                                                          {12080, 12040, false, false},
                                                          {13000, 0, true, false},
                                                          {13000, 12040, false, false},
                                                          {0, 0, true, false}}) {
    const std::string wheels = wheels_installed(driver, toolkit);
    SCOPED_TRACE(formatted("driver {}, toolkit {}: {}", driver, toolkit, wheels));
    EXPECT_EQ(contains(wheels, "nvidia-cuda-runtime=="), headers);
    EXPECT_EQ(contains(wheels, "nvidia-cuda-nvrtc-cu12") && contains(wheels, "nvidia-cublas-cu12"), cuda_12);
  }
}

}  // namespace
}  // namespace tilehound::cli
