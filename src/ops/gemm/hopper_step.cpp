#include "ops/gemm/hopper_step.hpp"

namespace tilehound::hopper {
namespace {

struct Step {
  const gemm::Shape& shape;
  const Knobs& knobs;
  const Plan& plan;
  const Rates& rates;
  double columns;
  double sharing;

  double slabs() const { return 1.0 * knobs.tile_k / kSlabK; }

  // A consumer waits for each set of FP8's partial sums, and adds it up. A second set hides all but the last.
  double promotion_cycles() const {
    if (plan.partial_sums == 0) return 0;
    const double products = slabs() * plan.row_blocks;
    // A large swapped tile reads its block scales from shared memory between the additions.
    const double for_each_sum = plan.column_scales == 0 || knobs.swap == 0 ? rates.promotion
                                : plan.holds_scales                        ? rates.swapped_promotion
                                                                           : rates.unheld_promotion;
    return (plan.partial_sums > 1 ? 1 : products) * for_each_sum * plan.columns / 2;
  }

  // Of exact f32.
  double ffma_cycles() const {
    const double used = columns == 8 && (knobs.swap != 0 ? shape.m : shape.n) <= 2 ? 2 : columns;
    const double of_rows =
        (knobs.swap != 0 ? plan.b : plan.a).k_major ? rates.ffma_rows : rates.ffma_strided_rows;
    const double slab = plan.row_blocks * (of_rows + rates.ffma * used) + rates.ffma_column * used;
    const double warp = slabs() * slab;
    return sharing * knobs.consumers * warp + rates.ffma_step;
  }

  // Of a step whose products alone would take `tensor`. TF32 that is not K-major adds to it.
  double layout_cycles(double tensor) const {
    double cycles = tensor;
    if (plan.rows_in_registers) {
      const double groups = knobs.tile_k / 16.0 * plan.row_blocks / plan.products_in_group;
      const double own = tensor / (sharing * plan.tile_warps / 4) / groups;
      const double loading = rates.register_wait + rates.register_load * plan.products_in_group;
      const double products = sharing * plan.rows / kWgmmaRows * knobs.tile_k / 16;
      cycles = std::max(tensor + rates.register_contention * products, groups * std::max(own, loading));
    }
    if (!plan.transposes) return cycles;
    const double squares = columns / kWideSpan;
    const double transposing = (rates.square_cycles * squares + rates.square_wait) / plan.transposer_warps;
    return std::max(cycles, transposing) + rates.square_contention * squares * sharing;
  }

  double wgmma_cycles() const {
    const double slices = knobs.tile_k / 16.0;
    const double wgmma = std::max(columns / 2, wgmma_bytes(columns) / 128);
    const double tensor = sharing * plan.tile_warps / 4 * plan.row_blocks * slices * wgmma;
    const double chain =
        slices * std::max(rates.chain_cycles / std::max(1, plan.partial_sums), plan.row_blocks * wgmma) +
        rates.step_cycles + promotion_cycles();
    if (plan.partial_sums > 0) {
      const double reads = tensor / wgmma * wgmma_bytes(columns);
      const double memory = (reads + rates.promotion_writes * sharing * plan.stage_bytes) / 128;
      return soft_max(std::max(tensor, memory), chain, rates.promotion_softness);
    }
    return std::max(layout_cycles(tensor), chain);
  }
};

}  // namespace

double multiplying_cycles(const gemm::Shape& shape, const Knobs& knobs, const Plan& plan, const Rates& rates,
                          double columns, double sharing) {
  const Step step{shape, knobs, plan, rates, columns, sharing};
  return shape.kind.in == Dtype::kF32 ? step.ffma_cycles() : step.wgmma_cycles();
}

}  // namespace tilehound::hopper
