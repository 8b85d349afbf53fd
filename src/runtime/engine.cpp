#include "runtime/engine.hpp"

#include "jit/compiler.hpp"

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

std::string_view explain(Miss miss) {
  switch (miss) {
    case Miss::kOutOfRange:
      return "no winner covers this M";
    case Miss::kOperands:
      return "the winner cannot take these pointers or strides";
    case Miss::kScratch:
      return "the winner needs more scratch memory";
    default:
      return "it has no winner on this GPU";
  }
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

  const InsideContext inside(context_);
  kernels_.reset(new Kernels{
      Catalog(snapshot, device_, options.mode, gpu::driver_version(), warnings_, options.constraints)});
  auto& [catalog, builder, router, vendor] = *kernels_;
  if (policy != CompilePolicy::kOff) {
    builder.emplace(device_, policy == CompilePolicy::kBackground, jit::compile, warnings_);
  }
  router.emplace(catalog, builder ? &*builder : nullptr, device_, options.mode);
  // cuBLASLt takes an SM count only as a hint, and promises no order of sums.
  if (options.cublaslt.value_or(!pack) && !options.constraints.any())
    vendor = VendorPlans(catalog, warnings_);
}

Engine::~Engine() {
  const InsideContext inside(context_);
  kernels_.reset();
}

Choice Engine::gemm(const Call& call, CUstream stream) {
  if (call.empty()) return counted({});
  const InsideContext inside(context_);
  const std::span<const Tuned> covering = kernels_->catalog.covering(call.shape());
  if (const VendorPlan* plan = vendor_plan(call, covering); plan != nullptr && plan->launch(call, stream)) {
    return counted({.source = Source::kCublasLt});
  }
  const Prepared prepared = prepare(call, covering);
  if (prepared.kernel == nullptr) refuse(call, counted(prepared.choice));
  prepared.kernel->launch(call.params, stream, constraints().sms);
  return counted(prepared.choice);
}

Choice Engine::gemm_if_tuned(const Call& call, CUstream stream, AlgorithmFilter allowed) {
  const std::span<const Tuned> covering = kernels_->catalog.covering(call.shape());
  if (covering.empty()) {
    return {.miss = kernels_->catalog.tuned_at_any_m(call.shape()) ? Miss::kOutOfRange : Miss::kUntuned};
  }
  const InsideContext inside(context_);
  const VendorPlan* plan = vendor_plan(call, covering);
  if (plan != nullptr && allowed(plan->algorithm) && plan->launch(call, stream)) {
    return {.source = Source::kCublasLt};
  }
  if (covering.front().lost) return {};

  Miss miss = Miss::kOperands;
  for (const Tuned& tuned : covering) {
    if (tuned.lost || !kernels_->catalog.admits(*tuned.binary, call, Scratch::kAllowed)) continue;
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
  const std::span<const Tuned> covering = kernels_->catalog.covering(call.shape());
  if (const VendorPlan* plan = vendor_plan(call, covering)) {
    return {.source = TILEHOUND_SOURCE_CUBLASLT, .config = "cublaslt", .scratch_bytes = plan->scratch_bytes};
  }
  const auto [choice, kernel, scratch_bytes] = prepare(call, covering);
  if (kernel == nullptr) refuse(call, choice);
  return {.source = static_cast<int32_t>(choice.source),
          .miss = static_cast<int32_t>(choice.miss),
          .config = choice.binary->config().c_str(),
          .scratch_bytes = scratch_bytes};
}

const VendorPlan* Engine::vendor_plan(const Call& call, std::span<const Tuned> covering) const {
  return covering.empty() ? nullptr : kernels_->vendor.find(call, covering.front());
}

Engine::Prepared Engine::prepare(const Call& call, std::span<const Tuned> covering) {
  const auto load = [&](Scratch scratch) -> Prepared {
    const Choice choice = kernels_->router->choose(call, covering, scratch);
    if (choice.binary == nullptr) return {choice};
    const gemm::Kernel& kernel = choice.binary->kernel(device_);
    return {choice, &kernel, kernel.scratch_bytes(call.params)};
  };
  // A kernel that can use scratch memory often needs none at this M, so it is asked even if there is none.
  const Prepared best = load(Scratch::kAllowed);
  return best.scratch_bytes <= call.scratch_bytes ? best : load(Scratch::kNone);
}

void Engine::refuse(const Call& call, const Choice& choice) const {
  std::string way_out =
      "compiling is off; tune it and export again, or set compile to TILEHOUND_COMPILE_SYNC";
  if (choice.build != nullptr) {
    const bool failed = choice.build->finished() && choice.build->binary() == nullptr;
    way_out = failed                               ? "none could be compiled: " + choice.build->failure()
              : kernels_->builder->in_background() ? "one is being compiled; call again later"
                                                   : "neither does any that can be compiled; split the call";
  }
  if (constraints().any()) {
    way_out +=
        formatted(" (constraints: {}; these may need A and B aligned to 16 bytes)", describe(constraints()));
  }
  const std::string_view epilogue = gemm::epilogue_name(call.kind);
  throw Refusal(
      TILEHOUND_NO_KERNEL,
      formatted("no kernel for {}x{}x{} {} to {} {}{}{} on {}: {}, no stored kernel takes the call, and {}",
                call.params.m, call.params.n, call.params.k, gemm::to_string(call.kind.in),
                gemm::to_string(call.kind.out), gemm::layout_name(call.kind), epilogue.empty() ? "" : " ",
                epilogue, device_.name, explain(choice.miss), way_out));
}

Choice Engine::counted(const Choice& choice) {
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
          .kernels_compiled = kernels_->builder ? kernels_->builder->compiled() : 0};
}

}  // namespace tilehound::runtime
