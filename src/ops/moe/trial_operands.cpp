#include "ops/moe/trial_operands.hpp"

#include <cmath>

namespace tilehound::moe {

void Operands::add_weights(Layer& layer, bool biases) {
  constexpr float kFp8Deviation = 64;
  const Shape& shape = layer.shape;
  const auto add = [&](Experts& experts, double n, int k) {
    const float deviation = 1 / std::sqrt(static_cast<float>(k));
    const double elements = shape.experts * n * k;
    if (shape.kind.is_packed()) {
      void* const weights = reserve(static_cast<double>(shape.experts * experts.expert_pitch));
      packed_fills_.push_back(
          {weights, {shape.kind.format, shape.experts, static_cast<int>(n), k}, shape.kind.type});
      experts.data = weights;
    } else if (shape.kind.fp8()) {
      experts.data = normal(elements, Dtype::kE4m3, kFp8Deviation);
      experts.scales = static_cast<float*>(normal(elements / kMoeScaleBlock / kMoeScaleBlock, Dtype::kF32,
                                                  deviation / kFp8Deviation / 3, deviation / kFp8Deviation));
    } else {
      experts.data = normal(elements, shape.kind.type, deviation);
    }
    if (biases) experts.bias = normal(shape.experts * n, shape.kind.type, 0.5F);
  };
  add(layer.gate_up, shape.up_outputs(), shape.hidden);
  add(layer.down, shape.hidden, shape.intermediate);
}

void Operands::add_tokens(Layer& layer) {
  MoeParams& params = layer.params;
  params.x = normal(0.5 * params.tokens * params.x_pitch, layer.shape.kind.type, 1);
  params.ids = reserve(params.pairs() * (params.wide_ids != 0 ? 8.0 : 4.0));
  params.weights = normal(params.pairs(), params.weight_type, 0.1F, 0.5F);
}

void Operands::fill(Workbench& workbench) const {
  fill_normals(workbench);
  for (check::PackedFill fill : packed_fills_) {
    fill.seed = workbench.next_seed();
    gpu::launch(workbench.check_kernel("check/moe_packed.cuh", "fill_packed"),
                workbench.blocks_for(static_cast<double>(fill.tiling.tiles())), check::kThreads,
                workbench.stream(), fill);
  }
}

}  // namespace tilehound::moe
