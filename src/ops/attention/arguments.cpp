#include "ops/attention/call.hpp"

#include <algorithm>
#include <cmath>

#include "ops/attention/kernel.hpp"

namespace tilehound::attention {
namespace {

int read_length(int64_t value, const char* field) { return read_extent(value, field, kMaxLength); }

AttentionMask read_mask(const tilehound_attention_args& args) {
  if (args.window < 0) fail(Cause::kBadInput, "window is {}; expected 0 for none, or more", args.window);
  return make_mask(read_constant(args.causal, "causal", "0 or 1", std::array{false, true}), args.window,
                   read_constant(args.alignment, "alignment", "TILEHOUND_TOP_LEFT or TILEHOUND_BOTTOM_RIGHT",
                                 std::array{false, true}) ||
                       args.block_table != nullptr);
}

float read_factor(float value, const char* field) {
  if (!std::isfinite(value) || value < 0)
    fail(Cause::kBadInput, "{} is {}; expected a finite number that is not negative", field, value);
  return value;
}

void read_cache(const tilehound_attention_args& args, Dtype type, AttentionParams& params) {
  if (args.block_table == nullptr) {
    if (args.key_lengths != nullptr || args.cache_type != 0 || args.k_scale != 0 || args.v_scale != 0 ||
        args.k_factor != nullptr || args.v_factor != nullptr)
      fail(Cause::kBadInput,
           "key_lengths, cache_type, and the scales and factors of k and v need a block_table");
    return;
  }
  if (args.query_starts == nullptr || args.key_lengths == nullptr || args.key_starts != nullptr)
    fail(Cause::kBadInput, "a block_table needs query_starts and key_lengths, and no key_starts");
  check_alignment(args.block_table, "block_table", sizeof(int32_t));
  check_alignment(args.key_lengths, "key_lengths", sizeof(int32_t));
  check_alignment(args.k_factor, "k_factor", sizeof(float));
  check_alignment(args.v_factor, "v_factor", sizeof(float));
  const Dtype stored = args.cache_type == 0 ? type : read_type(args.cache_type, "cache_type");
  if (stored != type && stored != Dtype::kE4m3)
    throw Refusal(TILEHOUND_UNSUPPORTED, "cache_type must be that of q, or TILEHOUND_E4M3");
  const int64_t width = read_length(args.block_table_width, "block_table_width");
  const auto or_one = [](float factor) { return factor > 0 ? factor : 1; };
  params.cache = {.table = args.block_table,
                  .lengths = args.key_lengths,
                  .table_stride = read_length(args.block_table_stride, "block_table_stride"),
                  .pages = read_length(args.pages, "pages"),
                  .page_size = read_length(args.page_size, "page_size"),
                  .value_scale = or_one(read_factor(args.v_scale, "v_scale")),
                  .fp8 = stored != type,
                  .key_factor = args.k_factor,
                  .value_factor = args.v_factor};
  if (width == 0 || params.cache.pages == 0 || params.cache.page_size == 0) {
    fail(Cause::kBadInput,
         "block_table_width is {}, pages {} and page_size {}; with a block_table, set them all", width,
         args.pages, args.page_size);
  }
  params.total_keys = static_cast<int>(std::min<int64_t>(width * args.page_size, kMaxLength));
  params.scale *= or_one(read_factor(args.k_scale, "k_scale"));
}

void read_starts(const tilehound_attention_args& args, AttentionParams& params) {
  const bool paged = params.cache.table != nullptr;
  if (args.query_starts == nullptr || (args.key_starts == nullptr && !paged)) {
    fail(Cause::kBadInput, "only one of query_starts and key_starts is set; set both or neither");
  }
  check_alignment(args.query_starts, "query_starts", sizeof(int32_t));
  check_alignment(args.key_starts, "key_starts", sizeof(int32_t));
  params.query_starts = args.query_starts;
  params.key_starts = args.key_starts;
  params.total_queries = read_length(args.total_queries, "total_queries");
  if (!paged) params.total_keys = read_length(args.total_keys, "total_keys");
  if (params.total_queries == 0 || params.total_keys == 0) {
    fail(Cause::kBadInput, "total_queries is {} and total_keys is {}; with variable lengths, set both",
         params.total_queries, params.total_keys);
  }
  params.queries = std::min(params.queries, params.total_queries);
  params.keys = std::min(params.keys, params.total_keys);
}

void read_features(const tilehound_attention_args& args, Dtype type, AttentionParams& params) {
  params.softcap = read_factor(args.softcap, "softcap");
  if (args.sinks != nullptr && args.sinks_type != 0) {
    params.sink_type = read_type(args.sinks_type, "sinks_type");
    if (params.sink_type != Dtype::kF32 && params.sink_type != type)
      fail(Cause::kBadInput, "sinks_type is {}; expected TILEHOUND_F32 or the type of q", args.sinks_type);
  }
  check_alignment(args.sinks, "sinks", size_of(params.sink_type));
  check_alignment(args.key_ranges, "key_ranges", sizeof(int32_t));
  params.sinks = args.sinks;
  params.key_ranges = args.key_ranges;
}

void read_tensors(const tilehound_attention_args& args, Purpose purpose, AttentionParams& params) {
  const bool packed = params.query_starts != nullptr;
  const int64_t batch = packed ? 1 : params.batch;
  const std::array<int64_t, 3> rows{batch, params.heads, packed ? params.total_queries : params.queries};
  std::array<int64_t, 3> cache{batch, params.kv_heads, packed ? params.total_keys : params.keys};
  if (params.cache.table != nullptr) cache = {params.cache.pages, params.kv_heads, params.cache.page_size};
  if (args.o != nullptr && (args.o == args.q || args.o == args.k || args.o == args.v)) {
    fail(Cause::kBadInput, "o is the same memory as q, k or v; it needs its own");
  }
  constexpr int kBytes = 2;
  constexpr int kAlignment = 16;
  const int cache_bytes = params.cache.fp8 ? 1 : kBytes;
  const int64_t size = args.head_size;
  params.q_strides = checked_strides({"q", args.q, args.q_strides, rows, size, kBytes, kAlignment}, purpose);
  params.k_strides =
      checked_strides({"k", args.k, args.k_strides, cache, size, cache_bytes, kAlignment}, purpose);
  params.v_strides =
      checked_strides({"v", args.v, args.v_strides, cache, size, cache_bytes, kAlignment}, purpose);
  params.o_strides =
      checked_output_strides({"o", args.o, args.o_strides, rows, size, kBytes, kAlignment}, purpose);
  if (args.lse != nullptr) {
    params.lse_strides = checked_output_strides(
        {"lse", args.lse, args.lse_strides, rows, 1, sizeof(float), sizeof(float)}, purpose);
  }
  std::tie(params.q, params.k, params.v, params.o, params.lse) =
      std::tie(args.q, args.k, args.v, args.o, args.lse);
}

}  // namespace

HeadStrides checked_strides(const Heads& tensor, Purpose purpose) {
  if (tensor.pointer == nullptr && purpose == Purpose::kLaunch) {
    fail(Cause::kBadInput, "{} is null, but this call uses it", tensor.name);
  }
  check_alignment(tensor.pointer, tensor.name, tensor.element_bytes);
  bool aligned = reinterpret_cast<uintptr_t>(tensor.pointer) % static_cast<uintptr_t>(tensor.alignment) == 0;
  std::array<int64_t, 3> strides{tensor.strides.batch, tensor.strides.head, tensor.strides.token};
  auto span = static_cast<double>(tensor.length);
  for (size_t i = 0; i < strides.size(); ++i) {
    if (tensor.counts[i] <= 1) strides[i] = tensor.length;
    if (strides[i] < 0)
      fail(Cause::kBadInput, "{}_strides has {}; it cannot be negative", tensor.name, strides[i]);
    aligned = aligned && strides[i] % (tensor.alignment / tensor.element_bytes) == 0;
    span += static_cast<double>(strides[i]) * static_cast<double>(tensor.counts[i] - 1);
  }
  if (span * tensor.element_bytes >= static_cast<double>(kMaxSpanBytes)) {
    fail(Cause::kBadInput, "{0} spans 1 TiB or more; check its sizes and {0}_strides", tensor.name);
  }
  if (!aligned) {
    throw Refusal(
        TILEHOUND_UNSUPPORTED,
        formatted("{} is {}, with strides {}, {} and {}; all must be aligned to {} bytes, so copy it",
                  tensor.name, tensor.pointer, strides[0], strides[1], strides[2], tensor.alignment));
  }
  return {strides[0], strides[1], strides[2]};
}

// Each stride must clear all that the smaller ones span, as in any slice of a permuted array.
HeadStrides checked_output_strides(const Heads& tensor, Purpose purpose) {
  const HeadStrides strides = checked_strides(tensor, purpose);
  std::array steps{std::pair<int64_t, int64_t>{strides.batch, tensor.counts[0]},
                   std::pair<int64_t, int64_t>{strides.head, tensor.counts[1]},
                   std::pair<int64_t, int64_t>{strides.token, tensor.counts[2]}};
  std::ranges::sort(steps);
  int64_t span = tensor.length;
  for (const auto& [stride, count] : steps) {
    if (count > 1 && stride < span) {
      fail(Cause::kBadInput, "with {}_strides {}, {} and {}, its rows land on or between each other",
           tensor.name, strides.batch, strides.head, strides.token);
    }
    span += stride * (count - 1);
  }
  return strides;
}

AttentionCall::AttentionCall(const tilehound_attention_args* given, Purpose purpose) {
  const auto args = read_struct(given, tilehound_default_attention_args(),
                                offsetof(tilehound_attention_args, scale), "tilehound_attention_args");
  const AttentionKind kind{read_type(args.type, "type"), args.head_size};
  if (const std::string why = unsupported(kind); !why.empty()) {
    throw Refusal(TILEHOUND_UNSUPPORTED, why);
  }
  params.batch = read_length(args.batch, "batch");
  params.heads = read_length(args.heads, "heads");
  params.kv_heads = read_length(args.kv_heads, "kv_heads");
  params.queries = read_length(args.queries, "queries");
  params.keys = read_length(args.keys, "keys");
  params.mask = read_mask(args);
  const bool variable = args.query_starts != nullptr || args.key_starts != nullptr;
  if (variable && args.total_queries > 0) {  // The longest lengths are only hints.
    params.queries = std::max(params.queries, 1);
    params.keys = std::max(params.keys, 1);
  }
  if (params.batch == 0 || params.heads == 0) params.queries = 0;
  if (empty()) return;

  if (params.kv_heads == 0 || params.heads % params.kv_heads != 0) {
    fail(Cause::kBadInput, "kv_heads is {}; expected a divisor of heads, which is {}", params.kv_heads,
         params.heads);
  }
  if (params.keys == 0) throw Refusal(TILEHOUND_UNSUPPORTED, "keys is 0, so fill o with zeros instead");
  params.scale =
      read_factor(args.scale, "scale") > 0 ? args.scale : 1 / std::sqrt(static_cast<float>(args.head_size));
  read_cache(args, kind.type, params);
  if (variable) read_starts(args, params);
  read_features(args, kind.type, params);
  if (const std::string why = unsupported(shape_of(kind, params)); !why.empty()) {
    throw Refusal(TILEHOUND_UNSUPPORTED, why);
  }
  problem_ = AttentionProblem(shape_of(kind, params));
  if (!variable) params.mask = shape().mask;
  read_tensors(args, purpose, params);
  scratch = read_scratch(args.scratch, args.scratch_bytes, purpose);
  if (const char* why = cannot_run(params)) throw Refusal(TILEHOUND_UNSUPPORTED, why);
}

}  // namespace tilehound::attention
