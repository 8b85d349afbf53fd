// The C API's structs, filled in from Python's dictionaries. A key is a field's name, or an operand's.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/stl/array.h>
#include <nanobind/stl/string_view.h>

#include <array>
#include <functional>
#include <map>
#include <memory>
#include <stdexcept>
#include <string>
#include <vector>

#include "tilehound/tilehound.h"

namespace tilehound::python {

namespace nb = nanobind;

template <class Number>
void assign(Number& field, nb::handle value) {
  field = nb::cast<Number>(value);
}

template <class T>
void assign(T*& field, nb::handle address) {
  field = reinterpret_cast<T*>(nb::cast<uintptr_t>(address));
}

// The text lives as long as the dictionary.
inline void assign(const char*& field, nb::handle text) { field = nb::cast<std::string_view>(text).data(); }

inline void assign(tilehound_strides& field, nb::handle strides) {
  const auto [batch, head, token] = nb::cast<std::array<int64_t, 3>>(strides);
  field = {batch, head, token};
}

template <class Args>
using Setters = std::map<std::string_view, void (*)(Args&, nb::handle)>;

template <class Args>
std::shared_ptr<Args> filled(Args args, const Setters<Args>& setters, const nb::dict& fields) {
  for (const auto [name, value] : fields) setters.at(nb::cast<std::string_view>(name))(args, value);
  return std::make_shared<Args>(std::move(args));
}

// clang-format off
#define NAMED(name, field) {name, [](auto& args, nb::handle value) { assign(args.field, value); }}
#define FIELD(field) NAMED(#field, field)

// It keeps its layers alive.
struct DecodeArgs : tilehound_decode_args {
  std::vector<tilehound_decoder_layer> kept;
};

inline void assign_layers(DecodeArgs& args, nb::handle layers) {
  static const Setters<tilehound_decoder_layer> kLayer{
      FIELD(attention_norm), FIELD(q), FIELD(k), FIELD(v), FIELD(q_bias), FIELD(k_bias), FIELD(v_bias),
      FIELD(q_norm), FIELD(k_norm), FIELD(o), FIELD(attention_output_norm), FIELD(window),
      FIELD(mlp_norm), FIELD(gate), FIELD(up), FIELD(down), FIELD(mlp_output_norm), FIELD(router),
      FIELD(q_scales), FIELD(k_scales), FIELD(v_scales), FIELD(o_scales), FIELD(gate_scales), FIELD(up_scales),
      FIELD(down_scales)};
  for (const nb::handle layer : layers) args.kept.push_back(*filled({}, kLayer, nb::cast<nb::dict>(layer)));
  args.layers = args.kept.data();
  args.layer_count = std::ssize(args.kept);
}

// It keeps its forward call alive, whose fields are in the same dictionary.
struct BackwardArgs : tilehound_attention_backward_args {
  std::shared_ptr<tilehound_attention_args> kept;
};

inline std::shared_ptr<void> backward_arguments(const Setters<tilehound_attention_args>& forward_setters,
                                                const nb::dict& fields) {
  static const Setters<BackwardArgs> kBackward{
      FIELD(d_o), FIELD(dq), FIELD(dk), FIELD(dv),
      FIELD(d_o_strides), FIELD(dq_strides), FIELD(dk_strides), FIELD(dv_strides)};
  nb::dict own, forward;
  for (const auto [name, value] : fields) (kBackward.contains(nb::cast<std::string_view>(name)) ? own : forward)[name] = value;
  const auto args = filled({tilehound_default_attention_backward_args()}, kBackward, own);
  args->kept = filled(tilehound_default_attention_args(), forward_setters, forward);
  args->forward = args->kept.get();
  return args;
}

inline std::shared_ptr<void> arguments_of(std::string_view operation, const nb::dict& fields) {
  static const Setters<tilehound_gemm_args> kGemm{
      FIELD(a_type), FIELD(b_type), FIELD(d_type), FIELD(layout), FIELD(m), FIELD(n), FIELD(k), FIELD(batch),
      FIELD(a), FIELD(b), FIELD(c), FIELD(d), FIELD(bias), FIELD(b_up), FIELD(bias_up), FIELD(group_ends),
      FIELD(column_scale), FIELD(b_format), FIELD(lda), FIELD(ldb), FIELD(ldc), FIELD(ldd),
      FIELD(stride_a), FIELD(stride_b), FIELD(stride_c), FIELD(stride_d), FIELD(stride_bias),
      FIELD(alpha), FIELD(beta), FIELD(epilogue), FIELD(scaling), FIELD(fast_accumulation), FIELD(batch_invariant),
      NAMED("a_scales", a_scales.data), FIELD(a_scales.line_stride), FIELD(a_scales.block_stride),
      NAMED("b_scales", b_scales.data), FIELD(b_scales.line_stride), FIELD(b_scales.block_stride),
      FIELD(b_scales.batch_stride),
      NAMED("b_second", siblings[0].b), NAMED("bias_second", siblings[0].bias), FIELD(siblings[0].first_column),
      NAMED("b_third", siblings[1].b), NAMED("bias_third", siblings[1].bias), FIELD(siblings[1].first_column)};
  static const Setters<tilehound_attention_args> kAttention{
      FIELD(type), FIELD(head_size), FIELD(batch), FIELD(heads), FIELD(kv_heads), FIELD(queries), FIELD(keys),
      FIELD(q), FIELD(k), FIELD(v), FIELD(o), FIELD(lse),
      FIELD(q_strides), FIELD(k_strides), FIELD(v_strides), FIELD(o_strides), FIELD(lse_strides),
      FIELD(scale), FIELD(causal), FIELD(alignment), FIELD(window),
      FIELD(query_starts), FIELD(key_starts), FIELD(total_queries), FIELD(total_keys),
      FIELD(softcap), FIELD(sinks_type), FIELD(sinks), FIELD(key_ranges),
      FIELD(block_table), FIELD(block_table_stride), FIELD(block_table_width), FIELD(key_lengths), FIELD(pages),
      FIELD(page_size), FIELD(cache_type), FIELD(v_scale), FIELD(k_factor), FIELD(v_factor)};
  static const Setters<DecodeArgs> kDecode{
      FIELD(type), FIELD(head_size), FIELD(tokens), FIELD(hidden), FIELD(intermediate), FIELD(heads), FIELD(kv_heads),
      {"layers", assign_layers}, FIELD(x), FIELD(y), FIELD(cursors), FIELD(k_cache), FIELD(v_cache), FIELD(capacity),
      FIELD(layer_stride), FIELD(sequence_stride), FIELD(head_stride), FIELD(activation), FIELD(norm_offset),
      FIELD(epsilon), FIELD(scale), FIELD(softcap), FIELD(rotary_size), FIELD(rotary_scale), FIELD(frequencies),
      FIELD(vocabulary), FIELD(final_norm), FIELD(head), FIELD(logits),
      FIELD(page_table), FIELD(page_table_stride), FIELD(pages), FIELD(page_size), FIELD(weight_format),
      FIELD(packed_head), FIELD(experts), FIELD(top), FIELD(renormalise), FIELD(scaling)};
  static const Setters<tilehound_moe_args> kMoe{
      FIELD(type), FIELD(top), FIELD(tokens), FIELD(experts), FIELD(hidden), FIELD(intermediate), FIELD(x), FIELD(y),
      FIELD(expert_ids), FIELD(expert_weights), FIELD(x_stride), FIELD(wide_ids), FIELD(weight_type), FIELD(activation),
      FIELD(format), FIELD(interleaved), FIELD(transposed), FIELD(limit), FIELD(gate_scale), FIELD(up_offset), FIELD(ranks),
      FIELD(packed), NAMED("gate_up", gate_up.data), FIELD(gate_up.row_stride), FIELD(gate_up.expert_stride),
      NAMED("gate_up_bias", gate_up.bias), NAMED("gate_up_scales", gate_up.scales),
      NAMED("down", down.data), FIELD(down.row_stride), FIELD(down.expert_stride),
      NAMED("down_bias", down.bias), NAMED("down_scales", down.scales)};
  static const Setters<tilehound_route_args> kRoute{
      FIELD(type), FIELD(top), FIELD(tokens), FIELD(experts), FIELD(logits), FIELD(expert_ids), FIELD(expert_weights),
      FIELD(logits_stride), FIELD(wide_ids), FIELD(weight_type), FIELD(sigmoid), FIELD(renormalise), FIELD(scale),
      FIELD(groups), FIELD(top_groups), FIELD(group_top), FIELD(bias)};
  if (operation == "route") return filled(tilehound_default_route_args(), kRoute, fields);
  if (operation == "moe") return filled(tilehound_default_moe_args(), kMoe, fields);
  static const Setters<tilehound_pack_args> kPack{
      FIELD(format), FIELD(scale_type), FIELD(gpu), FIELD(matrices), FIELD(n), FIELD(k), FIELD(group), FIELD(codes),
      FIELD(scales), FIELD(zeros), FIELD(row_scales), FIELD(packed), FIELD(packed_bytes)};
  if (operation == "pack") return filled(tilehound_default_pack_args(), kPack, fields);
  static const Setters<tilehound_cross_entropy_args> kCrossEntropy{
      FIELD(type), FIELD(rows), FIELD(classes), FIELD(logits), FIELD(stride), FIELD(labels), FIELD(losses),
      FIELD(ignore_index), FIELD(gradients), FIELD(weights), FIELD(scale)};
  if (operation == "cross_entropy") return filled(tilehound_default_cross_entropy_args(), kCrossEntropy, fields);
  static const Setters<tilehound_weight_gradient_args> kWeightGradient{
      FIELD(type), FIELD(rows), FIELD(groups), FIELD(height), FIELD(width), FIELD(a), FIELD(b), FIELD(group_ends), FIELD(d),
      FIELD(lda), FIELD(ldb)};
  if (operation == "weight_gradient") return filled(tilehound_default_weight_gradient_args(), kWeightGradient, fields);
  if (operation == "decode") return filled({tilehound_default_decode_args()}, kDecode, fields);
  if (operation == "gemm") return filled(tilehound_default_gemm_args(), kGemm, fields);
  if (operation == "attention") return filled(tilehound_default_attention_args(), kAttention, fields);
  if (operation == "attention_backward") return backward_arguments(kAttention, fields);
  throw std::invalid_argument("there is no operation " + std::string(operation));
}
// clang-format on

#undef FIELD
#undef NAMED

}  // namespace tilehound::python
