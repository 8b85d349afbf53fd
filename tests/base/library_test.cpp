#include "base/library.hpp"

#include <dlfcn.h>
#include <gtest/gtest.h>

#include "base/files.hpp"
#include "base/subprocess.hpp"
#include "support/child.hpp"
#include "support/environment.hpp"
#include "support/errors.hpp"
#include "support/paths.hpp"
#include "support/temp_folder.hpp"

namespace tilehound {
namespace {

// Copies of one of glibc's smallest libraries stand in for NVIDIA's.
class LibrarySearch : public ::testing::Test {
 protected:
  std::string plant(const std::string& name) const {
    return folder_.write(name, read_file(SharedLibrary({"libdl.so.2"}, "").path()));
  }
  std::string at(const std::string& name) const { return folder_ / name; }

  const TempFolder folder_;
};

TEST_F(LibrarySearch, GoesFromTheNamedFoldersThroughWheelsToToolkits) {
  folder_.write("python/bin/python3", "");
  const ScopedVariable named("TILEHOUND_CUDA_LIBS", at("absent") + "::" + at("named"));
  const ScopedVariable venv("VIRTUAL_ENV", at("venv"));
  const ScopedVariable conda("CONDA_PREFIX", at("conda"));
  const ScopedVariable path("PATH", at("absent") + ":" + at("python/bin/"));
  const ScopedVariable home("HOME", at("home"));
  const ScopedVariable cuda_home("CUDA_HOME", at("cuda"));
  const ScopedVariable cuda_path("CUDA_PATH", at("cuda2"));
  // Each is preferred to those before it.
  for (const std::string place :
       {"cuda2/lib", "cuda/lib64", "home/.local/lib/python3.9/site-packages/nvidia/cublas/lib",
        "python/local/lib/python3.11/dist-packages/nvidia/cu13/lib",
        "python/lib/python3.12/site-packages/nvidia/cu13/lib",
        "conda/lib/python3.10/site-packages/nvidia/cuda_nvrtc/lib",
        "venv/lib/python3.13/site-packages/nvidia/cu13/lib", "named"}) {
    const std::string planted = plant(place + "/libplanted.so.1");
    EXPECT_EQ(SharedLibrary({"libplanted.so.2", "libplanted.so.1"}, "").path(), planted);
  }
}

TEST_F(LibrarySearch, PrefersWhatTheProcessHasLoaded) {
  const std::string planted = plant("libc.so.6");
  const ScopedVariable named("TILEHOUND_CUDA_LIBS", folder_.path());
  const SharedLibrary library({"libc.so.6"}, "");
  EXPECT_NE(library.path(), planted);
  EXPECT_EQ(reinterpret_cast<pid_t (*)()>(library.symbol("getpid"))(), getpid());
  EXPECT_TRUE(fails_with(Cause::kUnavailable, "has no absent_name", [&] { library.symbol("absent_name"); }));
}

TEST_F(LibrarySearch, LoadsCompanionsOfTheSameRelease) {
  const ScopedVariable named("TILEHOUND_CUDA_LIBS", folder_.path());
  const auto is_loaded = [](const std::string& file) {
    return dlopen(file.c_str(), RTLD_NOW | RTLD_NOLOAD) != nullptr;
  };
  plant("libcublas.so.9");
  plant("libnvrtc.so.9");
  const std::string lt = plant("libcublasLt.so.9");
  const std::string builtins = plant("libnvrtc-builtins.so.9.1");
  const std::string older = plant("libnvrtc-builtins.so.8.1");
  const SharedLibrary cublas({"libcublas.so.9"}, "");
  const SharedLibrary nvrtc({"libnvrtc.so.9"}, "");
  EXPECT_TRUE(is_loaded(lt));
  EXPECT_TRUE(is_loaded(builtins));
  EXPECT_FALSE(is_loaded(older));
}

// In another process, because a driver stays loaded.
const ChildCommand kOpenLibrary("open-library", [](const std::vector<std::string>& arguments) {
  try {
    send_to_parent(SharedLibrary({arguments[0] + ".so.13", arguments[0] + ".so.12"}, "get it").path());
  } catch (const Error& error) {
    send_to_parent(error.what());
  }
  return 0;
});

TEST_F(LibrarySearch, PassesOverALibraryThatIsTooNewForTheDriver) {
  const ScopedVariable named("TILEHOUND_CUDA_LIBS",
                             fake_driver_folder().string() + ":" + at("new") + ":" + at("old"));
  for (const std::string name : {"libnvrtc", "libcublasLt", "libcublas", "libcudart"}) {
    const std::string newer = plant("new/" + name + ".so.13");
    const std::string older = plant("old/" + name + ".so.12");
    const auto opened_with = [&](const char* version) {
      const ScopedVariable driver("FAKE_CUDA_VERSION", version);
      return Subprocess({"open-library", name}).receive(std::chrono::minutes(1)).text;
    };
    EXPECT_EQ(opened_with("13000"), newer);
    EXPECT_EQ(opened_with("12090"), older);
    EXPECT_NE(opened_with("11080").find("the driver runs only CUDA 11"), std::string::npos);
  }
}

TEST_F(LibrarySearch, PassesOverStubsAndDamagedFilesAndSaysSo) {
  plant("stubs/libshy.so.1");
  folder_.write("damaged/libshy.so.1", "not a library");
  const ScopedVariable named("TILEHOUND_CUDA_LIBS", at("stubs") + ":" + at("damaged") + ":" + at("good"));
  for (const char* text :
       {"libshy.so.1 was not found", "only a stub", "damaged/libshy.so.1", "; install it"}) {
    EXPECT_TRUE(fails_with(Cause::kUnavailable, text, [] { SharedLibrary({"libshy.so.1"}, "install it"); }));
  }
  const std::string good = plant("good/libshy.so.1");
  EXPECT_EQ(SharedLibrary({"libshy.so.1"}, "").path(), good);
}

}  // namespace
}  // namespace tilehound
