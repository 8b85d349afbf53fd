#include "jit/nvrtc.hpp"

#include <nvrtc.h>

#include <algorithm>
#include <filesystem>

#include "base/error.hpp"
#include "base/files.hpp"
#include "base/hash.hpp"
#include "base/library.hpp"
#include "jit/compiler.hpp"

// clang-format off
#define TILEHOUND_NVRTC_ENTRIES(X) \
  X(nvrtcVersion) X(nvrtcGetErrorString) X(nvrtcCreateProgram) X(nvrtcDestroyProgram) X(nvrtcCompileProgram) \
  X(nvrtcGetProgramLogSize) X(nvrtcGetProgramLog) X(nvrtcGetCUBINSize) X(nvrtcGetCUBIN) \
  X(nvrtcGetPTXSize) X(nvrtcGetPTX)
// clang-format on

namespace tilehound::jit {
namespace {

struct Nvrtc {
  TILEHOUND_NVRTC_ENTRIES(TILEHOUND_DECLARE_ENTRY)
  int major = 0;
  int minor = 0;
  std::string path;
  uintmax_t file_bytes = 0;  // Tells patch releases apart, which report the same version.
};

Nvrtc load_nvrtc() {
  const SharedLibrary library(
      {"libnvrtc.so.13", "libnvrtc.so.12"},
      "compiling kernels needs NVRTC: run `pip install nvidia-cuda-nvrtc`, or name its "
      "folder in TILEHOUND_CUDA_LIBS");
  Nvrtc table;
  TILEHOUND_NVRTC_ENTRIES(TILEHOUND_LOAD_ENTRY)
  table.nvrtcVersion(&table.major, &table.minor);
  table.path = library.path();
  std::error_code ignored;
  table.file_bytes = std::filesystem::file_size(table.path, ignored);
  return table;
}

const Nvrtc& nvrtc() {
  static const Nvrtc table = load_nvrtc();
  return table;
}

std::string program_log(nvrtcProgram program) {
  size_t size = 0;
  if (nvrtc().nvrtcGetProgramLogSize(program, &size) != NVRTC_SUCCESS) return "";
  std::string log(size, '\0');
  nvrtc().nvrtcGetProgramLog(program, log.data());
  log.erase(log.find_last_not_of(std::string_view("\0\n ", 3)) + 1);
  return log;
}

// No source reads it. As an option, it is part of the job's key and reaches the workers.
constexpr const char* kMaySpill = "-DTILEHOUND_MAY_SPILL";

// What in ptxas's report shows the code to be slow, or nothing. Its C75xx messages say that it serialised
// wgmma or ignored setmaxnreg, and some of them come only as "info".
std::string slow_code_reason(const Job& job, std::string_view log) {
  const bool may_spill = std::ranges::count(job.options, kMaySpill) > 0;
  for (const std::string_view line : split(log, '\n')) {
    if (line.starts_with("ptxas") && line.find("(C75") != std::string_view::npos) {
      return "the compiler weakened the kernel";
    }
    if (!may_spill && line.find(" bytes spill stores, ") != std::string_view::npos &&
        line.find(" 0 bytes spill stores, 0 bytes spill loads") == std::string_view::npos) {
      return "the kernel spills registers";
    }
  }
  return "";
}

}  // namespace

std::string compiler_version() { return formatted("NVRTC {}.{}", nvrtc().major, nvrtc().minor); }
std::string compiler_path() { return nvrtc().path; }

Job make_job(const Program& program) {
  // Without --no-source-include, a file in the current folder could stand in for a missing header.
  Job job{program.source,
          program.headers ? program.headers : std::make_shared<const Headers>(),
          {"-arch=" + program.architecture, "-std=c++20", "-default-device", "--no-source-include",
           "--ptxas-options=-v"}};
  // From 12.9 NVRTC has a cache of its own, which starts the driver and leaves out ptxas's report on a hit.
  if (std::pair(nvrtc().major, nvrtc().minor) >= std::pair(12, 9)) job.options.emplace_back("--no-cache");
  if (environment("TILEHOUND_DEADLINES") == "1") job.options.emplace_back("-DTILEHOUND_DEADLINES");
  if (program.may_spill) job.options.emplace_back(kMaySpill);
  return job;
}

std::string job_key(const Job& job) {
  return content_hash(formatted("{} {}\n{}\n{}\n{}", compiler_version(), nvrtc().file_bytes,
                                join(job.options, " "), job.headers->hash, job.source));
}

Compiled run_nvrtc(const Job& job, std::string* ptx) {
  const auto names = mapped(job.headers->files, [](const auto& file) { return file.first.c_str(); });
  const auto texts = mapped(job.headers->files, [](const auto& file) { return file.second.c_str(); });
  const auto options = mapped(job.options, [](const std::string& option) { return option.c_str(); });

  nvrtcProgram program = nullptr;
  nvrtcResult result = nvrtc().nvrtcCreateProgram(&program, job.source.c_str(), "kernel.cu",
                                                  static_cast<int>(names.size()), texts.data(), names.data());
  const std::unique_ptr<nvrtcProgram, decltype(Nvrtc::nvrtcDestroyProgram)> owner(
      &program, nvrtc().nvrtcDestroyProgram);
  if (result == NVRTC_SUCCESS) {
    result = nvrtc().nvrtcCompileProgram(program, static_cast<int>(options.size()), options.data());
  }
  const std::string log = program_log(program);
  if (result != NVRTC_SUCCESS) {
    return {Compiled::Kind::kFailed,
            formatted("the kernel did not compile ({}):\n{}", nvrtc().nvrtcGetErrorString(result), log)};
  }
  if (const std::string reason = slow_code_reason(job, log); !reason.empty()) {
    return {Compiled::Kind::kRefused, formatted("{}:\n{}", reason, log)};
  }

  size_t size = 0;
  if (ptx != nullptr && nvrtc().nvrtcGetPTXSize(program, &size) == NVRTC_SUCCESS && size > 0) {
    ptx->resize(size - 1);  // The size counts the terminator.
    nvrtc().nvrtcGetPTX(program, ptx->data());
  }
  nvrtc().nvrtcGetCUBINSize(program, &size);
  std::string image(size, '\0');
  if (size == 0 || nvrtc().nvrtcGetCUBIN(program, image.data()) != NVRTC_SUCCESS) {
    return {Compiled::Kind::kFailed, "NVRTC produced no cubin; the architecture must begin with sm_"};
  }
  return {Compiled::Kind::kCubin, std::move(image), log};
}

CubinPtr cubin_of(Compiled compiled) {
  if (compiled.kind != Compiled::Kind::kCubin) throw Error(Cause::kCompile, compiled.bytes);
  return make_cubin(std::move(compiled.bytes));
}

std::string compile_to_ptx(const Program& program) {
  std::string ptx;
  cubin_of(run_nvrtc(make_job(program), &ptx));
  return ptx;
}

std::string encode(const Compiled& compiled) { return static_cast<char>(compiled.kind) + compiled.bytes; }

Compiled decode_compiled(std::string_view bytes) {
  if (bytes.empty()) return {Compiled::Kind::kFailed, "the compiler gave an empty answer"};
  return {static_cast<Compiled::Kind>(bytes[0]), std::string(bytes.substr(1))};
}

}  // namespace tilehound::jit
