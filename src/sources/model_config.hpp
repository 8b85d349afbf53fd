// A transformer as its Hugging Face config.json describes it, under one set of names.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "sources/json.hpp"

namespace tilehound::sources {

// What a model's code fixes, and its config does not say.
struct Architecture {
  bool gated = true;  // The MLP has a gate beside its up projection.
  bool qkv_bias = false;
  bool output_bias = false;
  bool mlp_bias = false;
  bool weights_transposed = false;  // Stored as [K, N].
  bool encoder = false;             // Its attention is not causal, and it has no cache.
};

// Attention whose keys and values, and perhaps queries, pass through a low rank.
struct LatentAttention {
  int64_t q_rank = 0;   // 0: the queries are projected directly.
  int64_t kv_rank = 0;  // 0: the model has ordinary attention.
  int64_t plain_dim = 0;
  int64_t rotary_dim = 0;
  int64_t value_dim = 0;
};

struct Experts {
  int64_t layers = 0;
  int64_t count = 0;
  int64_t per_token = 0;
  int64_t inner = 0;
  int64_t shared_inner = 0;  // Of the experts that every token passes, together.
};

// In how many blocks of a quantised model the first projections, and the last one, keep the model's type.
struct SparedLayers {
  int64_t first = 0;
  int64_t last = 0;
};

struct ModelConfig {
  Architecture architecture;
  std::string dtype;         // Empty if the config has none.
  std::string quantization;  // The weights' format; empty if they are not quantised.
  std::string scales;        // Of FP8 weights; empty if the config leaves them open.
  SparedLayers spared_attention;
  SparedLayers spared_mlp;

  int64_t hidden = 0;
  int64_t vocabulary = 0;

  int64_t attention_layers = 0;
  int64_t heads = 0;
  int64_t kv_heads = 0;
  int64_t head_dim = 0;
  LatentAttention latent;
  int64_t window = 0;
  int64_t window_layers = 0;                   // Those of the attention layers that have the sliding window.
  std::vector<std::string> attention_remarks;  // What the attention does beyond tilehound's.

  int64_t dense_layers = 0;
  int64_t inner = 0;
  Experts experts;

  std::vector<std::string> remarks;  // What was not understood, and what was assumed.
};

// Throws Cause::kBadInput.
ModelConfig describe_model(const Json& config);

// Its part that reads a quantization_config's exceptions, once the experts are known.
void describe_spared_layers(const Json& quantization, int64_t layers, ModelConfig& model);

}  // namespace tilehound::sources
