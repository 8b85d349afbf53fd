// A model's attention.
#pragma once

#include "sources/collector.hpp"
#include "sources/model_config.hpp"

namespace tilehound::sources {

// What one GPU's attention layers run at each of the options' token counts.
void read_model_attention(const ModelConfig& model, Collector& collector);

}  // namespace tilehound::sources
