#include "dropin/gpus.hpp"

#include <algorithm>

#include "gpu/driver.hpp"

namespace tilehound::dropin {
namespace {

// What cuBLAS recommends for itself on Hopper. At most 256 MiB in all.
constexpr size_t kOwnWorkspaceBytes = size_t{32} << 20;
constexpr size_t kMaxOwnWorkspaces = 8;

bool is_capturing(CUstream stream) {
  CUstreamCaptureStatus status = CU_STREAM_CAPTURE_STATUS_NONE;
  return gpu::driver().cuStreamIsCapturing(stream, &status) != CUDA_SUCCESS ||
         status != CU_STREAM_CAPTURE_STATUS_NONE;
}

// The ordinal of the GPU whose primary context is the current one, if there is such a GPU.
std::optional<int> current_gpu() {
  CUdevice device = 0;
  unsigned flags = 0;
  int active = 0;
  gpu::check(gpu::driver().cuCtxGetDevice(&device), "asking for the current GPU");
  gpu::check(gpu::driver().cuDevicePrimaryCtxGetState(device, &flags, &active), "asking for the GPU's state");
  int ordinal = 0;
  while (gpu::device_handle(ordinal) != device) ++ordinal;
  if (active == 0 || gpu::Context(ordinal).get() != gpu::context_of(nullptr)) return std::nullopt;
  return ordinal;
}

Fate fate_of(const runtime::Choice& choice) {
  if (choice.source == runtime::Source::kWinner) return Fate::kWinner;
  if (choice.source == runtime::Source::kRange) return Fate::kRange;
  if (choice.source == runtime::Source::kCublasLt) return Fate::kLtAlgorithm;
  if (choice.source != runtime::Source::kNone) return Fate::kConstrained;
  if (choice.miss == runtime::Miss::kUntuned) return Fate::kUntuned;
  if (choice.miss == runtime::Miss::kOutOfRange) return Fate::kOutOfRange;
  if (choice.miss == runtime::Miss::kOperands) return Fate::kOperands;
  if (choice.miss == runtime::Miss::kScratch) return Fate::kWorkspace;
  return Fate::kCublasFaster;
}

// 0 is no limit.
int tighter(int sms, int other_sms) {
  return sms > 0 && other_sms > 0 ? std::min(sms, other_sms) : sms + other_sms;
}

}  // namespace

Fate Gpus::serve(const Request& request) {
  ContextId context = 0;
  if (gpu::driver().cuCtxGetId(nullptr, &context) != CUDA_SUCCESS) return Fate::kContext;
  const EngineKey key{context, tighter(options_.constraints.sms, request.sm_target)};
  const Opened* known = engines_.find(key);
  const auto [engine, refusal] = known != nullptr ? *known : open(key, request.stream);
  if (engine == nullptr) return refusal;
  const runtime::Scope scope =
      options_.constraints.any() ? runtime::Scope::kAnyKernel : runtime::Scope::kTunedOnly;

  const Fate fate = fate_of(engine->launch(request.call, request.stream, scope));
  if (fate == Fate::kOperands && request.call.batch_invariant) {
    gemm::GemmCall in_any_order = request.call;
    in_any_order.batch_invariant = false;
    if (engine->winner(in_any_order).miss != TILEHOUND_MISS_OPERANDS) return Fate::kWholeK;
  }
  // A graph may run on any stream, so it cannot share a stream's workspace.
  if (fate != Fate::kWorkspace || !request.may_allocate || is_capturing(request.stream)) return fate;

  gemm::GemmCall call = request.call;
  call.scratch = {own_workspace(context, request.stream), kOwnWorkspaceBytes};
  if (call.scratch.memory == nullptr) return fate;
  return fate_of(engine->launch(call, request.stream, scope));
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
    const gpu::RelaxedCapture relaxed;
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
  const std::tuple key(context, stream, std::this_thread::get_id());
  if (const auto place = workspaces_.find(key); place != workspaces_.end()) return place->second;
  if (workspaces_.size() == kMaxOwnWorkspaces) return nullptr;
  const gpu::RelaxedCapture relaxed;
  CUdeviceptr memory = 0;
  if (gpu::driver().cuMemAlloc(&memory, kOwnWorkspaceBytes) != CUDA_SUCCESS) memory = 0;
  return workspaces_[key] = reinterpret_cast<void*>(memory);
}

}  // namespace tilehound::dropin
