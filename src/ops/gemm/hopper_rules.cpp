#include "ops/gemm/hopper_rules.hpp"

#include "ops/gemm/constraints.hpp"
#include "ops/gemm/hopper_prepass.hpp"
#include "ops/gemm/kernel.hpp"

namespace tilehound::hopper {
namespace {

// Far more than any GPU's memory holds, and few enough for the launcher's 32-bit counters.
constexpr double kMaxTiles = 1 << 28;

const char* geometry_obstacle(const Knobs& knobs, const Plan& plan) {
  if (plan.row_blocks * kWgmmaRows * plan.tile_warps / 4 != plan.rows) {
    return "each consumer needs a multiple of 64 of the tile's rows (its columns, if swapped)";
  }
  for (const OperandPlan& operand : {plan.a, plan.b}) {
    if (operand.extent % (operand.k_major ? 8 * operand.sharers : operand.box.inner) != 0) {
      return "an operand's tile does not divide into whole swizzle patterns";
    }
  }
  if (knobs.cluster_m * knobs.cluster_n * knobs.split_k > kMaxCluster)
    return "a cluster has at most 8 blocks";
  if (knobs.turns != 0 && (knobs.consumers != 2 || knobs.split_k > 1 || knobs.store >= kStoreDeferred)) {
    return "turns needs two consumers, split_k=1, and store=0 or 1";
  }
  if (knobs.lag > 0 && (knobs.consumers != 2 || knobs.turns != 0 || knobs.lag >= knobs.stages))
    return "lag needs two consumers without turns, and more stages than itself";
  if (knobs.split_k > 1 && (knobs.parts > 1 || knobs.store != kStoreDirect || knobs.lag > 0)) {
    return "split_k goes only with parts=1, store=0 and lag=0";
  }
  return nullptr;
}

const char* store_obstacle(const Knobs& knobs, const Plan& plan) {
  const GemmKind& kind = plan.launch.kind;
  if (knobs.store == kStoreDirect) return nullptr;
  if (knobs.swap == 0 && plan.columns % 16 != 0)
    return "a store through TMA needs a tile_n that is a multiple of 16";
  if (size_of(kind.out) == 4 && (plan.columns % kWideSpan != 0 || kind.gated() || kind.grouped))
    return "a store of f32 through TMA needs tile sides that are multiples of 32, and no groups or gated "
           "pair";
  if (knobs.store == kStoreBuffered && (plan.partial_sums == 0 || kind.reads_c))
    return "store=3 is for FP8's accurate sums, without a C";
  return nullptr;
}

const char* quantising_obstacle(const gemm::Query& query, const Knobs& knobs, const Plan& plan) {
  const auto& [m, n, k, batch, kind] = query.shape;
  if (!plan.has_prepass) return nullptr;
  if (knobs.parts > 1) return "dynamic scales go with parts only if tile_m is 8";
  if (!query.scratch) return "it needs scratch memory";
  return gemm::prepass_bytes(kind, m, k, batch) > gemm::kMaxScratchBytes ? "A does not fit in scratch memory"
                                                                         : nullptr;
}

const char* float_obstacle(const Knobs& knobs, const Plan& plan) {
  const GemmKind& kind = plan.launch.kind;
  if (size_of(kind.in) != 4) return nullptr;
  if (kind.grouped || kind.gated()) return "groups and gated pairs take no f32 inputs";
  if (plan.transposes && knobs.tile_k != kSlabK) return "an operand is transposed only with tile_k=64";
  if (kind.in == Dtype::kTf32) return nullptr;
  if (!(knobs.swap != 0 ? plan.a : plan.b).k_major)
    return "exact f32 needs B contiguous in K, or with swap=1, A";
  if (knobs.turns != 0 || knobs.lag > 0 || knobs.store != kStoreDirect)
    return "exact f32 goes only with turns=0, lag=0 and store=0";
  return nullptr;
}

const char* fusion_obstacle(const Knobs& knobs, const Plan& plan) {
  const GemmKind& kind = plan.launch.kind;
  if (kind.gated()) {
    if (!kind.b_k_major) return "a gated pair's weights must be contiguous in K";
    if (plan.b.box.outer % 16 != 0) return "a block loads a gated pair 16 columns at a time";
    if (knobs.store != kStoreDirect && knobs.tile_n % 32 != 0)
      return "a gated pair's store through TMA needs a tile_n that is a multiple of 32";
  }
  if (kind.grouped && (knobs.split_k > 1 || knobs.parts > 1)) return "groups are not cut along K";
  if (kind.grouped && (knobs.prefetch > 0 || knobs.warm > 0))
    return "groups are unknown until the previous kernel has ended";
  if (!kind.grouped && (knobs.trim > 0 || knobs.persistent == 0))
    return "trim and persistent=0 are for groups";
  if (knobs.trim > 0 && (knobs.swap == 0 || knobs.tile_m % knobs.trim != 0))
    return "trim needs swap=1, and must divide tile_m";
  // Each height has a main loop of its own, and the compiler stops inlining them.
  if (knobs.trim > 0 && knobs.store == kStoreDeferred && knobs.tile_m > 12 * knobs.trim)
    return "a deferred store allows a trimmed tile at most 12 heights";
  if (plan.partial_sums > 0 && (knobs.trim > 0 || knobs.lag > 0))
    return "trim and lag do not go with FP8's accurate sums";
  if (plan.column_scales > 0 && knobs.tile_n % 64 != 0 && 64 % knobs.tile_n != 0)
    return "block scales need a tile_n that divides 64, or is a multiple of it";
  if (knobs.lead > 0 && plan.c_source != kCStaged) return "lead needs a C that comes through TMA";
  if (knobs.turns != 0 && plan.c_steps >= knobs.stages) return "with turns, C must not fill all the stages";
  return nullptr;
}

const char* call_obstacle(const gemm::Query& query, const GemmLaunch& launch) {
  const gemm::Shape& shape = query.shape;
  if (shape.k < launch.min_k) return "TMA cannot describe a K of 0";
  if (query.alignment.a < launch.a_alignment || query.alignment.b < launch.b_alignment) {
    return "TMA needs A and B, and their strides, aligned to 16 bytes";
  }
  if (query.alignment.d < launch.d_alignment || shape.n % launch.n_multiple != 0) {
    return "the rows of D are not aligned well enough for its stores";
  }
  if (query.alignment.c < launch.c_alignment) return "TMA needs C aligned to 16 bytes";
  if (query.alignment.siblings % launch.tile_n != 0) return "its tiles would straddle two sibling layers";
  if (launch.max_parts > 1 && !query.scratch) return "it needs scratch memory";
  if (const char* reason = gemm::violation(query.constraints, launch, shape)) return reason;
  const int64_t tiles = ceil_div<int64_t>(shape.m, launch.tile_m) * ceil_div<int64_t>(shape.n, launch.tile_n);
  return static_cast<double>(tiles) * static_cast<double>(shape.batch) > kMaxTiles ? "D has too many tiles"
                                                                                   : nullptr;
}

}  // namespace

const char* find_obstacle(const gemm::Query& query, const Knobs& knobs, const Plan& plan) {
  if (const char* reason = fusion_obstacle(knobs, plan)) return reason;
  if (const char* reason = geometry_obstacle(knobs, plan)) return reason;
  if (const char* reason = store_obstacle(knobs, plan)) return reason;
  if (const char* reason = float_obstacle(knobs, plan)) return reason;
  if (const char* reason = quantising_obstacle(query, knobs, plan)) return reason;
  if (plan.registers > plan.register_limit) return "its sums do not fit in registers";
  // The assembler holds each wgmma, with 26 registers to spare, to what a thread has at launch.
  if (plan.columns / 2 + 26 > 65536 / plan.launch.threads) return "one wgmma does not fit in registers";
  if (plan.launch.shared_bytes > query.device.shared_per_block) return "it does not fit in shared memory";
  if (blocks_that_fit(plan, query.device) < knobs.blocks) return "that many blocks do not fit on an SM";
  if (query.device.clusters.at(knobs.cluster_m * knobs.cluster_n * knobs.split_k) == 0) {
    return "this GPU has no clusters of that size";
  }
  return call_obstacle(query, plan.launch);
}

}  // namespace tilehound::hopper
