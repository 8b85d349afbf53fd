#include "dropin/gpus.hpp"

#include <algorithm>
#include <bit>

#include "gpu/driver.hpp"

#define TILEHOUND_CONTEXT_ENTRIES(X) X(cuCtxGetId) X(cuCtxGetDevice) X(cuDevicePrimaryCtxGetState)

namespace tilehound::dropin {
namespace {

// What cuBLAS recommends for itself on Hopper. At most 256 MiB in all.
constexpr size_t kOwnWorkspaceBytes = size_t{32} << 20;
constexpr size_t kMaxOwnWorkspaces = 8;

struct ContextApi {
  TILEHOUND_CONTEXT_ENTRIES(TILEHOUND_DECLARE_ENTRY)
};

const ContextApi& context_api() {
  static const ContextApi api = [] {
    const SharedLibrary library({"libcuda.so.1"}, "running kernels needs an NVIDIA GPU and its driver");
    ContextApi table;
    TILEHOUND_CONTEXT_ENTRIES(TILEHOUND_LOAD_ENTRY)
    return table;
  }();
  return api;
}

// Without this, setting up would break a capture that is under way on another stream.
class BesideCaptures {
 public:
  BesideCaptures() { gpu::driver().cuThreadExchangeStreamCaptureMode(&mode_); }
  BesideCaptures(const BesideCaptures&) = delete;
  BesideCaptures& operator=(const BesideCaptures&) = delete;
  ~BesideCaptures() { gpu::driver().cuThreadExchangeStreamCaptureMode(&mode_); }

 private:
  CUstreamCaptureMode mode_ = CU_STREAM_CAPTURE_MODE_RELAXED;
};

bool is_capturing(CUstream stream) {
  CUstreamCaptureStatus status = CU_STREAM_CAPTURE_STATUS_NONE;
  return gpu::driver().cuStreamIsCapturing(stream, &status) != CUDA_SUCCESS ||
         status != CU_STREAM_CAPTURE_STATUS_NONE;
}

// The ordinal of the GPU whose primary context is the current one, if there is such a GPU.
std::optional<int> current_gpu() {
  CUcontext current = nullptr;
  CUdevice device = 0;
  unsigned flags = 0;
  int active = 0;
  gpu::check(gpu::driver().cuCtxGetCurrent(&current), "asking for the current context");
  gpu::check(context_api().cuCtxGetDevice(&device), "asking for the current GPU");
  gpu::check(context_api().cuDevicePrimaryCtxGetState(device, &flags, &active), "asking for the GPU's state");
  int ordinal = 0;
  while (gpu::device_handle(ordinal) != device) ++ordinal;
  if (active == 0 || gpu::Context(ordinal).get() != current) return std::nullopt;
  return ordinal;
}

bool any_algorithm(const vendor::Algorithm&) { return true; }

bool keeps_partial_sums_exact(const vendor::Algorithm& algorithm) {
  // The library that the runtime took the algorithm to.
  static const auto get = reinterpret_cast<decltype(&cublasLtMatmulAlgoConfigGetAttribute)>(
      SharedLibrary({"libcublasLt.so.13", "libcublasLt.so.12"}, "install cuBLAS")
          .symbol("cublasLtMatmulAlgoConfigGetAttribute"));
  const auto algo = std::bit_cast<cublasLtMatmulAlgo_t>(algorithm);
  uint32_t scheme = 0;
  size_t written = 0;
  return get(&algo, CUBLASLT_ALGO_CONFIG_REDUCTION_SCHEME, &scheme, sizeof scheme, &written) ==
             CUBLAS_STATUS_SUCCESS &&
         (scheme == CUBLASLT_REDUCTION_SCHEME_NONE || scheme == CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE);
}

Fate fate_of(const runtime::Choice<runtime::Gemm>& choice) {
  if (choice.source == runtime::Source::kWinner) return Fate::kWinner;
  if (choice.source == runtime::Source::kRange) return Fate::kRange;
  if (choice.source == runtime::Source::kCublasLt) return Fate::kLtAlgorithm;
  if (choice.source != runtime::Source::kNone) return Fate::kConstrained;
  switch (choice.miss) {
    case runtime::Miss::kUntuned:
      return Fate::kUntuned;
    case runtime::Miss::kOutOfRange:
      return Fate::kOutOfRange;
    case runtime::Miss::kOperands:
      return Fate::kOperands;
    case runtime::Miss::kScratch:
      return Fate::kWorkspace;
    case runtime::Miss::kNone:
      break;
  }
  return Fate::kCublasFaster;
}

// 0 is no limit.
int tighter(int sms, int other_sms) {
  return sms > 0 && other_sms > 0 ? std::min(sms, other_sms) : sms + other_sms;
}

}  // namespace

Fate Gpus::serve(const Request& request) {
  ContextId context;
  if (context_api().cuCtxGetId(nullptr, &context.value) != CUDA_SUCCESS) return Fate::kContext;
  const EngineKey key{context, tighter(options_.constraints.sms, request.sm_target)};
  const Opened* known = engines_.find(key);
  const auto [engine, refusal] = known != nullptr ? *known : open(key, request.stream);
  if (engine == nullptr) return refusal;
  if (options_.constraints.any()) return fate_of(engine->gemm(request.call, request.stream));

  const auto allowed = request.may_round_partial_sums ? any_algorithm : keeps_partial_sums_exact;
  const Fate fate = fate_of(engine->gemm_if_tuned(request.call, request.stream, allowed));
  // A graph may run on any stream, so it cannot share a stream's workspace.
  if (fate != Fate::kWorkspace || !request.may_allocate || is_capturing(request.stream)) return fate;

  runtime::Call call = request.call;
  call.params.scratch = static_cast<float*>(own_workspace(context, request.stream));
  if (call.params.scratch == nullptr) return fate;
  call.scratch_bytes = kOwnWorkspaceBytes;
  return fate_of(engine->gemm_if_tuned(call, request.stream, allowed));
}

Gpus::Opened Gpus::open(EngineKey key, CUstream stream) {
  const std::lock_guard lock(opening_);
  if (const Opened* known = engines_.find(key)) return *known;
  if (opened_ == kMaxEngines) return {};
  runtime::Options options = options_;
  options.constraints.sms = key.sms;
  // cuBLASLt, which constraints rule out, cannot start up inside a capture. A later call tries again.
  if (!options.constraints.any() && is_capturing(stream)) return {.refusal = Fate::kCapture};

  ++opened_;
  Opened opened;
  try {
    const BesideCaptures relaxed;
    if (const std::optional<int> ordinal = current_gpu()) {
      options.gpu = *ordinal;
      opened.engine = new runtime::Engine(options);
    }
  } catch (const Error&) {
    engines_.insert(key, {.refusal = Fate::kError});
    throw;
  }
  engines_.insert(key, opened);
  return opened;
}

// Null if there is no room for it.
void* Gpus::own_workspace(ContextId context, CUstream stream) {
  const std::lock_guard lock(allocating_);
  const std::tuple key(context.value, stream, std::this_thread::get_id());
  if (const auto place = workspaces_.find(key); place != workspaces_.end()) return place->second;
  if (workspaces_.size() == kMaxOwnWorkspaces) return nullptr;
  const BesideCaptures relaxed;
  CUdeviceptr memory = 0;
  if (gpu::driver().cuMemAlloc(&memory, kOwnWorkspaceBytes) != CUDA_SUCCESS) memory = 0;
  return workspaces_[key] = reinterpret_cast<void*>(memory);
}

}  // namespace tilehound::dropin
