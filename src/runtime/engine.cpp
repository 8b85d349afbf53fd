#include "runtime/engine.hpp"

#include "policy/shipped.hpp"

namespace tilehound::runtime {
namespace {

// Makes a context current for a scope, and leaves the thread as it found it.
class InsideContext {
 public:
  explicit InsideContext(const gpu::Context& context) {
    CUcontext current = nullptr;
    gpu::driver().cuCtxGetCurrent(&current);
    // If this fails, so does the work inside, with a better message.
    pushed_ = current != context.get() && gpu::driver().cuCtxPushCurrent(context.get()) == CUDA_SUCCESS;
  }
  InsideContext(const InsideContext&) = delete;
  InsideContext& operator=(const InsideContext&) = delete;
  ~InsideContext() {
    CUcontext popped = nullptr;
    if (pushed_) gpu::driver().cuCtxPopCurrent(&popped);
  }

 private:
  bool pushed_ = false;
};

// A file that someone named must exist. The default one is absent or empty until the first tune.
std::optional<db::Database> open_database(const Options& options) {
  std::filesystem::path path = options.path ? std::filesystem::path(*options.path) : db::default_path();
  if (!options.path && !db::environment_path()) {
    std::error_code error;
    if (std::filesystem::file_size(path, error) == 0 || error) path.clear();
  }
  if (path.empty()) return std::nullopt;
  return std::optional<db::Database>(std::in_place, path, db::Database::Access::kRead);
}

template <class Op>
tilehound_choice public_choice(const Prepared<Op>& prepared) {
  return {.source = static_cast<int32_t>(prepared.choice.source),
          .miss = static_cast<int32_t>(prepared.choice.miss),
          .config = prepared.choice.binary->config().c_str(),
          .scratch_bytes = prepared.scratch_bytes};
}

}  // namespace

Engine::Engine(const Options& options) : Engine(options, open_database(options)) {}

Engine::Engine(const Options& options, const std::optional<db::Database>& database)
    : warnings_(options.on_warning, options.user_data),
      context_(options.gpu),
      device_(gpu::query_device(options.gpu)) {
  const db::Snapshot snapshot = database ? database->snapshot(device_.name) : db::Snapshot{};
  if (snapshot.winners.empty() && !snapshot.other_gpus.empty()) {
    warnings_.once(formatted("the winners are for {}, and are not used on {}; tune on this GPU",
                             join(snapshot.other_gpus, " and "), device_.name));
  }
  const bool pack = database && database->is_pack();
  const CompilePolicy policy = options.compile.value_or(pack ? CompilePolicy::kOff : CompilePolicy::kSync);
  if (policy != CompilePolicy::kOff && !policy::serving_policy().warning.empty())
    warnings_.once(policy::serving_policy().warning);

  const InsideContext inside(context_);
  loaded_.reset(new Loaded{{snapshot, device_, options, policy, warnings_},
                           {snapshot, device_, options, policy, warnings_}});
  // cuBLASLt takes an SM count only as a hint, and promises no order of sums.
  if (options.cublaslt.value_or(!pack) && !options.constraints.any())
    loaded_->vendor = VendorPlans(loaded_->gemm.catalog(), warnings_);
}

Engine::~Engine() {
  const InsideContext inside(context_);
  loaded_.reset();
}

Choice<Gemm> Engine::gemm(const Call& call, CUstream stream) {
  if (call.empty()) return counted<Gemm>({});
  const InsideContext inside(context_);
  const std::span<const Tuned<Gemm>> covering = loaded_->gemm.catalog().covering(call.shape());
  if (const VendorPlan* plan = vendor_plan(call, covering); plan != nullptr && plan->launch(call, stream)) {
    return counted<Gemm>({.source = Source::kCublasLt});
  }
  const Prepared<Gemm> prepared = loaded_->gemm.prepare(call, covering);
  if (prepared.kernel == nullptr) loaded_->gemm.refuse(call, counted(prepared.choice));
  prepared.kernel->launch(call.params, stream, constraints().sms);
  return counted(prepared.choice);
}

Choice<Gemm> Engine::gemm_if_tuned(const Call& call, CUstream stream, AlgorithmFilter allowed) {
  const std::span<const Tuned<Gemm>> covering = loaded_->gemm.catalog().covering(call.shape());
  if (covering.empty()) {
    return {.miss =
                loaded_->gemm.catalog().tuned_at_any_m(call.shape()) ? Miss::kOutOfRange : Miss::kUntuned};
  }
  const InsideContext inside(context_);
  const VendorPlan* plan = vendor_plan(call, covering);
  if (plan != nullptr && allowed(plan->algorithm) && plan->launch(call, stream)) {
    return {.source = Source::kCublasLt};
  }
  if (covering.front().lost) return {};

  Miss miss = Miss::kOperands;
  for (const Tuned<Gemm>& tuned : covering) {
    if (tuned.lost || !loaded_->gemm.catalog().admits(*tuned.binary, call, Scratch::kAllowed)) continue;
    if (call.params.m < tuned.lowest_supported_m) return {.miss = Miss::kOutOfRange};
    const gemm::Kernel& kernel = tuned.binary->kernel(device_);
    if (kernel.scratch_bytes(call.params) <= call.scratch_bytes) {
      kernel.launch(call.params, stream, constraints().sms);
      return {tuned.binary, tuned.shape.m == call.params.m ? Source::kWinner : Source::kRange};
    }
    miss = Miss::kScratch;
  }
  return {.miss = miss};
}

tilehound_choice Engine::choice(const Call& call) {
  if (call.empty()) return {.config = ""};
  const InsideContext inside(context_);
  const std::span<const Tuned<Gemm>> covering = loaded_->gemm.catalog().covering(call.shape());
  if (const VendorPlan* plan = vendor_plan(call, covering)) {
    return {.source = TILEHOUND_SOURCE_CUBLASLT, .config = "cublaslt", .scratch_bytes = plan->scratch_bytes};
  }
  const Prepared<Gemm> prepared = loaded_->gemm.prepare(call, covering);
  if (prepared.kernel == nullptr) loaded_->gemm.refuse(call, prepared.choice);
  return public_choice(prepared);
}

const VendorPlan* Engine::vendor_plan(const Call& call, std::span<const Tuned<Gemm>> covering) const {
  return covering.empty() ? nullptr : loaded_->vendor.find(call, covering.front());
}

void Engine::attend(const AttentionCall& call, CUstream stream) {
  if (call.empty()) {
    counted<Attention>({});
    return;
  }
  const InsideContext inside(context_);
  const Prepared<Attention> prepared = prepare(call);
  if (prepared.kernel == nullptr) refuse(call, counted(prepared.choice));
  prepared.kernel->launch(call.params, stream);
  counted(prepared.choice);
}

tilehound_choice Engine::choice(const AttentionCall& call) {
  if (call.empty()) return {.config = ""};
  const InsideContext inside(context_);
  const Prepared<Attention> prepared = prepare(call);
  if (prepared.kernel == nullptr) refuse(call, prepared.choice);
  return public_choice(prepared);
}

Prepared<Attention> Engine::prepare(const AttentionCall& call) {
  if (constraints().any()) return {{.miss = Miss::kUntuned}};
  return loaded_->attention.prepare(call, loaded_->attention.catalog().covering(call.shape()));
}

void Engine::refuse(const AttentionCall& call, const Choice<Attention>& choice) const {
  if (!constraints().any()) loaded_->attention.refuse(call, choice);
  throw Refusal(TILEHOUND_NO_KERNEL,
                formatted("no attention kernel keeps the constraints ({}); use a context without them",
                          describe(constraints())));
}

template <class Op>
Choice<Op> Engine::counted(const Choice<Op>& choice) {
  auto& calls = calls_[static_cast<size_t>(choice.source)][static_cast<size_t>(choice.miss)];
  calls.fetch_add(1, std::memory_order_relaxed);
  return choice;
}

tilehound_stats Engine::stats() const {
  std::array<uint64_t, kSources> by_source{};
  std::array<uint64_t, kMisses> by_miss{};
  uint64_t empty = 0;  // Nothing was launched, and nothing was missed.
  for (size_t source = 0; source < kSources; ++source) {
    for (size_t miss = 0; miss < kMisses; ++miss) {
      const uint64_t calls = calls_[source][miss].load(std::memory_order_relaxed);
      (source == TILEHOUND_SOURCE_NONE && miss == TILEHOUND_MISS_NONE ? empty : by_source[source]) += calls;
      by_miss[miss] += calls;
    }
  }
  return {.empty = empty,
          .winner = by_source[TILEHOUND_SOURCE_WINNER],
          .range = by_source[TILEHOUND_SOURCE_RANGE],
          .first_choice = by_source[TILEHOUND_SOURCE_FIRST_CHOICE],
          .stand_in = by_source[TILEHOUND_SOURCE_STAND_IN],
          .cublaslt = by_source[TILEHOUND_SOURCE_CUBLASLT],
          .no_kernel = by_source[TILEHOUND_SOURCE_NONE],
          .miss_untuned = by_miss[TILEHOUND_MISS_UNTUNED],
          .miss_out_of_range = by_miss[TILEHOUND_MISS_OUT_OF_RANGE],
          .miss_operands = by_miss[TILEHOUND_MISS_OPERANDS],
          .miss_scratch = by_miss[TILEHOUND_MISS_SCRATCH],
          .kernels_compiled = loaded_->gemm.compiled() + loaded_->attention.compiled()};
}

}  // namespace tilehound::runtime
