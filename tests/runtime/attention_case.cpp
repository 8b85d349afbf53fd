#include "runtime/attention_case.hpp"

#include <algorithm>
#include <bit>
#include <cmath>
#include <numeric>
#include <random>

#include "base/format.hpp"

namespace tilehound::runtime {
namespace {

constexpr uint16_t kBf16Nan = 0xffff;
constexpr int kGapElements = 8;

double bf16_value(uint16_t bits) { return std::bit_cast<float>(uint32_t{bits} << 16); }

std::vector<int32_t> starts_of(const std::vector<int>& lengths) {
  std::vector<int32_t> starts(lengths.size() + 1);
  std::partial_sum(lengths.begin(), lengths.end(), starts.begin() + 1);
  return starts;
}

std::vector<uint16_t> normal_tokens(int64_t tokens, const tilehound_strides& strides, unsigned seed) {
  std::mt19937 random(seed);
  std::normal_distribution<float> normal;
  std::vector<uint16_t> tensor(tokens * strides.token, kBf16Nan);
  for (int64_t at = 0; at < std::ssize(tensor); ++at) {
    if (at % strides.token < strides.token - kGapElements)
      tensor[at] = std::bit_cast<uint32_t>(normal(random)) >> 16;
  }
  return tensor;
}

template <class T>
std::vector<T> downloaded(const void* device, size_t count) {
  std::vector<T> host(count);
  gpu::check(gpu::driver().cuMemcpyDtoH(host.data(), gpu::address(device), count * sizeof(T)), "copying");
  return host;
}

int diagonal_of(const AttentionCase& spec, size_t sequence, int query) {
  return query +
         (spec.alignment == TILEHOUND_BOTTOM_RIGHT ? spec.keys[sequence] - spec.queries[sequence] : 0);
}

bool is_visible(const AttentionCase& spec, int key, int diagonal) {
  return !(spec.causal && key > diagonal) && (spec.window == 0 || std::abs(key - diagonal) < spec.window);
}

// K or V.
std::vector<uint16_t> seen_tokens(const AttentionCase& spec, const tilehound_strides& strides,
                                  unsigned seed) {
  std::vector<uint16_t> tensor = normal_tokens(starts_of(spec.keys).back(), strides, seed);
  auto token = tensor.begin();
  for (size_t sequence = 0; sequence < spec.keys.size(); ++sequence) {
    for (int key = 0; key < spec.keys[sequence]; ++key, token += strides.token) {
      bool seen = false;
      for (int query = 0; query < spec.queries[sequence] && !seen; ++query)
        seen = is_visible(spec, key, diagonal_of(spec, sequence, query));
      if (!seen) std::fill_n(token, strides.token, kBf16Nan);
    }
  }
  return tensor;
}

// One head of one query.
struct PlainRow {
  std::vector<double> o;
  std::vector<double> magnitude;  // The same with |V|. Rounding the weights or O costs 2^-8 of it at most.
  double lse = -std::numeric_limits<double>::infinity();
};

PlainRow plain_row(const AttentionCase& spec, const uint16_t* q, const uint16_t* k, const uint16_t* v,
                   int64_t stride, int keys, int diagonal) {
  const double scale = spec.scale > 0 ? spec.scale : 1 / std::sqrt(spec.head_size);
  std::vector<std::pair<double, int>> logits;
  for (int key = 0; key < keys; ++key) {
    if (!is_visible(spec, key, diagonal)) continue;
    double sum = 0;
    for (int i = 0; i < spec.head_size; ++i) sum += bf16_value(q[i]) * bf16_value(k[key * stride + i]);
    logits.emplace_back(scale * sum, key);
  }
  PlainRow row{std::vector<double>(spec.head_size), std::vector<double>(spec.head_size)};
  if (logits.empty()) return row;
  const double largest = std::ranges::max(logits).first;
  double total = 0;
  for (const auto& [logit, key] : logits) total += std::exp(logit - largest);
  row.lse = largest + std::log(total);
  for (const auto& [logit, key] : logits) {
    const double weight = std::exp(logit - row.lse);
    for (int i = 0; i < spec.head_size; ++i) {
      row.o[i] += weight * bf16_value(v[key * stride + i]);
      row.magnitude[i] += weight * std::abs(bf16_value(v[key * stride + i]));
    }
  }
  return row;
}

}  // namespace

tilehound_attention_args args_for_query(const AttentionCase& spec) {
  const auto somewhere = [](uintptr_t page) { return reinterpret_cast<void*>(page << 12); };
  const int64_t queries = std::ranges::max(spec.queries);
  const int64_t keys = std::ranges::max(spec.keys);
  const int64_t row = spec.heads * spec.head_size + kGapElements;
  const int64_t cache_row = spec.kv_heads * spec.head_size + kGapElements;
  tilehound_attention_args args = tilehound_default_attention_args();
  args.type = TILEHOUND_BF16;
  args.head_size = spec.head_size;
  args.batch = std::ssize(spec.queries);
  args.heads = spec.heads;
  args.kv_heads = spec.kv_heads;
  args.queries = spec.stated_queries > 0 ? spec.stated_queries : queries;
  args.keys = spec.stated_keys > 0 ? spec.stated_keys : keys;
  args.q = somewhere(1);
  args.k = somewhere(2);
  args.v = somewhere(3);
  args.o = somewhere(4);
  args.lse = static_cast<float*>(somewhere(5));
  args.q_strides = args.o_strides = {queries * row, spec.head_size, row};
  args.k_strides = args.v_strides = {keys * cache_row, spec.head_size, cache_row};
  args.lse_strides = {queries * spec.heads, 1, spec.heads};
  args.scale = spec.scale;
  args.causal = spec.causal;
  args.alignment = spec.alignment;
  args.window = spec.window;
  if (spec.packed) {
    args.query_starts = args.key_starts = static_cast<int32_t*>(somewhere(6));
    args.total_queries = starts_of(spec.queries).back();
    args.total_keys = starts_of(spec.keys).back();
  }
  return args;
}

template <class T>
T* AttentionOnGpu::upload(const std::vector<T>& host) {
  void* device = memory_.emplace_back(gpu::allocate(host.size() * sizeof(T))).get();
  gpu::check(gpu::driver().cuMemcpyHtoD(gpu::address(device), host.data(), host.size() * sizeof(T)),
             "copying");
  return static_cast<T*>(device);
}

AttentionOnGpu::AttentionOnGpu(const AttentionCase& spec)
    : spec_(spec),
      args_(args_for_query(spec)),
      q_(normal_tokens(starts_of(spec.queries).back(), args_.q_strides, 1)),
      k_(seen_tokens(spec, args_.k_strides, 2)),
      v_(seen_tokens(spec, args_.v_strides, 3)) {
  args_.q = upload(q_);
  args_.k = upload(k_);
  args_.v = upload(v_);
  args_.o = upload(std::vector(q_.size(), kBf16Nan));
  args_.lse = upload(std::vector(q_.size() / args_.q_strides.token * spec.heads, std::nanf("")));
  if (spec.packed) {
    args_.query_starts = upload(starts_of(spec.queries));
    args_.key_starts = upload(starts_of(spec.keys));
  }
  if (spec.scratch) {
    args_.scratch_bytes = TILEHOUND_MAX_SCRATCH_BYTES;
    args_.scratch = memory_.emplace_back(gpu::allocate(args_.scratch_bytes)).get();
    gpu::check(gpu::driver().cuMemsetD8Async(gpu::address(args_.scratch), 0xff, args_.scratch_bytes, nullptr),
               "filling");
  }
  // A copy from pageable memory may return before it has arrived, and other streams do not wait for it.
  gpu::check(gpu::driver().cuStreamSynchronize(nullptr), "copying");
}

::testing::AssertionResult AttentionOnGpu::is_right(CUstream stream) const {
  gpu::check(gpu::driver().cuStreamSynchronize(stream), "running");
  const std::vector<int32_t> query_starts = starts_of(spec_.queries);
  const std::vector<int32_t> key_starts = starts_of(spec_.keys);
  const int64_t rows = int64_t{query_starts.back()} * spec_.heads;
  const auto o = downloaded<uint16_t>(args_.o, q_.size());
  const auto lse = downloaded<float>(args_.lse, rows);

  for (int64_t row = 0; row < rows; ++row) {
    const int64_t token = row / spec_.heads;
    const int64_t head = row % spec_.heads;
    const auto sequence = std::ranges::upper_bound(query_starts, token) - query_starts.begin() - 1;
    const int query = static_cast<int>(token) - query_starts[sequence];
    const int keys = spec_.keys[sequence];
    const int64_t at = token * args_.q_strides.token + head * spec_.head_size;
    const int64_t cache = keys == 0 ? 0
                                    : key_starts[sequence] * args_.k_strides.token +
                                          head / (spec_.heads / spec_.kv_heads) * spec_.head_size;
    const PlainRow plain = plain_row(spec_, &q_[at], &k_[cache], &v_[cache], args_.k_strides.token, keys,
                                     diagonal_of(spec_, sequence, query));

    const auto wrong = [&](const std::string& what, double found, double expected) {
      return ::testing::AssertionFailure()
             << formatted("sequence {} ({} queries, {} keys), query {}, head {}: {} is {}, not {}", sequence,
                          spec_.queries[sequence], keys, query, head, what, found, expected);
    };
    for (int i = 0; i < spec_.head_size; ++i) {
      const bool close = std::abs(bf16_value(o[at + i]) - plain.o[i]) <= 0x1.8p-7 * plain.magnitude[i];
      if (!close) return wrong(formatted("element {}", i), bf16_value(o[at + i]), plain.o[i]);
    }
    const bool close =
        lse[row] == plain.lse ||
        (std::isfinite(plain.lse) && std::abs(lse[row] - plain.lse) <= 0.01 + 1e-5 * std::abs(plain.lse));
    if (!close) return wrong("the log-sum-exp", lse[row], plain.lse);
    const uint16_t gap = o[(token + 1) * args_.o_strides.token - kGapElements + head % kGapElements];
    if (gap != kBf16Nan) return wrong("the gap after it", bf16_value(gap), bf16_value(kBf16Nan));
  }
  return ::testing::AssertionSuccess();
}

}  // namespace tilehound::runtime
