#include "ops/gemm/constraints.hpp"

#include "ops/gemm/schedule.hpp"

namespace tilehound::gemm {
namespace {

// The GPU spreads a grid's blocks over all its SMs, so only a grid of at most `sms` blocks leaves any free.
const char* sm_violation(int sms, const GemmLaunch& launch, const Shape& shape) {
  const int cluster = launch.cluster_m * launch.cluster_n * launch.cluster_k;
  if (launch.max_parts > 1 || launch.prepass_threads > 0)
    return "its second kernel would exceed the SM limit";
  if (launch.blocks_per_sm > 1) return "an SM limit allows one block for each SM";
  if (cluster > sms) return "its cluster is larger than the SM limit";
  if (launch.blocks_per_sm == 1) return nullptr;
  const int64_t tiles = divide(launch, shape.m, shape.n, shape.k, /*batch=*/1, /*resident=*/1).tiles;
  return tiles > sms / cluster / shape.batch ? "it is not persistent, and has more blocks than the SM limit"
                                             : nullptr;
}

// In both families, a sum is one chain of tensor instructions that each take the next 16 of K, whatever the
// tile. Their instructions differ, so a problem gets one of them, by a rule that does not look at M. That
// leaves TMA only an A whose stride is not M.
std::string_view invariant_family(const Shape& shape, const gpu::Device& device) {
  const GemmKind& kind = shape.kind;
  if (kind.is_packed()) return "packed";
  if (size_of(kind.in) == 4) return "simt";  // One chain in the order of K too.
  if (kind.in != Dtype::kF16 && kind.in != Dtype::kBf16) return "";
  const bool suits_tma =
      kind.a_k_major && shape.k > 0 && shape.k % 8 == 0 && (kind.b_k_major || shape.n % 8 == 0);
  const bool pairs_suit_tma = !kind.gated() || (kind.b_k_major && shape.n % 16 == 0);
  return device.compute == 90 && suits_tma && pairs_suit_tma ? "hopper" : "portable";
}

}  // namespace

const char* violation(const Constraints& constraints, const GemmLaunch& launch, const Shape& shape) {
  if (constraints.batch_invariant &&
      (launch.cluster_k > 1 || launch.max_parts > 1 || launch.sums_in_own_order != 0))
    return "it splits K, which is not batch-invariant";
  return constraints.sms > 0 ? sm_violation(constraints.sms, launch, shape) : nullptr;
}

const char* violation(const Constraints& constraints, std::string_view family, const Shape& shape,
                      const gpu::Device& device) {
  if (!constraints.batch_invariant || family == invariant_family(shape, device)) return nullptr;
  return "batch invariance allows a problem only one family, and this is another";
}

}  // namespace tilehound::gemm
