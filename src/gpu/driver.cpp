#include "gpu/driver.hpp"

#include <filesystem>
#include <variant>

#include "base/error.hpp"
#include "base/files.hpp"

// For a function that older drivers lack.
#define TILEHOUND_LATER_ENTRY(name) reinterpret_cast<decltype(&name)>(driver_library().symbol(#name))

namespace tilehound::gpu {
namespace {

const SharedLibrary& driver_library() {
  static const SharedLibrary library({"libcuda.so.1"}, "running kernels needs an NVIDIA GPU and its driver");
  return library;
}

std::string describe_result(const Driver& table, CUresult result) {
  const char* name = nullptr;
  const char* text = nullptr;
  table.cuGetErrorName(result, &name);
  table.cuGetErrorString(result, &text);
  if (name == nullptr || text == nullptr) return formatted("CUDA error {}", static_cast<int>(result));
  return formatted("{} ({})", text, name);
}

std::variant<Driver, Error> load_driver() try {
  const SharedLibrary& library = driver_library();
  Driver table;
  TILEHOUND_DRIVER_ENTRIES(TILEHOUND_LOAD_ENTRY)
  table.event_elapsed_time =
      reinterpret_cast<decltype(table.event_elapsed_time)>(library.symbol("cuEventElapsedTime"));
  const CUresult result = table.cuInit(0);
  if (result != CUDA_SUCCESS) {
    fail(Cause::kUnavailable,
         "the NVIDIA driver did not start: {}; check nvidia-smi and CUDA_VISIBLE_DEVICES",
         describe_result(table, result));
  }
  return table;
} catch (const Error& error) {
  return error;
}

// A failure is kept too, so that asking again costs no second search.
const std::variant<Driver, Error>& driver_or_error() {
  static const std::variant<Driver, Error> loaded = load_driver();
  return loaded;
}

// The driver API does not tell its release, but the library's real name and the kernel module do.
std::string driver_release() {
  constexpr std::string_view kStem = "libcuda.so.";
  std::error_code ignored;
  const std::string name = std::filesystem::canonical(driver_library().path(), ignored).filename();
  if (name.starts_with(kStem) && !name.starts_with("libcuda.so.1.") && name != "libcuda.so.1") {
    return name.substr(kStem.size());
  }
  try {
    const std::string line = read_file("/sys/module/nvidia/version");
    return line.substr(0, line.find('\n'));
  } catch (const Error&) {
    return "unknown release";
  }
}

}  // namespace

const Driver& driver() {
  const std::variant<Driver, Error>& loaded = driver_or_error();
  if (const Error* error = std::get_if<Error>(&loaded)) throw Error(*error);
  return std::get<Driver>(loaded);
}

bool gpu_present() {
  const Driver* table = std::get_if<Driver>(&driver_or_error());
  int count = 0;
  return table != nullptr && table->cuDeviceGetCount(&count) == CUDA_SUCCESS && count > 0;
}

CUcontext context_of(CUstream stream) {
  const bool is_default = stream == nullptr || stream == CU_STREAM_LEGACY || stream == CU_STREAM_PER_THREAD;
  CUcontext context = nullptr;
  CUresult result =
      is_default ? driver().cuCtxGetCurrent(&context) : driver().cuStreamGetCtx(stream, &context);
#if CUDA_VERSION >= 12040                    // Green contexts came with it.
  if (result == CUDA_ERROR_NOT_SUPPORTED) {  // CUDA 12's answer for a stream from cuGreenCtxStreamCreate.
    static const auto green_of = TILEHOUND_LATER_ENTRY(cuStreamGetGreenCtx);
    static const auto convert = TILEHOUND_LATER_ENTRY(cuCtxFromGreenCtx);
    CUgreenCtx green = nullptr;
    if (green_of(stream, &green) == CUDA_SUCCESS && green != nullptr) result = convert(&context, green);
  }
#endif
  check(result, "asking for the stream's context");
  return context;
}

int context_sms(int of_device) {
#if CUDA_VERSION >= 12040
  int version = 0;
  check(driver().cuDriverGetVersion(&version), "asking for the driver's version");
  CUdevResource resource{};
  if (version >= 12040 && TILEHOUND_LATER_ENTRY(cuCtxGetDevResource)(context_of(nullptr), &resource,
                                                                     CU_DEV_RESOURCE_TYPE_SM) == CUDA_SUCCESS)
    return static_cast<int>(resource.sm.smCount);
#endif
  return of_device;
}

std::string driver_version() {
  int version = 0;
  check(driver().cuDriverGetVersion(&version), "asking for the driver's version");
  return formatted("{} (CUDA {}.{})", driver_release(), version / 1000, version % 1000 / 10);
}

void throw_driver_error(CUresult result, const char* doing) {
  fail(result == CUDA_ERROR_OUT_OF_MEMORY ? Cause::kOutOfMemory : Cause::kGpu, "{}: {}", doing,
       describe_result(driver(), result));
}

}  // namespace tilehound::gpu
