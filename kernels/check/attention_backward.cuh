// The referee's kernels for attention's backward pass. They share no logic with any family. The reference is
// the formula of attention_backward/launch.h in FP64, on the O and the log-sum-exp that the kernel is given.
#pragma once

#include "check/attention_backward.h"
#include "check/elements.cuh"

namespace tilehound::check {

// A sequence's rows, and which of them see which.
struct Pairs {
  const AttentionParams& call;
  int sequence;
  int query_start = 0;
  int queries = call.queries;
  int key_start = 0;
  int keys = call.keys;
  int first_key = 0;
  int key_end = call.keys;

  __device__ Pairs(const AttentionParams& given, int index) : call(given), sequence(index) {
    if (call.query_starts != nullptr) {
      query_start = call.query_starts[index], queries = call.query_starts[index + 1] - query_start;
      key_start = call.key_starts[index], key_end = keys = call.key_starts[index + 1] - key_start;
    }
    if (call.key_ranges != nullptr)
      first_key = call.key_ranges[2 * index], key_end = call.key_ranges[2 * index + 1];
  }

  __device__ int shift() const { return call.mask.bottom_right ? key_end - queries : 0; }
  // Whether any of the queries from `first` to `last` sees it.
  __device__ bool is_seen(int key, int first, int last) const {
    return first <= last && key >= first_key && key < key_end && key >= first + shift() - call.mask.before &&
           key <= last + shift() + call.mask.after;
  }

  __device__ i64 row(const HeadStrides& strides, int head, int token) const {
    return sequence * strides.batch + head * strides.head + token * strides.token;
  }
  __device__ i64 query_row(const HeadStrides& strides, int head, int query) const {
    return row(strides, head, query_start + query);
  }
  __device__ i64 key_row(const HeadStrides& strides, int kv_head, int key) const {
    return row(strides, kv_head, key_start + key);
  }
};

// What a kernel rounds to the inputs' type, before it multiplies.
struct Weight {
  double value;
  double slack;  // What fp32 and approximate functions may add to the error of that rounding.
};

__device__ inline double unit_roundoff(Dtype type) { return type == Dtype::kBf16 ? 0x1p-8 : 0x1p-11; }
__device__ inline double least_error(Dtype type) { return type == Dtype::kBf16 ? 0x1p-120 : 0x1p-25; }

__device__ inline void weigh_pair(const BackwardCase& test, const Pairs& pairs, int head, int query, int key,
                                  Weight& p, Weight& ds) {
  const AttentionParams& call = test.call.forward;
  const int kv_head = head / (call.heads / call.kv_heads);
  const i64 q = pairs.query_row(call.q_strides, head, query),
            o = pairs.query_row(call.o_strides, head, query);
  const i64 d_o = pairs.query_row(test.call.d_o_strides, head, query);
  const i64 k = pairs.key_row(call.k_strides, kv_head, key), v = pairs.key_row(call.v_strides, kv_head, key);
  double logit = 0, logit_size = 0, slope = 0, slope_size = 0;
  for (int i = 0; i < test.kind.head_size; ++i) {
    const auto at = [&](const void* tensor, i64 row) {
      return double(load(test.kind.type, tensor, row + i));
    };
    const double term = call.scale * at(call.q, q) * at(call.k, k), gradient = at(test.call.d_o, d_o);
    logit += term, logit_size += fabs(term);
    slope += gradient * (at(call.v, v) - at(call.o, o));
    slope_size += fabs(gradient) * (fabs(at(call.v, v)) + fabs(at(call.o, o)));
  }
  const double lse = call.lse[pairs.query_row(call.lse_strides, head, query)];
  double logit_error = 0x1p-21 * (logit_size + fabs(lse) + 1), slope_error = 0x1p-21 * slope_size;
  if (call.softcap > 0) {
    const double ratio = tanh(logit / call.softcap);
    logit = call.softcap * ratio;
    logit_error += 0x1p-11 * fabs(logit);
    slope_error += 0x1p-10 * fabs(slope);
    slope *= 1 - ratio * ratio;
  }
  const double weight = exp(logit - lse);
  p = {weight, weight * logit_error};
  ds = {weight * slope, weight * (logit_error * fabs(slope) + slope_error)};
}

// One element of a gradient. The weights' roundings are independent, so their errors add as squares.
struct Expected {
  double sum = 0;
  double squares = 0;
  double slack = 0;

  __device__ void add(Dtype type, const Weight& weight, double factor) {
    const double rounding = (unit_roundoff(type) * fabs(weight.value) + least_error(type)) * factor;
    sum += weight.value * factor;
    squares += rounding * rounding;
    slack += (weight.slack + 0x1p-17 * fabs(weight.value)) * fabs(factor);
  }

  __device__ void compare(Dtype type, const void* tensor, i64 index, u64 gradient, double scale,
                          Findings* findings) const {
    const double tolerance =
        scale * (4 * sqrt(squares) + slack + unit_roundoff(type) * fabs(sum)) + least_error(type);
    const double error = fabs(load(type, tensor, index) - scale * sum);
    Tally tally(type, tensor, gradient << kGradientBit);
    tally.weigh(error, tolerance);
    if (!(error <= tolerance)) tally.add(index, scale * sum, tolerance);
    tally.report(findings);
  }
};

// By one thread. Ragged sequences leave spare rows after them, and one of the first three has no queries.
extern "C" __global__ void write_lengths(BackwardCase test) {
  const AttentionParams& call = test.call.forward;
  const auto length = [&](int longest, int index) {
    return test.ragged ? static_cast<int>(hash(test.seed, index) % longest) + (index % 2) : longest;
  };
  int* const query_starts = const_cast<int*>(call.query_starts);
  int* const key_starts = const_cast<int*>(call.key_starts);
  int* const ranges = const_cast<int*>(call.key_ranges);
  if (query_starts != nullptr) query_starts[0] = key_starts[0] = 0;
  for (int i = 0; i < call.batch; ++i) {
    if (query_starts != nullptr) {
      query_starts[i + 1] = query_starts[i] + (test.ragged && i == 2 ? 0 : length(call.queries, 2 * i));
      key_starts[i + 1] = key_starts[i] + length(call.keys, 2 * i + 1);
    }
    if (ranges != nullptr) {
      ranges[2 * i + 1] = length(call.keys, 2 * i + 1);
      ranges[2 * i] = test.ragged && i % 2 == 0 ? hash(test.seed, 2 * i) % ranges[2 * i + 1] : 0;
    }
  }
}

// Makes NaN of the keys and values that no query sees. A block for each sequence and head.
extern "C" __global__ void hide_unseen_keys(BackwardCase test) {
  const AttentionParams& call = test.call.forward;
  const Pairs pairs(call, blockIdx.x / call.kv_heads);
  const int head = blockIdx.x % call.kv_heads;
  for (int key = 0; key < pairs.keys; ++key) {
    if (pairs.is_seen(key, 0, pairs.queries - 1) || threadIdx.x >= test.kind.head_size) continue;
    static_cast<u16*>(const_cast<void*>(call.k))[pairs.key_row(call.k_strides, head, key) + threadIdx.x] =
        0xffff;
    static_cast<u16*>(const_cast<void*>(call.v))[pairs.key_row(call.v_strides, head, key) + threadIdx.x] =
        0xffff;
  }
}

// Every element of a dense gradient is finite, and is 0 from `spare` on if that is there.
extern "C" __global__ void scan_gradient(Dtype type, const void* tensor, u64 elements, const int* spare,
                                         i64 token_stride, u64 gradient, Findings* findings) {
  Tally tally(type, tensor, gradient << kGradientBit);
  for (u64 i = thread_index(); i < elements; i += thread_count()) {
    const float value = load(type, tensor, i);
    if (spare != nullptr && i >= *spare * token_stride ? value != 0 : !isfinite(value)) tally.add(i, 0, 0);
  }
  tally.report(findings);
}

// Even blocks check a row of dQ, and odd ones a row of dK and dV. The first take a sequence's ends.
extern "C" __global__ void __launch_bounds__(kThreads) compare_rows(BackwardCase test, Findings* findings) {
  __shared__ Weight p[kThreads], ds[kThreads];
  __shared__ bool visible[kThreads];
  const BackwardParams& params = test.call;
  const AttentionParams& call = params.forward;
  const Dtype type = test.kind.type;
  const auto pick = [&](int which, int count) {
    return int(hash(test.seed, 3 * blockIdx.x + which) % count);
  };
  const Pairs pairs(call, pick(0, call.batch));
  const bool of_keys = blockIdx.x % 2 == 1;
  const int length = of_keys ? pairs.keys : pairs.queries;
  if (length == 0) return;
  const int own = blockIdx.x >= 32 ? pick(1, length) : blockIdx.x % 4 < 2 ? 0 : length - 1;
  const int group = call.heads / call.kv_heads, own_head = pick(2, call.heads), kv_head = own_head / group;
  const int column = threadIdx.x, others = of_keys ? pairs.queries : pairs.keys;

  Expected by_ds, by_p;
  for (int head = of_keys ? kv_head * group : own_head;
       head < (of_keys ? (kv_head + 1) * group : own_head + 1); ++head) {
    for (int first = 0; first < others; first += kThreads) {
      const int other = first + threadIdx.x, query = of_keys ? other : own, key = of_keys ? own : other;
      visible[threadIdx.x] = other < others && pairs.is_seen(key, query, query);
      if (visible[threadIdx.x]) weigh_pair(test, pairs, head, query, key, p[threadIdx.x], ds[threadIdx.x]);
      __syncthreads();
      for (int i = 0; i < kThreads && column < test.kind.head_size; ++i) {
        if (!visible[i]) continue;
        if (of_keys) {
          by_ds.add(type, ds[i],
                    load(type, call.q, pairs.query_row(call.q_strides, head, first + i) + column));
          by_p.add(type, p[i],
                   load(type, params.d_o, pairs.query_row(params.d_o_strides, head, first + i) + column));
        } else {
          by_ds.add(type, ds[i],
                    load(type, call.k, pairs.key_row(call.k_strides, kv_head, first + i) + column));
        }
      }
      __syncthreads();
    }
  }
  if (column >= test.kind.head_size) return;
  if (of_keys) {
    by_ds.compare(type, params.dk, pairs.key_row(params.dk_strides, kv_head, own) + column, 1, call.scale,
                  findings);
    by_p.compare(type, params.dv, pairs.key_row(params.dv_strides, kv_head, own) + column, 2, 1, findings);
  } else {
    by_ds.compare(type, params.dq, pairs.query_row(params.dq_strides, own_head, own) + column, 0, call.scale,
                  findings);
  }
}

}  // namespace tilehound::check
