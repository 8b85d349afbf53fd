// What goes into the compiler, and what comes out.
#pragma once

#include <map>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

namespace tilehound::jit {

// The files that a program may include, by their path under kernels/.
struct Headers {
  std::map<std::string, std::string, std::less<>> files;
  std::string hash;
};
using HeadersPtr = std::shared_ptr<const Headers>;

// Everything under kernels/, embedded at build time.
std::map<std::string, std::string, std::less<>>& embedded_files();

// The file that a line includes with quotes; empty if it does not.
std::string_view quoted_include(std::string_view line);

// `root` and all that it includes with quotes, directly or not. Files come from `extra` first, then from the
// embedded ones. The hash therefore changes only with files that the program can see. `prelude` is a file
// that the program includes before `root`.
HeadersPtr collect_headers(std::string_view root, const std::map<std::string, std::string>& extra = {},
                           std::string_view prelude = "");

struct Program {
  std::string source;
  HeadersPtr headers;
  std::string architecture;  // "sm_90a"
  bool may_spill = false;    // For a kernel whose only alternative is far slower.
};

struct Cubin {
  std::string image;
  std::string hash;    // content_hash(image)
  std::string config;  // That it was stored under. An earlier release may have compiled it.
};
using CubinPtr = std::shared_ptr<const Cubin>;

CubinPtr make_cubin(std::string image, std::string config = "");

// The initial bytes of an `extern "C" __device__` variable, read from the ELF image with no GPU.
// Throws Cause::kCompile if the image is damaged.
std::optional<std::string> read_variable(const Cubin& cubin, std::string_view name);

// The registers that each thread of a kernel has at launch. Nothing if there is no such kernel.
std::optional<int> read_registers(const Cubin& cubin, std::string_view kernel);

}  // namespace tilehound::jit
