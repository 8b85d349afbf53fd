// The problems that one GPU runs for a forward pass of a model.
#pragma once

#include "sources/collector.hpp"
#include "sources/model.hpp"
#include "sources/quantization.hpp"

namespace tilehound::sources {

// Applies the collector's options: tokens, tensor parallelism, fusion, attention and decoding. Throws
// Cause::kBadInput.
void add_model(const Model& model, const Quantization& quantization, Collector& collector);

}  // namespace tilehound::sources
