// Inputs and references for attention. They share no code with the kernels that they check.
#pragma once

#include "check/attention.h"
#include "check/elements.cuh"
#include "ptx/grid.cuh"
#include "ptx/timer.cuh"

namespace tilehound::check {

// One token of one head. Rows are numbered as if every sequence had the full length.
struct Row {
  int sequence;
  int head;
  int token;
};

__device__ inline u64 row_count(const AttentionCase& c, int heads, int longest) {
  return u64(c.call.batch) * heads * longest;
}

__device__ inline Row row_at(u64 number, int heads, int longest) {
  return {int(number / longest / heads), int(number / longest % heads), int(number % longest)};
}

__device__ inline int length_of(const AttentionCase& c, int sequence, int longest) {
  if (c.call.query_starts == nullptr) return longest;
  return c.lengths.start(sequence + 1, longest) - c.lengths.start(sequence, longest);
}

__device__ inline i64 offset_of(const AttentionCase& c, Row row, int longest, const HeadStrides& strides) {
  const i64 sequence = c.call.query_starts == nullptr
                           ? row.sequence * strides.batch
                           : c.lengths.start(row.sequence, longest) * strides.token;
  return sequence + row.head * strides.head + row.token * strides.token;
}

// The sequences' pages are shuffled among all.
__device__ inline int page_of(const AttentionCase& c, int sequence, int entry) {
  constexpr u64 kPrime = 2654435761;
  return ((sequence * c.call.cache.table_stride + entry) * kPrime + c.lengths.seed) % c.call.cache.pages;
}

// Q, K or V.
struct Input {
  const void* data;
  HeadStrides strides;
  Dtype type;
  int heads;
  int longest;
  int page_size;  // 0 unless it is paged.
};

__device__ inline Input queries_of(const AttentionCase& c) {
  return {c.call.q, c.call.q_strides, c.kind.type, c.call.heads, c.call.queries, 0};
}

__device__ inline Input cache_of(const AttentionCase& c, const void* data, const HeadStrides& strides) {
  const PagedCache& cache = c.call.cache;
  return {data,        strides,        cache.fp8 ? Dtype::kE4m3 : c.kind.type, c.call.kv_heads,
          c.call.keys, cache.page_size};
}

__device__ inline char* address_of(const AttentionCase& c, const Input& input, Row row, int column) {
  const HeadStrides& strides = input.strides;
  const i64 offset = input.page_size == 0
                         ? offset_of(c, row, input.longest, strides)
                         : page_of(c, row.sequence, row.token / input.page_size) * strides.batch +
                               row.head * strides.head + row.token % input.page_size * strides.token;
  return static_cast<char*>(const_cast<void*>(input.data)) + (offset + column) * size_of(input.type);
}

// The keys of a sequence that its mask may show.
struct Range {
  int first;
  int end;
};

__device__ inline Range range_of(const AttentionCase& c, int sequence) {
  const int longest = c.call.keys;
  if (c.call.key_ranges == nullptr) return {0, length_of(c, sequence, longest)};
  const int length = c.lengths.start(sequence + 1, longest) - c.lengths.start(sequence, longest);
  const int first = hash(c.lengths.seed, sequence) % (longest - length + 1);
  return {first, first + length};
}

// Every type holds the ordinary ones exactly.
__device__ inline float sink_of(const AttentionCase& c, int head) {
  const u32 bits = hash(c.seed, head);
  const float none = log(0.0);
  const float extremes[] = {none, -0x1p100F, -200, 0, 200, 0x1p100F};
  if (c.call.sinks == nullptr || c.sinks == Sinks::kAbsent) return none;
  return c.sinks == Sinks::kExtreme ? extremes[(c.seed + head) % 6]
                                    : int(logf(c.call.keys)) - bits % 17 / 4.0F + 2;
}

// The keys that a query sees are those from `first` up to `end`.
struct Sight {
  Row first;
  int end;
};

__device__ inline Sight sight_of(const AttentionCase& c, Row query) {
  const AttentionParams& call = c.call;
  const auto [first, keys] = range_of(c, query.sequence);
  const int diagonal =
      query.token + (call.mask.bottom_right ? keys - length_of(c, query.sequence, call.queries) : 0);
  return {
      {query.sequence, query.head / (call.heads / call.kv_heads), max(diagonal - call.mask.before, first)},
      min(diagonal + call.mask.after + 1, keys)};
}

// The `count` keys from this one on, by every query of their sequence.
__device__ inline bool is_unseen(const AttentionCase& c, Row key, int count = 1) {
  const int queries = length_of(c, key.sequence, c.call.queries);
  return key.token + count <= sight_of(c, {key.sequence, 0, 0}).first.token ||
         key.token >= sight_of(c, {key.sequence, 0, queries - 1}).end;
}

// The comparison is written so that NaN fails it.
__device__ inline void expect_near(Tally& tally, double found, i64 index, double expected, double tolerance) {
  if (found != expected && !(fabs(found - expected) <= tolerance)) tally.add(index, expected, tolerance);
  tally.weigh(fabs(found - expected), tolerance);
}

class Verdicts {
 public:
  __device__ explicit Verdicts(const AttentionCase& c)
      : case_(c), outputs_(c.kind.type, c.call.o), logs_(Dtype::kF32, c.call.lse, kLogSumExpBit) {}

  __device__ void expect_output(Row row, int column, double expected, double tolerance) {
    const i64 index = offset_of(case_, row, case_.call.queries, case_.call.o_strides) + column;
    expect_near(outputs_, load(case_.kind.type, case_.call.o, index), index, expected, tolerance);
  }

  __device__ void expect_log_sum_exp(Row row, double expected, double tolerance) {
    if (case_.call.lse == nullptr) return;
    const i64 index = offset_of(case_, row, case_.call.queries, case_.call.lse_strides);
    expect_near(logs_, case_.call.lse[index], index, expected, isinf(expected) ? 0 : tolerance);
  }

  __device__ void report(Findings* findings) const {
    outputs_.report(findings);
    logs_.report(findings);
  }

 private:
  const AttentionCase& case_;
  Tally outputs_;
  Tally logs_;
};

// ---- Tables: all inputs but Q, K and V

template <class T, class Entry>
__device__ void write_table(const T* table, u64 size, Entry entry) {
  if (table == nullptr) return;
  for (u64 i = thread_index(); i < size; i += thread_count()) const_cast<T*>(table)[i] = entry(i);
}

__device__ inline void write_all_tables(const AttentionCase& c) {
  const AttentionParams& call = c.call;
  write_table(call.query_starts, call.batch + 1, [&](int i) { return c.lengths.start(i, call.queries); });
  write_table(call.key_starts, call.batch + 1, [&](int i) { return c.lengths.start(i, call.keys); });
  write_table(call.key_ranges, 2 * call.batch,
              [&](int i) { return i % 2 == 0 ? range_of(c, i / 2).first : range_of(c, i / 2).end; });
  write_table(call.cache.lengths, call.batch, [&](int i) { return length_of(c, i, call.keys); });
  write_table(call.cache.table, call.batch * call.cache.table_stride, [&](int i) {
    const int sequence = i / call.cache.table_stride;
    const int entry = i % call.cache.table_stride;
    const int garbage[] = {-1, int(hash(c.seed, i)), call.cache.pages};
    return is_unseen(c, {sequence, 0, entry * call.cache.page_size}, call.cache.page_size)
               ? garbage[i % 3]
               : page_of(c, sequence, entry);
  });
  write_table(call.cache.key_factor, 1, [](int) { return 0.7F; });
  write_table(call.cache.value_factor, 1, [](int) { return 1.9F; });
  for (u64 head = thread_index(); call.sinks != nullptr && head < call.heads; head += thread_count())
    store(call.sink_type, const_cast<void*>(call.sinks), head, sink_of(c, head));
}

extern "C" __global__ void write_tables(AttentionCase c) { write_all_tables(c); }

// ---- Edges

constexpr int kPiece = 8;  // Elements that a thread handles together.

__device__ inline u32 bits_of(const AttentionCase& c, Row row) {
  return hash(hash(hash(c.seed, row.sequence), row.head), row.token);
}

__device__ inline bool looks_forward(const AttentionCase& c, Row query) { return bits_of(c, query) >> 31; }

__device__ inline float edge_value(u32 row_bits, int column) { return int(hash(row_bits, column) % 31) - 15; }

// Which digit a column holds, or -1. They are spread over the head, at places that change with the seed.
__device__ inline int digit_in(const AttentionCase& c, int column) {
  const int spacing = c.kind.head_size / kEdgeDigits;
  return column % spacing == c.seed % spacing && column / spacing < kEdgeDigits ? column / spacing : -1;
}

// Calls visit(row, first column) for each piece of each row that exists.
template <class Visit>
__device__ void for_each_piece(const AttentionCase& c, int heads, int longest, Visit visit) {
  const u32 pieces = c.kind.head_size / kPiece;
  for (u64 i = thread_index(); i < row_count(c, heads, longest) * pieces; i += thread_count()) {
    const Row row = row_at(i / pieces, heads, longest);
    if (row.token < length_of(c, row.sequence, longest)) visit(row, int(i % pieces) * kPiece);
  }
}

__device__ inline void copy_piece(Dtype type, void* to, const void* from) {
  if (is_fp8(type)) {
    *static_cast<uint2*>(to) = *static_cast<const uint2*>(from);
  } else {
    *static_cast<uint4*>(to) = *static_cast<const uint4*>(from);
  }
}

// Keys that no query sees keep the NaN that the memory was filled with.
template <class Value>
__device__ void fill(const AttentionCase& c, const Input& input, Value value) {
  for_each_piece(c, input.heads, input.longest, [&](Row row, int first) {
    if (input.data != c.call.q && is_unseen(c, row)) return;
    uint4 piece;
#pragma unroll
    for (int i = 0; i < kPiece; ++i) store(input.type, &piece, i, value(row, first + i));
    copy_piece(input.type, address_of(c, input, row, first), &piece);
  });
}

// If `late`, the next kernel may start long before anything is written.
extern "C" __global__ void __launch_bounds__(1024) write_edges(AttentionCase c, bool late) {
  if (late) {
    constexpr u64 kDelayNs = 100'000;
    ptx::let_next_kernel_start();
    for (const u64 start = ptx::nanoseconds(); ptx::nanoseconds() - start < kDelayNs;) {
    }
  }
  const AttentionParams& call = c.call;
  write_all_tables(c);
  fill(c, queries_of(c), [&](Row row, int column) {
    const int digit = digit_in(c, column);
    return digit < 0 ? 0 : (looks_forward(c, row) ? kEdgeUnit : -kEdgeUnit) * (1 << 4 * digit);
  });
  fill(c, cache_of(c, call.k, call.k_strides), [&](Row row, int column) {
    const int digit = digit_in(c, column);
    return digit < 0 ? 1.0F : row.token >> 4 * digit & 15;
  });
  fill(c, cache_of(c, call.v, call.v_strides),
       [&](Row row, int column) { return edge_value(bits_of(c, row), column); });
}

extern "C" __global__ void compare_edges(AttentionCase c, Findings* findings) {
  Verdicts verdicts(c);
  for_each_piece(c, c.call.heads, c.call.queries, [&](Row query, int first) {
    const Sight sight = sight_of(c, query);
    const bool blind = sight.end <= sight.first.token;
    Row key = sight.first;
    if (looks_forward(c, query)) key.token = sight.end - 1;
    for (int column = first; column < first + kPiece; ++column) {
      // Rounding the weight and the result costs at most 1/8. Any other value differs by 1 or more.
      verdicts.expect_output(query, column, blind ? 0 : edge_value(bits_of(c, key), column),
                             blind ? 0 : 0.25);
    }
    const double logit = (looks_forward(c, query) ? 1.0 : -1.0) * key.token * kEdgeUnit * c.call.scale;
    if (first == 0)
      verdicts.expect_log_sum_exp(query, blind ? log(0.0) : logit, 1e-3 + 0x1p-20 * fabs(logit));
  });
  verdicts.report(findings);
}

// ---- FP64

constexpr int kWarps = kThreads / 32;

// What a warp has made of its share of a row's keys. Weights are relative to exp(highest).
struct Partial {
  double highest;
  double weight;
  double magnitude;  // The largest sum of a logit's terms without their signs, or what a cap makes of it.
  double sum[32 * kPiece];
  double squares[32 * kPiece];  // Of the terms of `sum`.
};

__device__ inline void load_piece(double (&piece)[kPiece], const AttentionCase& c, const Input& input,
                                  Row row) {
  const int first = threadIdx.x % 32 * kPiece;
  uint4 bits{};
  if (first < c.kind.head_size) copy_piece(input.type, &bits, address_of(c, input, row, first));
#pragma unroll
  for (int i = 0; i < kPiece; ++i) piece[i] = load(input.type, &bits, i);
}

__device__ inline double warp_sum(double value) {
  for (int lanes = 16; lanes > 0; lanes /= 2) value += __shfl_xor_sync(~0U, value, lanes);
  return value;
}

__device__ inline void attend(Partial& partial, const AttentionCase& c, Row query, const Sight& sight) {
  const AttentionParams& call = c.call;
  double q[kPiece], k[kPiece], v[kPiece], sum[kPiece]{}, squares[kPiece]{};
  double highest = -1e300, weight = 0, magnitude = 0;
  load_piece(q, c, queries_of(c), query);
  Row key = sight.first;
  for (key.token += threadIdx.x / 32; key.token < sight.end; key.token += kWarps) {
    load_piece(k, c, cache_of(c, call.k, call.k_strides), key);
    load_piece(v, c, cache_of(c, call.v, call.v_strides), key);
    double dot = 0, unsigned_dot = 0;
#pragma unroll
    for (int i = 0; i < kPiece; ++i) {
      dot += q[i] * k[i];
      unsigned_dot += fabs(q[i] * k[i]);
      v[i] *= call.cache.whole_value_scale();
    }
    double logit = warp_sum(dot) * call.scale * call.cache.key_scale();
    magnitude = fmax(magnitude, warp_sum(unsigned_dot) * call.scale * call.cache.key_scale());
    if (call.softcap > 0) {
      logit = call.softcap * tanh(logit / call.softcap);
      magnitude = fmax(magnitude, 0x1p11 * fabs(logit));  // The GPU's tanh has only 11 bits.
    }
    const double kept = logit > highest ? exp(highest - logit) : 1;
    const double added = logit > highest ? 1 : exp(logit - highest);
    highest = fmax(highest, logit);
    weight = weight * kept + added;
#pragma unroll
    for (int i = 0; i < kPiece; ++i) {
      sum[i] = sum[i] * kept + added * v[i];
      squares[i] = squares[i] * kept * kept + added * v[i] * added * v[i];
    }
  }
  if (threadIdx.x % 32 == 0) {
    partial.highest = highest;
    partial.weight = weight;
    partial.magnitude = magnitude;
  }
#pragma unroll
  for (int i = 0; i < kPiece; ++i) {
    partial.sum[threadIdx.x % 32 * kPiece + i] = sum[i];
    partial.squares[threadIdx.x % 32 * kPiece + i] = squares[i];
  }
}

// A kernel rounds each weight, and the result, to the problem's type. The weights' errors are independent, so
// together they stay within four times their root sum of squares, which is about nine standard deviations.
// The smaller terms are for fp32 logits and sums, approximate exponentials, and f16's subnormal numbers.
__device__ inline void judge(Verdicts& verdicts, const Partial (&partials)[kWarps], const AttentionCase& c,
                             Row query, int keys) {
  const int column = threadIdx.x;
  const double sink = sink_of(c, query.head);
  double highest = sink, magnitude = 0, sum = 0, squares = 0;
  for (const Partial& partial : partials) highest = fmax(highest, partial.highest);
  double weight = exp(sink - highest);
  for (const Partial& partial : partials) {
    const double factor = exp(partial.highest - highest);
    magnitude = fmax(magnitude, partial.magnitude);
    weight += partial.weight * factor;
    sum += partial.sum[column] * factor;
    squares += partial.squares[column] * factor * factor;
  }
  const double unit = c.kind.type == Dtype::kBf16 ? 0x1p-8 : 0x1p-11;
  const double arithmetic = 0x1p-13 + 0x1p-21 * magnitude + 0x1p-26 * keys;
  const double expected = keys > 0 ? sum / weight : 0;
  const double tolerance = (unit + arithmetic) * (fabs(expected) + 4 * sqrt(squares) / weight) +
                           0x1p-22 * (1 + sqrt(double(keys)) / weight);
  verdicts.expect_output(query, column, expected, keys > 0 ? tolerance : 0);
  if (column == 0)
    verdicts.expect_log_sum_exp(query, highest + log(weight),
                                2 * arithmetic + 0x1p-21 * fabs(highest) * (highest == sink));
}

// A block checks one row out of each `stride` at a time.
extern "C" __global__ void __launch_bounds__(kThreads)
    compare_with_reference(AttentionCase c, u64 stride, Findings* findings) {
  __shared__ Partial partials[kWarps];
  Verdicts verdicts(c);
  const u64 rows = row_count(c, c.call.heads, c.call.queries);
  for (u64 first = blockIdx.x * stride; first < rows; first += gridDim.x * stride) {
    const Row query =
        row_at(first + hash(c.seed, first) % min(stride, rows - first), c.call.heads, c.call.queries);
    if (query.token >= length_of(c, query.sequence, c.call.queries)) continue;
    const Sight sight = sight_of(c, query);
    attend(partials[threadIdx.x / 32], c, query, sight);
    __syncthreads();
    if (threadIdx.x < c.kind.head_size) judge(verdicts, partials, c, query, sight.end - sight.first.token);
    __syncthreads();
  }
  verdicts.report(findings);
}

}  // namespace tilehound::check
