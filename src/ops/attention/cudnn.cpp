#include "ops/attention/cudnn.hpp"

#include <dlfcn.h>

#include <future>

#include "base/error.hpp"
#include "base/library.hpp"
#include "gpu/driver.hpp"

namespace tilehound::vendor {
namespace {

// These need none of cuDNN's headers: a handle is a pointer, and a status is 0 for success.
struct CudnnApi {
  size_t (*cudnnGetVersion)();
  const char* (*cudnnGetErrorString)(int status);
  int (*cudnnCreate)(void** handle);
  int (*cudnnDestroy)(void* handle);
  int (*cudnnSetStream)(void* handle, CUstream stream);
  const CudnnModule* module;
};

const CudnnModule& open_cudnn_module() {
  const std::filesystem::path path = own_library("libtilehound_cudnn.so");
  void* handle = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
  if (handle == nullptr) fail(Cause::kUnavailable, "{}; install tilehound again", dlerror());
  const auto* module = static_cast<const CudnnModule*>(dlsym(handle, "tilehound_cudnn_module"));
  if (module == nullptr || module->version != CudnnModule::kVersion) {
    fail(Cause::kUnavailable, "{} is from another version of tilehound; install it again", path.string());
  }
  return *module;
}

const CudnnApi& cudnn_api() {
  static const CudnnApi api = [] {
    const SharedLibrary library({"libcudnn.so.9"}, "run `pip install nvidia-cudnn-cu13`");
    const SharedLibrary runtime({"libcudart.so.13", "libcudart.so.12"},
                                "run `pip install nvidia-cuda-runtime`");
    CudnnApi table{.module = &open_cudnn_module()};
    table.module->use_libraries(library.handle(), runtime.handle());
    TILEHOUND_LOAD_ENTRY(cudnnGetVersion)
    TILEHOUND_LOAD_ENTRY(cudnnGetErrorString)
    TILEHOUND_LOAD_ENTRY(cudnnCreate)
    TILEHOUND_LOAD_ENTRY(cudnnDestroy)
    TILEHOUND_LOAD_ENTRY(cudnnSetStream)
    return table;
  }();
  return api;
}

void require_cudnn(int status, const char* doing) {
  if (status != 0) fail(Cause::kUnavailable, "{}: {}", doing, cudnn_api().cudnnGetErrorString(status));
}

}  // namespace

std::string cudnn_version() {
  const size_t version = cudnn_api().cudnnGetVersion();
  return formatted("cuDNN {}.{}.{}", version / 10000, version / 100 % 100, version % 100);
}

Attention with_simplest_mask(Attention attention) {
  if (attention.causal == Causal::kNo) return attention;
  const bool from_bottom = attention.causal == Causal::kBottomRight;
  if (attention.window >= (from_bottom ? attention.keys : attention.queries)) attention.window = 0;
  if (from_bottom && attention.queries == 1 && attention.window == 0) {
    attention.causal = Causal::kNo;
  } else if (attention.queries == attention.keys) {
    attention.causal = Causal::kTopLeft;
  }
  return attention;
}

void AttentionPlan::attend(const AttentionOperands& operands, Workspace workspace) const {
  if (const char* refusal = engines_->attend(engine_, operands, workspace.memory)) {
    fail(Cause::kUnavailable, "cuDNN's attention: {}", refusal);
  }
}

Cudnn::Cudnn(CUstream stream) {
  const CudnnApi& api = cudnn_api();
  void* handle = nullptr;
  require_cudnn(api.cudnnCreate(&handle), "starting cuDNN");
  handle_.reset(handle, api.cudnnDestroy);
  require_cudnn(api.cudnnSetStream(handle, stream), "setting cuDNN's stream");
}

std::vector<AttentionPlan> Cudnn::plans(const Attention& attention, size_t workspace_bytes) const {
  // The deleter keeps the handle alive.
  const std::shared_ptr<CudnnEngines> engines(
      cudnn_api().module->propose(handle_.get(), with_simplest_mask(attention)),
      [handle = handle_](const CudnnEngines* proposed) { delete proposed; });

  CUcontext context = nullptr;
  gpu::check(gpu::driver().cuCtxGetCurrent(&context), "asking for the current context");
  std::vector<std::future<bool>> builds(engines->count());
  for (size_t engine = 0; engine < builds.size(); ++engine) {
    builds[engine] = std::async(std::launch::async, [&, engine] {
      gpu::check(gpu::driver().cuCtxSetCurrent(context), "setting a thread's context");
      return engines->build(engine, workspace_bytes);
    });
  }

  std::vector<AttentionPlan> built;
  for (size_t engine = 0; engine < builds.size(); ++engine) {
    if (builds[engine].get()) built.emplace_back(engines, engine);
  }
  return built;
}

}  // namespace tilehound::vendor
