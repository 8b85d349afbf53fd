// NVIDIA's shared libraries, opened at run time.
#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "base/error.hpp"

namespace tilehound {

// Cause::kUnavailable, for a library that is installed, but only for a later CUDA than the driver's.
struct TooNewForDriver : Error {
  using Error::Error;
};

class SharedLibrary {
 public:
  // Opens the first of `sonames` that the process has loaded already, or that is found in a CUDA toolkit, in
  // NVIDIA's pip wheels or on the loader's path. It stays loaded for good. A CUDA library of a later major
  // version than the driver's is passed over. Throws Cause::kUnavailable with `how_to_get` if there is none.
  SharedLibrary(const std::vector<std::string>& sonames, const std::string& how_to_get);

  // Throws Cause::kUnavailable if the library lacks it.
  void* symbol(const char* name) const;
  void* handle() const { return handle_; }
  const std::string& path() const { return path_; }

 private:
  void* handle_ = nullptr;
  std::string path_;
};

// One of tilehound's own libraries, beside the running program's folder. Throws Cause::kUnavailable.
std::filesystem::path own_library(const char* name);

}  // namespace tilehound

// For tables of entry points. Names pass through the vendor headers' macros, which pick the right version.
#define TILEHOUND_QUOTE(name) #name
#define TILEHOUND_DECLARE_ENTRY(name) decltype(&::name) name = nullptr;
#define TILEHOUND_LOAD_ENTRY(name) \
  table.name = reinterpret_cast<decltype(table.name)>(library.symbol(TILEHOUND_QUOTE(name)));
