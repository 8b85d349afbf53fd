#include "ops/decode/call.hpp"

#include <bit>
#include <cmath>

#include "base/hash.hpp"
#include "ops/gemm/packing.hpp"

namespace tilehound::decode {
namespace {

static_assert(sizeof(DecodeCursor) == sizeof(tilehound_decode_cursor));

constexpr int kAlignment = 16;

float read_factor(float value, const char* field, float otherwise) {
  if (!std::isfinite(value) || value < 0)
    fail(Cause::kBadInput, "{} is {}; expected a finite number that is not negative", field, value);
  return value == 0 ? otherwise : value;
}

Scaling read_scaling(int32_t scaling) {
  return read_constant(scaling, "scaling", "TILEHOUND_SCALING_NONE, TENSOR, ROW or BLOCK",
                       std::array{Scaling::kNone, Scaling::kTensor, Scaling::kRow, Scaling::kBlock});
}

void check_scales(const DecodeLayer& layer, bool is_fp8, Purpose purpose) {
  const std::pair<const float*, const char*> all[] = {
      {layer.q_scales, "q_scales"},      {layer.k_scales, "k_scales"},       {layer.v_scales, "v_scales"},
      {layer.o_scales, "o_scales"},      {layer.gate_scales, "gate_scales"}, {layer.up_scales, "up_scales"},
      {layer.down_scales, "down_scales"}};
  for (const auto& [scales, name] : all) {
    if (is_fp8) check_pointer(scales, name, sizeof(float), purpose);
    if (!is_fp8 && scales != nullptr) fail(Cause::kBadInput, "it has {}, but scaling is 0", name);
  }
}

}  // namespace

DecodeCall::DecodeCall(const tilehound_decode_args* given, Purpose purpose) {
  const tilehound_decode_args args =
      read_struct(given, {}, offsetof(tilehound_decode_args, activation), "tilehound_decode_args");
  const auto size = [](int64_t value, const char* field) {
    return read_extent(value, field, kMaxDecodeRows);
  };
  params_.tokens = size(args.tokens, "tokens");
  params_.layer_count = read_extent(args.layer_count, "layer_count", kMaxDecodeLayers);
  if (params_.layer_count == 0 || args.layers == nullptr)
    fail(Cause::kBadInput, "layer_count is {} and layers is {}; expected at least one layer",
         args.layer_count, static_cast<const void*>(args.layers));
  problem_ = DecodeProblem({.kind = {.type = read_type(args.type, "type"),
                                     .hidden = size(args.hidden, "hidden"),
                                     .intermediate = size(args.intermediate, "intermediate"),
                                     .heads = size(args.heads, "heads"),
                                     .kv_heads = size(args.kv_heads, "kv_heads"),
                                     .head_size = size(args.head_size, "head_size"),
                                     .gelu = read_switch(args.activation, "activation"),
                                     .output_norms = int{args.layers[0].mlp_output_norm != nullptr},
                                     .paged = int{args.page_size != 0 || args.page_table != nullptr},
                                     .format = gemm::read_format(args.weight_format, "weight_format"),
                                     .packed_head = read_switch(args.packed_head, "packed_head"),
                                     .experts = size(args.experts, "experts"),
                                     .top = size(args.top, "top"),
                                     .scaling = read_scaling(args.scaling)},
                            .tokens = params_.tokens});
  if (const std::string reason = unsupported(problem_.shape()); !reason.empty())
    throw Refusal(TILEHOUND_UNSUPPORTED, reason);

  if (args.rotary_size < 0 || args.rotary_size > args.head_size || args.rotary_size % 2 != 0) {
    fail(Cause::kBadInput, "rotary_size is {}; expected an even number up to head_size, which is {}",
         args.rotary_size, args.head_size);
  }
  params_.rotary_size = args.rotary_size;
  params_.interleaved = read_switch(args.interleaved, "interleaved");
  params_.rotary_scale = read_factor(args.rotary_scale, "rotary_scale", 1);
  params_.epsilon = read_factor(args.epsilon, "epsilon", 0);
  params_.norm_offset = static_cast<float>(read_switch(args.norm_offset, "norm_offset"));
  params_.scale = read_factor(args.scale, "scale", 1 / std::sqrt(static_cast<float>(args.head_size)));
  params_.softcap = read_factor(args.softcap, "softcap", 0);
  params_.renormalise = read_switch(args.renormalise, "renormalise");
  params_.vocabulary = size(args.vocabulary, "vocabulary");
  if (params_.tokens > kFewTokens && params_.vocabulary > 0 && params_.vocabulary < kWeightBoxRows) {
    throw Refusal(TILEHOUND_UNSUPPORTED, formatted("vocabulary is {}; above {} tokens it must be at least {}",
                                                   params_.vocabulary, kFewTokens, kWeightBoxRows));
  }
  if (empty()) return;

  read_weights(args, purpose);
  read_cache(args, purpose);
  params_.x = args.x;
  params_.cursors = reinterpret_cast<const DecodeCursor*>(args.cursors);
  params_.frequencies = params_.rotary_size > 0 ? args.frequencies : nullptr;
  params_.y = args.y;
  params_.logits = params_.vocabulary > 0 ? args.logits : nullptr;
  check_pointer(args.x, "x", kAlignment, purpose);
  check_pointer(args.cursors, "cursors", sizeof(int), purpose);
  if (params_.rotary_size > 0) check_pointer(args.frequencies, "frequencies", sizeof(float), purpose);
  check_pointer(args.y, "y", kAlignment, purpose);
  if (params_.vocabulary > 0) check_pointer(args.logits, "logits", kAlignment, purpose);
  scratch = read_scratch(args.scratch, args.scratch_bytes, purpose);
}

void DecodeCall::read_weights(const tilehound_decode_args& args, Purpose purpose) {
  const DecodeKind& kind = problem_.shape().kind;
  const bool output_norms = kind.output_norms != 0;
  for (int number = 0; number < params_.layer_count; ++number) {
    DecodeLayer& layer = params_.layers[number] = std::bit_cast<DecodeLayer>(args.layers[number]);
    if (kind.is_routed()) layer.up = first_up(layer.gate, kind);
    const std::tuple<const void*, const char*, bool> weights[] = {
        {layer.attention_norm, "attention_norm", true},
        {layer.q, "q", true},
        {layer.k, "k", true},
        {layer.v, "v", true},
        {layer.q_bias, "q_bias", false},
        {layer.k_bias, "k_bias", false},
        {layer.v_bias, "v_bias", false},
        {layer.q_norm, "q_norm", false},
        {layer.k_norm, "k_norm", false},
        {layer.o, "o", true},
        {layer.attention_output_norm, "attention_output_norm", output_norms},
        {layer.mlp_norm, "mlp_norm", true},
        {layer.gate, "gate", true},
        {layer.up, "up", true},
        {layer.down, "down", true},
        {layer.mlp_output_norm, "mlp_output_norm", output_norms},
        {layer.router, "router", kind.is_routed()}};
    try {
      for (const auto& [weight, name, needed] : weights)
        check_vectors(weight, name, needed ? purpose : Purpose::kQuery);
      if (!output_norms && (layer.attention_output_norm != nullptr || layer.mlp_output_norm != nullptr))
        fail(Cause::kBadInput, "it has an output norm; then every layer needs both");
      if (!kind.is_routed() && layer.router != nullptr)
        fail(Cause::kBadInput, "it has a router, but experts is 0");
      check_scales(layer, kind.is_fp8(), purpose);
      read_extent(layer.window, "window", kMaxContext);
    } catch (const Refusal& refusal) {
      throw Refusal(refusal.status(), formatted("layer {}: {}", number, refusal.what()));
    } catch (const Error& error) {
      fail(error.cause(), "layer {}: {}", number, error.what());
    }
  }
  if (params_.vocabulary == 0) return;
  check_vectors(params_.final_norm = args.final_norm, "final_norm", purpose);
  check_vectors(params_.head = args.head, "head", purpose);
}

void DecodeCall::read_pages(const tilehound_decode_args& args, Purpose purpose) {
  const int page_size = read_extent(args.page_size, "page_size", kMaxContext);
  if (page_size == 0 || page_size % 16 != 0)
    fail(Cause::kBadInput, "page_size is {}; expected a multiple of 16", page_size);
  const int pages = read_extent(args.pages, "pages", kMaxContext);
  if (pages == 0) fail(Cause::kBadInput, "pages is 0; a paged cache needs at least one");
  const int width = ceil_div(params_.capacity, page_size);
  if (read_extent(args.page_table_stride, "page_table_stride", kMaxContext) < width && args.tokens > 1) {
    fail(Cause::kBadInput, "page_table_stride is {}; a capacity of {} keys needs at least {}",
         args.page_table_stride, args.capacity, width);
  }
  check_pointer(args.page_table, "page_table", sizeof(int), purpose);
  params_.page_table = {args.page_table, args.page_table_stride, pages, Divisor(page_size)};
}

void DecodeCall::read_cache(const tilehound_decode_args& args, Purpose purpose) {
  const DecodeKind& kind = problem_.shape().kind;
  const bool paged = kind.paged != 0;
  params_.capacity = read_extent(args.capacity, "capacity", kMaxContext);
  check_pointer(params_.k_cache = args.k_cache, "k_cache", kAlignment, purpose);
  if (paged) {
    read_pages(args, purpose);
  } else {
    check_pointer(params_.v_cache = args.v_cache, "v_cache", kAlignment, purpose);
  }
  params_.cache_strides = {args.layer_stride, args.sequence_stride, args.head_stride};
  const int64_t least = (paged ? args.page_size : args.capacity) * kind.key_stride();
  const std::tuple<const char*, int64_t, int64_t> strides[] = {
      {"layer_stride", args.layer_stride, args.layer_count},
      {"sequence_stride", args.sequence_stride, paged ? args.pages : args.tokens},
      {"head_stride", args.head_stride, args.kv_heads}};
  for (const auto& [name, stride, count] : strides) {
    if (count > 1 && (stride < least || stride % 8 != 0 || stride >= kMaxSpanBytes)) {
      fail(Cause::kBadInput,
           "{} is {}; expected a multiple of 8 that is at least {} * head_size, which is {}", name, stride,
           paged ? "page_size * 2" : "capacity", least);
    }
  }
}

Pointers DecodeCall::pointers() const {
  return {params_.x,       params_.cursors, params_.frequencies, params_.k_cache,
          params_.v_cache, params_.y,       params_.logits,      params_.page_table.entries};
}

uint64_t DecodeCall::route_key() const { return hash_of(problem_.signature().series, params_.tokens); }

DecodeParams DecodeCall::params_at(const Pointers& at, void* scratch_memory) const {
  DecodeParams placed = params_;
  place(at, placed.x, placed.cursors, placed.frequencies, placed.k_cache, placed.v_cache, placed.y,
        placed.logits, placed.page_table.entries);
  placed.scratch = scratch_memory;
  return placed;
}

}  // namespace tilehound::decode
