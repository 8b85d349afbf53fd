#include "base/library.hpp"

#include <dlfcn.h>
#include <link.h>

#include <algorithm>
#include <filesystem>
#include <map>

#include "base/error.hpp"
#include "base/files.hpp"

namespace tilehound {
namespace {

namespace fs = std::filesystem;
using Folders = std::vector<fs::path>;

constexpr int kOpenFlags = RTLD_NOW | RTLD_LOCAL;

// Relative entries are dropped, so that no library is loaded from whichever folder happens to be current.
Folders folders_in_variable(const char* name) {
  const std::string list = environment(name);
  Folders folders;
  for (const std::string_view entry : split(list, ':')) {
    if (entry.starts_with('/')) folders.emplace_back(entry);
  }
  return folders;
}

// Sorted. Empty if the folder cannot be listed.
std::vector<fs::path> entries_starting_with(const fs::path& folder, std::string_view prefix) {
  std::vector<fs::path> entries;
  std::error_code error;
  for (fs::directory_iterator it(folder, error), end; !error && it != end; it.increment(error)) {
    if (it->path().filename().string().starts_with(prefix)) entries.push_back(it->path());
  }
  std::sort(entries.begin(), entries.end());
  return entries;
}

bool is_present(const fs::path& path) {
  std::error_code ignored;
  return fs::exists(path, ignored);
}

// CUDA 13's wheels share one folder; CUDA 12's, and cuDNN, have one each.
void add_wheels(const fs::path& site_packages, Folders& folders) {
  for (const char* package : {"cu13", "cublas", "cuda_nvrtc", "cuda_runtime", "cudnn"}) {
    folders.push_back(site_packages / "nvidia" / package / "lib");
  }
}

Folders python_prefixes() {
  Folders prefixes = folders_in_variable("VIRTUAL_ENV");
  for (const fs::path& prefix : folders_in_variable("CONDA_PREFIX")) prefixes.push_back(prefix);
  for (const fs::path& bin : folders_in_variable("PATH")) {
    // The link is not followed: that would lead out of a virtual environment.
    const fs::path python = bin / "python3";
    if (!is_present(python)) continue;
    const fs::path prefix = python.parent_path().parent_path();
    prefixes.push_back(prefix);
    prefixes.push_back(prefix / "local");  // Where pip installs for Debian's own Python.
    break;
  }
  for (const fs::path& home : folders_in_variable("HOME")) prefixes.push_back(home / ".local");
  return prefixes;
}

// The program, or the shared library, that this code is part of.
fs::path own_file() {
  Dl_info info{};
  link_map* module = nullptr;
  dladdr1(reinterpret_cast<void*>(&own_file), &info, reinterpret_cast<void**>(&module), RTLD_DL_LINKMAP);
  return module != nullptr && *module->l_name != '\0' ? fs::path(module->l_name) : executable_path();
}

// In order of preference. The empty path stands for the loader's own search. Python's wheels come before any
// toolkit because they are what the user's PyTorch runs, and so what tilehound has to beat.
Folders search_folders() {
  Folders folders = folders_in_variable("TILEHOUND_CUDA_LIBS");
  for (const fs::path& prefix : python_prefixes()) {
    for (const fs::path& python : entries_starting_with(prefix / "lib", "python3")) {
      add_wheels(python / "site-packages", folders);
      add_wheels(python / "dist-packages", folders);
    }
  }
  for (const char* variable : {"CUDA_HOME", "CUDA_PATH"}) {
    for (const fs::path& toolkit : folders_in_variable(variable)) {
      folders.insert(folders.end(), {toolkit / "lib64", toolkit / "lib"});
    }
  }
  add_wheels(own_file().parent_path().parent_path() / "wheels", folders);  // Installed by `make`.
  folders.insert(folders.end(), {fs::path(), "/usr/local/cuda/lib64"});
  return folders;
}

// cuBLAS needs cuBLASLt, and NVRTC its built-ins, from the same release. Both ask the loader by name, which
// may find another release or none, unless the right one is loaded already.
void load_companions(const fs::path& library) {
  const std::string name = library.filename();
  for (const auto& [owner, companion] :
       {std::pair<std::string, std::string>{"libcublas.so", "libcublasLt.so"},
        {"libnvrtc.so", "libnvrtc-builtins.so"}}) {
    if (!name.starts_with(owner + '.')) continue;
    const auto found = entries_starting_with(library.parent_path(), companion + name.substr(owner.size()));
    if (!found.empty()) dlopen(found.front().c_str(), kOpenFlags);
  }
}

fs::path file_of(void* handle) {
  link_map* module = nullptr;
  dlinfo(handle, RTLD_DI_LINKMAP, &module);
  return module->l_name;
}

// A toolkit's stubs/ folder has libraries to link against, whose functions all fail.
bool is_stub(const fs::path& library) {
  std::error_code ignored;
  return fs::canonical(library, ignored).parent_path().filename() == "stubs";
}

// Null if there is no usable one. `obstacles` gets the reason if the file is there.
void* open_in(const fs::path& folder, const std::string& soname, std::string& obstacles) {
  const fs::path file = folder / soname;
  if (!folder.empty()) {
    if (!is_present(file)) return nullptr;
    load_companions(file);
  }
  void* handle = dlopen(file.c_str(), kOpenFlags);
  if (handle == nullptr) {
    const std::string reason = dlerror();
    if (!reason.starts_with(soname + ": cannot open")) obstacles += formatted(" ({})", reason);
  } else if (is_stub(file_of(handle))) {
    obstacles += formatted(" ({} is only a stub for linking)", file_of(handle).string());
    dlclose(std::exchange(handle, nullptr));
  }
  return handle;
}

void* open_first(const std::vector<std::string>& sonames, std::string& obstacles) {
  for (const std::string& soname : sonames) {
    void* handle = dlopen(soname.c_str(), kOpenFlags | RTLD_NOLOAD);
    if (handle != nullptr && !is_stub(file_of(handle))) return handle;
  }
  for (const fs::path& folder : search_folders()) {
    for (const std::string& soname : sonames) {
      if (void* handle = open_in(folder, soname, obstacles)) return handle;
    }
  }
  return nullptr;
}

// The latest major version of CUDA that the driver runs; 0 without a driver. Asking does not start the
// driver.
int driver_cuda_major() {
  std::string ignored;
  void* driver = open_first({"libcuda.so.1"}, ignored);
  void* get_version = driver == nullptr ? nullptr : dlsym(driver, "cuDriverGetVersion");
  int version = 0;
  if (get_version != nullptr) reinterpret_cast<int (*)(int*)>(get_version)(&version);
  return version / 1000;
}

// The wheel of a library whose soname ends in CUDA's major version; empty for any other.
std::string cuda_wheel_of(const std::string& soname) {
  const std::map<std::string, std::string> wheels{{"libnvrtc", "nvidia-cuda-nvrtc"},
                                                  {"libcublas", "nvidia-cublas"},
                                                  {"libcublasLt", "nvidia-cublas"},
                                                  {"libcudart", "nvidia-cuda-runtime"}};
  const auto found = wheels.find(soname.substr(0, soname.find('.')));
  return found == wheels.end() ? "" : found->second;
}

// `too_new` is what the driver's version has ruled out.
[[noreturn]] void fail_for_driver(const std::vector<std::string>& too_new, int driver,
                                  std::string obstacles) {
  const std::string advice =
      formatted("the driver runs only CUDA {}: upgrade it{}", driver,
                driver == 12 ? formatted(", or run `pip install {}-cu12`", cuda_wheel_of(too_new[0])) : "");
  if (void* handle = open_first(too_new, obstacles)) {
    throw TooNewForDriver(Cause::kUnavailable,
                          formatted("{} is too new; {}", file_of(handle).string(), advice));
  }
  fail(Cause::kUnavailable, "{} was not found{}; {}", too_new[0].substr(0, too_new[0].find('.')), obstacles,
       advice);
}

}  // namespace

SharedLibrary::SharedLibrary(const std::vector<std::string>& sonames, const std::string& how_to_get) {
  const int driver = cuda_wheel_of(sonames.at(0)).empty() ? 0 : driver_cuda_major();
  std::vector<std::string> usable;
  std::vector<std::string> too_new;
  for (const std::string& soname : sonames) {
    const bool runs = driver == 0 || std::stoi(soname.substr(soname.rfind('.') + 1)) <= driver;
    (runs ? usable : too_new).push_back(soname);
  }
  std::string obstacles;
  handle_ = open_first(usable, obstacles);
  if (handle_ == nullptr && !too_new.empty()) fail_for_driver(too_new, driver, obstacles);
  if (handle_ == nullptr) {
    fail(Cause::kUnavailable, "{} was not found{}; {}", join(sonames, " or "), obstacles, how_to_get);
  }
  path_ = file_of(handle_);
  load_companions(path_);  // For a library that the loader found, or that was loaded already.
}

void* SharedLibrary::symbol(const char* name) const {
  void* address = dlsym(handle_, name);
  if (address == nullptr) fail(Cause::kUnavailable, "{} has no {}; install a newer version", path_, name);
  return address;
}

fs::path own_library(const char* name) {
  const fs::path prefix = executable_path().parent_path().parent_path();
  for (const char* folder : {"lib", TILEHOUND_LIBRARY_FOLDER}) {
    if (is_present(prefix / folder / name)) return prefix / folder / name;
  }
  fail(Cause::kUnavailable, "{} is not in {}; build and install tilehound again", name,
       (prefix / "lib").string());
}

}  // namespace tilehound
