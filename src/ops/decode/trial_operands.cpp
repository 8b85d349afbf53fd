#include "ops/decode/trial_operands.hpp"

#include <climits>
#include <cmath>
#include <map>
#include <numeric>
#include <random>

namespace tilehound::decode {
namespace {

float root(int number) { return std::sqrt(static_cast<float>(number)); }

size_t bytes_with_lists(const check::DenseGemm& gemm) {
  return gemm.tiling().bytes() + 4 * gemm.tiling().strips() * check::kListWordsOfStrip;
}

}  // namespace

Operands::Operands(const Shape& shape, const Variation& variation, std::byte* start)
    : OperandSet(start), shape_(shape), variation_(variation) {
  const DecodeKind& kind = shape.kind;
  const bool options = variation.options;
  const int page_size = kind.paged == 0 ? shape.context + 1 : options ? 48 : 16;
  const int own_pages = ceil_div(shape.context + 1, page_size);
  const int capacity = own_pages * page_size;
  const i64 head_stride = i64{page_size} * kind.key_stride();
  call_ = {.tokens = shape.tokens,
           .layer_count = shape.layers,
           .capacity = capacity,
           .vocabulary = variation.vocabulary,
           .rotary_size = options ? kind.head_size / 4 + 2 : kind.head_size,
           .interleaved = int{options},
           .rotary_scale = options ? 1.25F : 1,
           .epsilon = 1e-5F,
           .norm_offset = options ? 1.0F : 0,
           .scale = 2 / root(kind.head_size),  // A few keys get most of the weight, so that each one counts.
           .softcap = options ? 3.0F : 0,
           .renormalise = int{!options},
           .cache_strides = {head_stride * kind.kv_heads * own_pages * shape.tokens,
                             head_stride * kind.kv_heads, head_stride}};
  for (DecodeLayer& layer : std::span(call_.layers, shape.layers)) lay_out_layer(layer);
  if (options) call_.layers[0].window = 37;
  if (variation.vocabulary > 0) {
    call_.final_norm = norm(kind.hidden, kind.packed_head != 0 ? 1 / root(kind.hidden) : 1);
    call_.head = matrix(variation.vocabulary, kind.hidden, kind.packed_head != 0);
    call_.logits = reserve(2.0 * shape.tokens * variation.vocabulary);
  }
  const double cached = static_cast<double>(call_.cache_strides.layer) * shape.layers;
  call_.k_cache = normal(cached, kind.type, 1);
  if (kind.paged != 0) {
    const int pages = own_pages * shape.tokens;
    call_.page_table = {static_cast<int*>(reserve(4.0 * pages)), own_pages, pages, Divisor(page_size)};
  } else {
    call_.v_cache = normal(cached, kind.type, 1);
  }
  call_.cursors = static_cast<DecodeCursor*>(reserve(1.0 * shape.tokens * sizeof(DecodeCursor)));
  call_.frequencies = static_cast<float*>(normal(0.5 * shape.layers * call_.rotary_size, Dtype::kF32, 0.5F));
  call_.y = reserve(2.0 * shape.tokens * kind.hidden);
  call_.x = normal(shape.tokens * kind.hidden, kind.type,
                   kind.is_packed() && kind.output_norms == 0 ? root(kind.hidden) : 1);
  if (!variation.extreme) return;
  // A token near the bottom of f16's range, one of zeros, and one whose first values are near the top.
  const std::tuple<int, float, float> rows[] = {{kind.hidden, 0, 1e-4F}, {kind.hidden, 0, 0}, {2, 5e4F, 0}};
  for (int token = 0; token < shape.tokens; ++token) {
    const auto [elements, mean, deviation] = rows[(token + 2) % 3];
    const auto row = reinterpret_cast<uintptr_t>(call_.x) + size_t{2} * token * kind.hidden;
    fills_.push_back({.first = reinterpret_cast<void*>(row),
                      .elements = static_cast<u64>(elements),
                      .type = kind.type,
                      .mean = mean,
                      .deviation = deviation});
  }
}

// Packed weights are about 1, whatever their K, and the norms before them make up for that.
const void* Operands::matrix(int n, int k, bool is_packed, float gain) {
  const DecodeKind& kind = shape_.kind;
  if (!is_packed) return normal(1.0 * n * k, kind.type, gain / root(k));
  check::DenseGemm gemm;
  gemm.n = n;
  gemm.k = k;
  gemm.kind = {.in = kind.type, .format = kind.format};
  gemm.weights = variation_.checked ? check::Weights::kAwkward : check::Weights::kRandom;
  gemm.b = reserve(static_cast<double>(bytes_with_lists(gemm)));
  return packed_.emplace_back(gemm, variation_.checked ? reserve(2.0 * n * k) : nullptr).first.b;
}

// One of a layer's seven.
void Operands::lay_out_matrix(const void*& weights, const float*& scales, int n, int k, float gain) {
  const DecodeKind& kind = shape_.kind;
  if (!kind.is_fp8()) {
    weights = matrix(n, k, kind.is_packed(), gain);
    return;
  }
  check::Fp8Matrix& fp8 = fp8_.emplace_back(check::Fp8Matrix{kind.type, kind.scaling, n, k, gain / root(k)});
  weights = fp8.codes = reserve(1.0 * n * k);
  scales = fp8.scales = static_cast<float*>(reserve(4.0 * (fp8.scale_index(n - 1, k - 1) + 1)));
  if (variation_.checked) fp8.twin = reserve(2.0 * n * k);
}

const void* Operands::norm(int size, float gain) {
  return normal(size, shape_.kind.type, gain / 4, gain - call_.norm_offset);
}

DecodeParams Operands::dense_call() const {
  DecodeParams dense = call_;
  const auto replace = [&](const void*& weights) {
    for (const auto& [gemm, twin] : packed_) weights = weights == gemm.b ? twin : weights;
    for (const check::Fp8Matrix& fp8 : fp8_) weights = weights == fp8.codes ? fp8.twin : weights;
  };
  for (DecodeLayer& layer : std::span(dense.layers, shape_.layers)) {
    for (const void** weights : {&layer.q, &layer.k, &layer.v, &layer.o, &layer.gate, &layer.up, &layer.down})
      replace(*weights);
  }
  replace(dense.head);
  return dense;
}

void Operands::lay_out_layer(DecodeLayer& layer) {
  const DecodeKind& kind = shape_.kind;
  const float gain = kind.is_packed() ? 1 / root(kind.hidden) : 1;
  layer.attention_norm = norm(kind.hidden, gain);
  lay_out_matrix(layer.q, layer.q_scales, kind.query_width(), kind.hidden);
  lay_out_matrix(layer.k, layer.k_scales, kind.key_width(), kind.hidden);
  lay_out_matrix(layer.v, layer.v_scales, kind.key_width(), kind.hidden);
  lay_out_matrix(layer.o, layer.o_scales, kind.hidden, kind.query_width(), 2);
  layer.mlp_norm = norm(kind.hidden, gain);
  if (kind.is_routed()) {
    // A token's experts together then weigh as much as attention, and each one counts.
    layer.router = matrix(kind.experts, kind.hidden, false);
    layer.gate = matrix(2 * kind.experts * kind.intermediate, kind.hidden, false);
    layer.up = first_up(layer.gate, kind);
    layer.down = matrix(kind.experts * kind.hidden, kind.intermediate, false, 2 * root(kind.top));
  } else {
    lay_out_matrix(layer.gate, layer.gate_scales, kind.intermediate, kind.hidden);
    lay_out_matrix(layer.up, layer.up_scales, kind.intermediate, kind.hidden);
    lay_out_matrix(layer.down, layer.down_scales, kind.hidden, kind.intermediate);
  }
  if (kind.output_norms != 0) {
    layer.attention_output_norm = norm(kind.hidden);
    layer.mlp_output_norm = norm(kind.hidden);
  }
  if (!variation_.options) return;
  layer.q_bias = normal(kind.query_width(), kind.type, 0.5F);
  layer.k_bias = normal(kind.key_width(), kind.type, 0.5F);
  layer.v_bias = normal(kind.key_width(), kind.type, 0.5F);
  layer.q_norm = norm(kind.head_size);
  layer.k_norm = norm(kind.head_size);
}

DecodeCursor Operands::cursor(int token, u32 random) const {
  if (variation_.ragged_up_to == 0) return {0, shape_.context, shape_.context};
  // In a large batch, a few sequences have most of the keys.
  const int longest = std::min(variation_.ragged_up_to, shape_.context) / (token < 3 ? 1 : token);
  const int keys = static_cast<int>(random % (longest + 1));
  const int first = static_cast<int>(check::mix(random) % (shape_.context - keys + 1));
  if (!variation_.extreme) return {first, first + keys, keys};
  return {first, token == 1 ? -1 : first + keys, 1'000'000 + keys};
}

void Operands::fill(Workbench& workbench) const {
  fill_normals(workbench);
  std::map<std::pair<int, int>, const void*> written;  // By N and K.
  for (auto [gemm, twin] : packed_) {
    // Packing takes a hundred times as long as a step. For timing, a copy is as good as other values.
    const auto [alike, is_first] = written.try_emplace({gemm.n, gemm.k}, gemm.b);
    if (!is_first && !variation_.checked) {
      gpu::check(gpu::driver().cuMemcpyDtoDAsync(gpu::address(gemm.b), gpu::address(alike->second),
                                                 bytes_with_lists(gemm), workbench.stream()),
                 "copying weights");
      continue;
    }
    gemm.integers.seed = workbench.next_seed();
    gpu::launch(workbench.check_kernel("check/packed_decode.cuh", "write_matrix"), workbench.device().sms,
                check::kPackedWriterThreads, workbench.stream(), gemm, twin);
  }
  for (const check::Fp8Matrix& fp8 : fp8_) {
    gpu::launch(workbench.check_kernel("check/packed_decode.cuh", "write_fp8_matrix"),
                workbench.blocks_for(i64{fp8.n} * fp8.k), check::kThreads, workbench.stream(), fp8,
                workbench.next_seed());
  }
  std::vector<DecodeCursor> cursors(shape_.tokens);
  for (int token = 0; token < shape_.tokens; ++token) cursors[token] = cursor(token, workbench.next_seed());
  upload(call_.cursors, std::as_bytes(std::span(cursors)), workbench);
  if (shape_.kind.paged == 0) return;
  const std::vector<int> entries = page_table(cursors, workbench.next_seed());
  upload(call_.page_table.entries, std::as_bytes(std::span(entries)), workbench);
}

// Pages in any order, and nonsense where a token has no key.
std::vector<int> Operands::page_table(const std::vector<DecodeCursor>& cursors, u32 seed) const {
  const PageTable& table = call_.page_table;
  std::vector<int> entries(table.pages);
  std::iota(entries.begin(), entries.end(), 0);
  std::ranges::shuffle(entries, std::minstd_rand(seed));
  const int size = static_cast<int>(table.page_size.value);
  for (int i = 0; i < table.pages; ++i) {
    const DecodeCursor& own = cursors[i / table.stride];
    const i64 first = i % table.stride * size;
    if (first > own.slot || first + size <= own.first_key) entries[i] = i % 2 == 0 ? -1 : INT_MAX;
  }
  return entries;
}

}  // namespace tilehound::decode
