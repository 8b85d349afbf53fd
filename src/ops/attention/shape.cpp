#include "ops/attention/shape.hpp"

#include <algorithm>
#include <cmath>
#include <utility>

#include "base/error.hpp"

namespace tilehound::attention {
namespace {

// The sum of clamp(first + i, 0, limit) for i from 0 up to `count`.
double sum_of_ramp(int64_t first, int64_t count, int64_t limit) {
  const auto below = [&](int64_t end) {
    const auto rising = static_cast<double>(std::clamp<int64_t>(end, 0, limit));
    return rising * (rising - 1) / 2 + static_cast<double>(std::max<int64_t>(end - limit, 0) * limit);
  };
  return below(first + count) - below(first);
}

int64_t diagonal_shift(const Shape& shape) {
  return shape.mask.bottom_right ? shape.keys - shape.queries : 0;
}

}  // namespace

AttentionMask make_mask(bool causal, int64_t window, bool bottom_right) {
  const int reach = window > 0 && window <= kMaxLength ? static_cast<int>(window - 1) : kMaxLength;
  return {.before = reach, .after = causal ? 0 : reach, .bottom_right = bottom_right};
}

Shape canonical(Shape shape) {
  AttentionMask& mask = shape.mask;
  mask.bottom_right |= shape.features.paged;
  // In a ragged batch, any sequence may have far more keys than queries, or far fewer.
  const int64_t longest = std::max(shape.queries, shape.keys);
  const int64_t shift = diagonal_shift(shape);
  if (mask.before >= (is_ragged(shape) ? longest : shape.queries + shift) - 1) mask.before = kMaxLength;
  if (mask.after >= (is_ragged(shape) ? longest : shape.keys - shift) - 1) mask.after = kMaxLength;
  const bool unlimited = mask.before == kMaxLength && mask.after == kMaxLength;
  if (unlimited || (shape.queries == shape.keys && !is_ragged(shape))) mask.bottom_right = false;
  return shape;
}

std::string unsupported(const AttentionKind& kind) {
  if (kind.type != Dtype::kF16 && kind.type != Dtype::kBf16) return "attention takes only f16 or bf16";
  if (kind.head_size < 8 || kind.head_size > 256 || kind.head_size % 8 != 0) {
    return formatted("the head size is {}; expected a multiple of 8 up to 256", kind.head_size);
  }
  return "";
}

std::string unsupported(const Shape& shape) {
  const std::pair<const char*, int64_t> sizes[] = {{"batch", shape.batch},
                                                   {"heads", shape.heads},
                                                   {"kv_heads", shape.kv_heads},
                                                   {"q", shape.queries},
                                                   {"kv", shape.keys}};
  for (const auto& [name, size] : sizes) {
    if (size < 1 || size > kMaxLength) return formatted("{} is {}; expected 1 to {}", name, size, kMaxLength);
  }
  if (shape.heads % shape.kv_heads != 0) {
    return formatted("heads is {}; expected a multiple of kv_heads, which is {}", shape.heads,
                     shape.kv_heads);
  }
  if (shape.batch * shape.heads > kMaxLength) {
    return formatted("batch * heads is {}; expected at most {}", shape.batch * shape.heads, kMaxLength);
  }
  if (std::min(shape.mask.before, shape.mask.after) < 0 ||
      std::max(shape.mask.before, shape.mask.after) > kMaxLength) {
    return formatted("the mask reaches {} keys back and {} on; expected 0 to {}", shape.mask.before,
                     shape.mask.after, kMaxLength);
  }
  if (shape.variable_lengths && shape.features.key_ranges)
    return "key ranges do not go with variable lengths";
  if (shape.features.paged) {
    constexpr int kMaxBatch = 1 << 20;
    if (shape.page_size < 16 || shape.page_size % 16 != 0)
      return formatted("the page size is {}; expected a multiple of 16", shape.page_size);
    if (shape.batch > kMaxBatch)
      return formatted("batch is {}; expected at most {} with pages", shape.batch, kMaxBatch);
  }
  if (shape.features.fp8_cache && (!shape.features.paged || shape.kind.head_size % 16 != 0))
    return "an FP8 cache must be paged, and its head size a multiple of 16";
  return unsupported(shape.kind);
}

double visible_pairs(const Shape& shape) {
  const int64_t shift = diagonal_shift(shape);
  return sum_of_ramp(shift + shape.mask.after + 1, shape.queries, shape.keys) -
         sum_of_ramp(shift - shape.mask.before, shape.queries, shape.keys);
}

AttentionFeatures features_of(const AttentionParams& call) {
  return {.softcap = call.softcap > 0,
          .sinks = call.sinks != nullptr,
          .key_ranges = call.key_ranges != nullptr,
          .paged = call.cache.table != nullptr,
          .fp8_cache = call.cache.fp8};
}

Shape shape_of(const AttentionKind& kind, const AttentionParams& call) {
  return {call.batch,        call.heads,
          call.kv_heads,     call.queries,
          call.keys,         kind,
          call.mask,         call.query_starts != nullptr,
          features_of(call), call.cache.page_size};
}

AttentionParams dense_call(const Shape& shape) {
  const i64 size = shape.kind.head_size;
  // Unsigned, because an absurd problem's strides overflow. It is refused later, for want of memory.
  const auto strides = [&](u64 heads, i64 tokens) -> HeadStrides {
    if (shape.variable_lengths) return {.head = size, .token = static_cast<i64>(heads * size)};
    return {.batch = static_cast<i64>(heads * tokens * size), .head = tokens * size, .token = size};
  };
  const auto total = [&](int64_t length) {
    return shape.variable_lengths ? static_cast<int>(std::min<int64_t>(shape.batch * length, kMaxLength)) : 0;
  };
  const i64 lse_row = shape.variable_lengths ? total(shape.queries) : shape.queries;
  AttentionParams call{.batch = static_cast<int>(shape.batch),
                       .heads = static_cast<int>(shape.heads),
                       .kv_heads = static_cast<int>(shape.kv_heads),
                       .queries = static_cast<int>(shape.queries),
                       .keys = static_cast<int>(shape.keys),
                       .mask = shape.mask,
                       .scale = 1 / std::sqrt(static_cast<float>(size)),
                       .total_queries = total(shape.queries),
                       .total_keys = total(shape.keys),
                       .q_strides = strides(shape.heads, shape.queries),
                       .k_strides = strides(shape.kv_heads, shape.keys),
                       .v_strides = strides(shape.kv_heads, shape.keys),
                       .o_strides = strides(shape.heads, shape.queries),
                       .lse_strides = {.batch = shape.heads * lse_row, .head = lse_row, .token = 1},
                       .softcap = shape.features.softcap ? 50.0F : 0};
  if (shape.features.paged) {
    const i64 width = ceil_div<i64>(shape.keys, shape.page_size);
    call.total_keys = static_cast<int>(std::min<i64>(width * shape.page_size, kMaxLength));
    call.k_strides.batch = call.v_strides.batch =
        static_cast<i64>(u64(call.k_strides.token) * shape.page_size);
    call.cache = {.table_stride = width,
                  .pages = static_cast<int>(std::min<i64>(shape.batch * width, kMaxLength)),
                  .page_size = shape.page_size,
                  .fp8 = shape.features.fp8_cache};
  }
  return call;
}

}  // namespace tilehound::attention
