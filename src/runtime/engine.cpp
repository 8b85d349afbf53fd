#include "runtime/engine.hpp"

#include "jit/compiler.hpp"
#include "ops/arguments.hpp"
#include "policy/shipped.hpp"

namespace tilehound::runtime {
namespace {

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

CUdevice gpu_of(CUcontext context) {
  const gpu::InsideContext inside(context);
  CUdevice device = 0;
  gpu::check(gpu::driver().cuCtxGetDevice(&device), "asking for a context's GPU");
  return device;
}

std::string explain(Miss miss, const Operation& operation) {
  switch (miss) {
    case Miss::kOutOfRange:
      return formatted("no winner covers this {}", operation.tokens);
    case Miss::kOperands:
      return "the winner cannot take these pointers or strides, or run in this context";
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
      primary_{context_.get(), true, gpu::query_device(options.gpu)} {
  const gpu::Device& device = primary_.device;
  const db::Snapshot snapshot = database ? database->snapshot(device.name) : db::Snapshot{};
  if (snapshot.winners.empty() && !snapshot.other_gpus.empty()) {
    warnings_.once(formatted("the winners are for {}, and are not used on {}; tune on this GPU",
                             join(snapshot.other_gpus, " and "), device.name));
  }
  const bool pack = database && database->is_pack();
  const CompilePolicy policy = options.compile.value_or(pack ? CompilePolicy::kOff : CompilePolicy::kSync);
  if (policy != CompilePolicy::kOff && !policy::serving_policy().warning.empty())
    warnings_.once(policy::serving_policy().warning);

  const gpu::InsideContext inside(primary_.context);
  const bool vendor = options.cublaslt.value_or(!pack) && !options.constraints.any();
  catalog_.emplace(snapshot, device,
                   Catalog::Settings{options.mode, gpu::driver_version(), options.constraints, vendor},
                   warnings_);
  if (policy != CompilePolicy::kOff)
    builder_.emplace(device, policy == CompilePolicy::kBackground, jit::compile, warnings_);
  router_ = std::make_unique<Router>(*catalog_, builder_ ? &*builder_ : nullptr, device, options.mode);
}

Engine::~Engine() {
  const gpu::InsideContext inside(primary_.context);
  builder_.reset();
  catalog_.reset();
}

const Site& Engine::site_of(CUstream stream) {
  CUcontext context = gpu::context_of(stream);
  if (context == nullptr || context == primary_.context) return primary_;
  unsigned long long id = 0;
  gpu::check(gpu::driver().cuCtxGetId(context, &id), "asking for the stream's context");
  const std::lock_guard lock(sites_mutex_);
  if (!other_sites_.contains(id)) {
    const bool same_gpu = gpu_of(context) == gpu_of(primary_.context);
    const gpu::InsideContext inside(context);
    other_sites_.emplace(id, same_gpu ? Site{context, false, gpu::part_in_context(primary_.device)} : Site{});
  }
  const Site& site = other_sites_.at(id);
  return site.context != nullptr ? site : primary_;
}

Plan Engine::plan_at(const Site& site, const Call& call, const Pointers* at, size_t scratch_bytes,
                     Scope scope) {
  if (call.empty()) return {.site = &site};
  // A kernel that can use scratch memory often needs none at this size, so it is asked even if there is none.
  for (bool scratch = true;; scratch = false) {
    Plan plan{router_->choose(call, scope, scratch, site.largest_cluster()), nullptr, 0, &site, scope};
    const VendorSolution* vendor = site.primary && at != nullptr ? plan.choice.vendor : nullptr;
    if (const auto needed = vendor != nullptr ? vendor->scratch_bytes(call, *at) : std::nullopt;
        needed && *needed <= scratch_bytes)
      return {{.source = Source::kCublasLt, .vendor = vendor}, nullptr, *needed, &site, scope};
    if (plan.choice.binary == nullptr) return plan;
    plan.launcher = &plan.choice.binary->launcher(site);
    plan.scratch_bytes = plan.launcher->scratch_bytes(call);
    if (plan.scratch_bytes <= scratch_bytes || !scratch) return plan;
    if (call.problem().operation().needs_scratch)
      fail(Cause::kBadInput, "scratch_bytes is {}; this call needs {}", scratch_bytes, plan.scratch_bytes);
  }
}

Choice Engine::run_at(const Plan& plan, const Call& call, const Pointers& at, Workspace scratch,
                      CUstream stream) {
  const Choice& choice = plan.choice;
  if (plan.launcher != nullptr) {
    plan.launcher->launch(call, at, scratch.memory, stream, catalog_->constraints().sms);
  } else if (choice.source == Source::kCublasLt) {
    if (!choice.vendor->scratch_bytes(call, at) || !choice.vendor->launch(call, at, scratch.memory, stream))
      return run_at(plan_at(*plan.site, call, nullptr, scratch.bytes, plan.scope), call, at, scratch, stream);
  } else if (plan.scope == Scope::kTunedOnly) {
    return choice;
  }
  calls_[static_cast<size_t>(choice.source)][static_cast<size_t>(choice.miss)].fetch_add(
      1, std::memory_order_relaxed);
  require_kernel(plan, call);
  return choice;
}

Plan Engine::plan(const Call& call, size_t scratch_bytes, Scope scope) {
  const Site& site = site_of(nullptr);
  const gpu::InsideContext inside(site.context);
  const Pointers at = call.pointers();
  const Plan plan = plan_at(site, call, &at, scratch_bytes, scope);
  require_kernel(plan, call);
  return plan;
}

Choice Engine::run(const Plan& plan, const Call& call, const Pointers& at, Workspace scratch,
                   CUstream stream) {
  const Site& site = site_of(stream);
  const gpu::InsideContext inside(site.context);
  // It was promised a kernel, also where the vendor refuses these pointers, or where the winner needs more
  // scratch memory for other SMs.
  Plan promised = plan;
  if (plan.choice.source != Source::kNone) promised.scope = Scope::kAnyKernel;
  if (&site != plan.site) promised = plan_at(site, call, &at, scratch.bytes, promised.scope);
  return run_at(promised, call, at, scratch, stream);
}

Choice Engine::launch(const Call& call, CUstream stream, Scope scope) {
  const Site& site = site_of(stream);
  const gpu::InsideContext inside(site.context);
  const Pointers at = call.pointers();
  return run_at(plan_at(site, call, &at, call.scratch.bytes, scope), call, at, call.scratch, stream);
}

void Engine::require_kernel(const Plan& plan, const Call& call) const {
  const Choice& choice = plan.choice;
  if (choice.source != Source::kNone || choice.miss == Miss::kNone || plan.scope == Scope::kTunedOnly) return;
  const Problem& problem = call.problem();
  Constraints constraints = catalog_->constraints();
  constraints.batch_invariant |= call.batch_invariant;
  if (!can_be_constrained(problem, {.constraints = constraints})) {
    throw Refusal(TILEHOUND_NO_KERNEL,
                  formatted("no {} kernel keeps the constraints ({}); use a context without them",
                            problem.operation().title, describe(constraints)));
  }
  std::string way_out =
      "compiling is off; tune it and export again, or set compile to TILEHOUND_COMPILE_SYNC";
  if (choice.build != nullptr) {
    const bool failed = choice.build->finished() && choice.build->binary() == nullptr;
    way_out = failed                      ? "none could be compiled: " + choice.build->failure()
              : builder_->in_background() ? "one is being compiled; call again later"
                                          : "neither does any that can be compiled; split the call";
  }
  if (constraints.any())
    way_out +=
        formatted(" (constraints: {}; these may need inputs aligned to 16 bytes)", describe(constraints));
  throw Refusal(
      TILEHOUND_NO_KERNEL,
      formatted("no kernel for {} on {}: {}, no stored kernel takes the call, and {}", problem.label(),
                primary_.device.name, explain(choice.miss, problem.operation()), way_out));
}

tilehound_winner Engine::winner(const Call& call) const {
  if (call.empty()) return {};
  const Choice choice = router_->choose(call, Scope::kTunedOnly);
  if (choice.tuned == nullptr) return {.miss = static_cast<int32_t>(choice.miss)};
  const bool exact = choice.tuned->signature.tokens == call.problem().tokens();
  return {.source = exact ? TILEHOUND_SOURCE_WINNER : TILEHOUND_SOURCE_RANGE,
          .speedup = choice.tuned->speedup,
          .noise = choice.tuned->noise};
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
          .kernels_compiled = builder_ ? builder_->compiled() : 0};
}

}  // namespace tilehound::runtime
