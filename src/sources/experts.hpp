// A model's routed experts as whole layers.
#pragma once

#include <optional>

#include "ops/moe/problem.hpp"
#include "ops/route/problem.hpp"
#include "sources/json.hpp"

namespace tilehound::sources {

struct Layer;

// What such a layer needs to know beside its sizes.
struct ExpertsForm {
  std::string activation;  // As the config names it.
  bool is_gpt_oss = false;
  // Where tilehound.optimize takes the router. It lacks the experts and the top, and its type is f32 or else
  // open.
  std::optional<route::Shape> routing;
};

ExpertsForm experts_form_of(const Json& config);

// One GPU's share of a layer of all experts. Those of `ranks` GPUs that divide the experts do not also divide
// their widths. Throws Cause::kBadInput.
Layer share_of_experts(Layer layer, int tensor_parallel, int ranks);

// One of a layer's matrices, after that.
struct ExpertsMatrix {
  const Layer* layer;
  std::string format;  // Empty unless it is quantised.
  std::string scales;
  std::string packing;  // As a product's `weights`. Empty unless it is packed.
};

// `matrices` are those of one module. Nothing if no kernel computes them as a layer.
std::optional<moe::Shape> experts_shape(const std::vector<ExpertsMatrix>& matrices, const ExpertsForm& form,
                                        const std::string& dtype, int ranks);

// `layer` is a matrix of all experts. Nothing if tilehound.optimize would not call a kernel for its routing.
std::optional<route::Shape> routing_shape(const Layer& layer, const ExpertsForm& form,
                                          const std::string& dtype);

}  // namespace tilehound::sources
