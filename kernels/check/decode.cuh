// Checks a decoding step. Errors pass through norms, a softmax and gates, so no bound follows from the
// inputs. The step is computed twice instead: exactly, and plainly, with each operation's result rounded to
// the type. A kernel may be only a little further from the first than the second is.
#pragma once

#include "check/decode.h"
#include "check/elements.cuh"
#include "ptx/cluster.cuh"

namespace tilehound::check {

__device__ inline double warp_sum(double value) {
  for (int lanes = 16; lanes > 0; lanes /= 2) value += __shfl_xor_sync(~0U, value, lanes);
  return value;
}

// The cached keys that a token sees in a layer, and where they lie.
struct Seen {
  int first;
  int end;
  bool has_slot;
  const DecodeParams& call;
  const DecodeKind& kind;
  int layer;
  int token;

  __device__ Seen(const DecodeCase& test, int layer, int token)
      : call(test.call), kind(test.results.kind), layer(layer), token(token) {
    const DecodeCursor cursor = call.cursors[token];
    const int window = static_cast<int>(call.layers[layer].window);
    has_slot = cursor.slot >= 0 && cursor.slot < call.capacity;
    end = has_slot ? cursor.slot : 0;
    first = max(cursor.first_key, window > 0 ? end + 1 - window : 0);
  }

  __device__ int page_size() const { return kind.paged ? call.page_table.page_size.value : call.capacity; }
  __device__ int page(int key) const {
    return kind.paged ? call.page_table.entries[token * call.page_table.stride + key / page_size()] : token;
  }

  __device__ u16* cache(bool values) const {
    if (kind.paged) return static_cast<u16*>(call.k_cache) + (values ? kind.head_size : 0);
    return static_cast<u16*>(values ? call.v_cache : call.k_cache);
  }

  __device__ i64 index(int head, int key, int element) const {
    const CacheStrides& strides = call.cache_strides;
    return layer * strides.layer + page(key) * strides.sequence + head * strides.head +
           i64{key % page_size()} * kind.key_stride() + element;
  }
};

__device__ inline const int* choices_of(const DecodeCase& test, int layer, int token) {
  return static_cast<const int*>(test.call.scratch) + kFirstChoice +
         (layer * test.call.tokens + token) * test.results.kind.top;
}

// One token's step, by a whole cluster, on the experts that the kernel chose. Each member ends with a
// barrier.
class Reference {
 public:
  __device__ Reference(const DecodeCase& test, int token, bool plain)
      : test_(test), call_(test.call), kind_(test.results.kind), token_(token), plain_(plain) {}

  __device__ void run(double* results) const {
    const DecodeResults& layout = test_.results;
    double* const h = results;
    double* const input = results + layout.router_logits(layout.layers);
    double* const first = input + layout.work_size();
    double* const second = first + layout.work_size();
    const auto add_to_h = [&](const void* norm) {
      if (kind_.output_norms) normalise(second, second, norm, 1, kind_.hidden);
      for_each(kind_.hidden, [&](int i) { h[i] = round(h[i] + second[i]); });
    };

    for_each(kind_.hidden, [&](int i) { h[i] = at(call_.x, token_ * kind_.hidden + i); });
    for (int number = 0; number < call_.layer_count; ++number) {
      const DecodeLayer& layer = call_.layers[number];
      double* const key = results + layout.start(2 + 2 * number);
      double* const value = key + kind_.key_width();
      normalise(input, h, layer.attention_norm, 1, kind_.hidden);
      multiply(first, layer.q, layer.q_bias, input, kind_.query_width(), kind_.hidden);
      multiply(key, layer.k, layer.k_bias, input, kind_.key_width(), kind_.hidden);
      multiply(value, layer.v, layer.v_bias, input, kind_.key_width(), kind_.hidden);
      rotate(first, kind_.heads, layer.q_norm, number);
      rotate(key, kind_.kv_heads, layer.k_norm, number);
      attend(input, first, key, value, Seen(test_, number, token_));
      multiply(second, layer.o, nullptr, input, kind_.hidden, kind_.query_width());
      add_to_h(layer.attention_output_norm);

      normalise(input, h, layer.mlp_norm, 1, kind_.hidden);
      if (kind_.is_routed()) {
        experts(second, first, input, results + layout.router_logits(number), number);
      } else {
        mlp(second, first, input, layer, 0);
      }
      add_to_h(layer.mlp_output_norm);
    }
    if (call_.vocabulary == 0) return;
    normalise(input, h, call_.final_norm, 1, kind_.hidden);
    multiply(results + layout.start(1), call_.head, nullptr, input, call_.vocabulary, kind_.hidden);
  }

 private:
  __device__ double round(double value) const {
    return plain_ ? rounded(kind_.type, static_cast<float>(value)) : value;
  }
  __device__ double widen(u32 bits) const {
    return kind_.type == Dtype::kF16 ? ptx::widen<Dtype::kF16>(bits) : ptx::widen<Dtype::kBf16>(bits);
  }
  __device__ double at(const void* array, i64 index) const {
    return widen(static_cast<const u16*>(array)[index]);
  }

  static constexpr int kClusterThreads = kReferenceBlocks * kReferenceThreads;
  static __device__ int thread() { return static_cast<int>(thread_index() % kClusterThreads); }

  template <class Work>
  static __device__ void for_each(int count, Work work) {
    for (int i = thread(); i < count; i += kClusterThreads) work(i);
    ptx::sync_cluster();
  }

  // Calls work(i, lane) in a whole warp.
  template <class Work>
  static __device__ void for_each_by_warp(int count, Work work) {
    for (int i = thread() / 32; i < count; i += kClusterThreads / 32) work(i, thread() % 32);
    ptx::sync_cluster();
  }

  __device__ double activation(double x) const {
    return x / (1 + exp(kind_.gelu ? -1.5957691216057308 * (x + 0.044715 * x * x * x) : -x));
  }

  __device__ void normalise(double* to, const double* from, const void* weights, int rows, int size) const {
    for_each_by_warp(rows, [&](int row, int lane) {
      double squares = 0;
      for (int i = row * size + lane; i < (row + 1) * size; i += 32) squares += from[i] * from[i];
      const double factor = rsqrt(warp_sum(squares) / size + call_.epsilon);
      for (int i = lane; i < size; i += 32)
        to[row * size + i] =
            round(round(from[row * size + i] * factor) * (at(weights, i) + call_.norm_offset));
    });
  }

  __device__ void multiply(double* to, const void* weights, const void* bias, const double* from, int n,
                           int k) const {
    constexpr int kRows = 4;  // They share each load of the input.
    for_each_by_warp(ceil_div(n, kRows), [&](int group, int lane) {
      const u32* rows[kRows];
      for (int r = 0; r < kRows; ++r)
        rows[r] = static_cast<const u32*>(weights) + i64{min(group * kRows + r, n - 1)} * (k / 2);
      double sums[kRows] = {};
#pragma unroll 4
      for (int i = lane; i < k / 2; i += 32) {
        for (int r = 0; r < kRows; ++r) {
          const u32 pair = rows[r][i];
          sums[r] += widen(pair & 0xffff) * from[2 * i] + widen(pair >> 16) * from[2 * i + 1];
        }
      }
      for (int r = 0; r < kRows; ++r) {
        const int row = group * kRows + r;
        const double sum = warp_sum(sums[r]);
        if (lane == 0 && row < n) to[row] = round(sum + (bias != nullptr ? at(bias, row) : 0));
      }
    });
  }

  __device__ void mlp(double* to, double* inner, const double* from, const DecodeLayer& layer,
                      int expert) const {
    const auto own = [&](const void* first, int matrices) {
      return static_cast<const u16*>(first) + i64{expert} * matrices * kind_.intermediate * kind_.hidden;
    };
    multiply(inner, own(layer.gate, 2), nullptr, from, kind_.intermediate, kind_.hidden);
    multiply(to, own(layer.up, 2), nullptr, from, kind_.intermediate, kind_.hidden);
    for_each(kind_.intermediate, [&](int i) { inner[i] = round(round(activation(inner[i])) * to[i]); });
    multiply(to, own(layer.down, 1), nullptr, inner, kind_.hidden, kind_.intermediate);
  }

  // Their sum is kept behind the input.
  __device__ void experts(double* to, double* inner, double* from, double* logits, int number) const {
    multiply(logits, call_.layers[number].router, nullptr, from, kind_.experts, kind_.hidden);
    const auto chosen = [&](int rank) {
      return u32(choices_of(test_, number, token_)[rank]) % kind_.experts;
    };
    const double first = logits[chosen(0)];
    double total = 0;
    for (int i = 0; i < (call_.renormalise ? kind_.top : kind_.experts); ++i)
      total += exp(logits[call_.renormalise ? chosen(i) : i] - first);
    double* const sum = from + kind_.hidden;
    for (int rank = 0; rank < kind_.top; ++rank) {
      mlp(to, inner, from, call_.layers[number], chosen(rank));
      const double weight = round(exp(logits[chosen(rank)] - first) / total);
      for_each(kind_.hidden, [&](int i) { sum[i] = (rank == 0 ? 0 : sum[i]) + round(weight * to[i]); });
    }
    for_each(kind_.hidden, [&](int i) { to[i] = round(sum[i]); });
  }

  __device__ void rotate(double* heads, int count, const void* norm, int layer) const {
    if (norm != nullptr) normalise(heads, heads, norm, count, kind_.head_size);
    const int pairs = call_.rotary_size / 2;
    for_each(count * pairs, [&](int i) {
      const int pair = i % pairs;
      double& x = heads[i / pairs * kind_.head_size + (call_.interleaved ? 2 * pair : pair)];
      double& y = (&x)[call_.interleaved ? 1 : pairs];
      const double half_turns =
          __fmul_rn(call_.cursors[token_].position, call_.frequencies[layer * pairs + pair]) /
          3.141592653589793;
      const double cosine = round(cospi(half_turns) * call_.rotary_scale);
      const double sine = round(sinpi(half_turns) * call_.rotary_scale);
      const double next_x = round(round(x * cosine) - round(y * sine));
      y = round(round(y * cosine) + round(x * sine));
      x = next_x;
    });
  }

  // The token's own key comes after the cached ones.
  __device__ void attend(double* to, const double* q, const double* key, const double* value,
                         const Seen& seen) const {
    constexpr int kMostInLane = 256 / 32;  // Of the largest head.
    const int size = kind_.head_size;
    for_each_by_warp(kind_.heads, [&](int head, int lane) {
      const int shared = head / (kind_.heads / kind_.kv_heads);
      double row_max = -1e300;
      double row_sum = 0;
      double o[kMostInLane] = {};
      const auto for_each_in_lane = [&](auto work) {
#pragma unroll
        for (int part = 0; part < kMostInLane; ++part) {
          if (32 * part < size) work(o[part], 32 * part + lane);
        }
      };
      for (int at_key = min(seen.first, seen.end); at_key <= seen.end; ++at_key) {
        const i64 start = at_key < seen.end ? seen.index(shared, at_key, 0) : 0;
        const auto element = [&](const void* cache, const double* own, int i) {
          return at_key < seen.end ? at(cache, start + i) : own[shared * size + i];
        };
        double logit = 0;
        for_each_in_lane(
            [&](double, int i) { logit += q[head * size + i] * element(seen.cache(false), key, i); });
        logit = warp_sum(logit) * call_.scale;
        if (call_.softcap > 0) logit = call_.softcap * tanh(logit / call_.softcap);
        const double kept = exp(fmin(row_max - logit, 0.0));
        row_max = fmax(row_max, logit);
        const double p = exp(logit - row_max);
        row_sum = row_sum * kept + p;
        for_each_in_lane(
            [&](double& sum, int i) { sum = sum * kept + round(p) * element(seen.cache(true), value, i); });
      }
      for_each_in_lane([&](double sum, int i) { to[head * size + i] = round(sum / row_sum); });
    });
  }

  const DecodeCase& test_;
  const DecodeParams& call_;
  const DecodeKind& kind_;
  int token_;
  bool plain_;
};

// With two clusters for each token.
extern "C" __global__ void __cluster_dims__(kReferenceBlocks) __launch_bounds__(kReferenceThreads, 1)
    compute_references(const __grid_constant__ DecodeCase test) {
  const int cluster = blockIdx.x / kReferenceBlocks;
  Reference(test, cluster / 2, cluster % 2 == 1).run(test.references + i64{cluster} * test.results.doubles());
}

// Poisons every slot that its token does not see. With a block for each layer of each token.
extern "C" __global__ void hide_keys(const __grid_constant__ DecodeCase test) {
  const DecodeKind& kind = test.results.kind;
  const Seen seen(test, blockIdx.x / test.call.tokens, blockIdx.x % test.call.tokens);
  for (int key = 0; key < test.call.capacity; ++key) {
    if (key >= seen.first && key < seen.end) continue;
    if (kind.paged && static_cast<u32>(seen.page(key)) >= test.call.page_table.pages) continue;
    for (int i = threadIdx.x; i < kind.key_width(); i += blockDim.x) {
      const i64 index = seen.index(i / kind.head_size, key, i % kind.head_size);
      seen.cache(false)[index] = seen.cache(true)[index] = 0xffff;
    }
  }
}

// By a warp.
template <class Value>
__device__ double rms(int size, Value value) {
  double squares = 0;
  for (int i = threadIdx.x; i < size; i += 32) squares += value(i) * value(i);
  return sqrt(warp_sum(squares) / size);
}

__device__ inline double ulp_of(Dtype type) { return type == Dtype::kF16 ? 0x1p-10 : 0x1p-7; }

// The RMS error that a result may have.
__device__ inline double allowed_error(const DecodeResults& layout, const double* exact, int size) {
  const double* plain = exact + layout.doubles();
  return 2 * rms(size, [&](int i) { return plain[i] - exact[i]; }) +
         ulp_of(layout.kind.type) * rms(size, [&](int i) { return exact[i]; });
}

// No expert may be passed over for one whose logit is clearly less. With a warp for each layer of each token.
extern "C" __global__ void compare_choices(const __grid_constant__ DecodeCase test, Findings* findings) {
  const DecodeResults& layout = test.results;
  const auto [experts, top] = int2{layout.kind.experts, layout.kind.top};
  const int token = blockIdx.x / layout.layers;
  const int layer = blockIdx.x % layout.layers;
  const int* choices = choices_of(test, layer, token);
  const double* logits = test.references + i64{2 * token} * layout.doubles() + layout.router_logits(layer);
  const double tolerance = 6 * allowed_error(layout, logits, experts);
  if (threadIdx.x > 0) return;
  int distinct = 0;
  double least_chosen = 1e300;
  double best_left = -1e300;
  for (int expert = 0; expert < experts; ++expert) {
    bool is_chosen = false;
    for (int rank = 0; rank < top; ++rank) is_chosen |= choices[rank] == expert;
    distinct += is_chosen;
    if (is_chosen) least_chosen = fmin(least_chosen, logits[expert]);
    if (!is_chosen) best_left = fmax(best_left, logits[expert]);
  }
  Tally tally(layout.kind.type, choices, u64{kWrongChoice} << 48);
  if (distinct != top || best_left - least_chosen > tolerance) tally.add(0, best_left, tolerance);
  tally.report(findings);
}

// With a warp for each result of each token. It poisons them again, so that all memory is as before the step.
// From bit 48 up, a finding's index has the block's.
extern "C" __global__ void compare_results(const __grid_constant__ DecodeCase test, Findings* findings) {
  const DecodeParams& call = test.call;
  const DecodeResults& layout = test.results;
  const int token = blockIdx.x / layout.count();
  const int result = blockIdx.x % layout.count();
  const int size = layout.size(result);
  const Seen seen(test, max(result / 2 - 1, 0), token);
  if (size == 0 || (result >= 2 && !seen.has_slot)) return;
  u16* const output =
      result < 2 ? static_cast<u16*>(result == 0 ? call.y : call.logits) : seen.cache(result % 2 == 1);
  const auto place = [&](int i) {
    return result < 2 ? i64{token} * size + i
                      : seen.index(i / layout.kind.head_size, seen.end, i % layout.kind.head_size);
  };
  const double* exact = test.references + i64{2 * token} * layout.doubles() + layout.start(result);
  const auto error = [&](int i) { return fabs(load(layout.kind.type, output, place(i)) - exact[i]); };

  const double ulp = ulp_of(layout.kind.type);
  const double allowed = allowed_error(layout, exact, size);
  const double found = rms(size, error);
  Tally tally(layout.kind.type, output, u64{blockIdx.x} << 48);
  tally.weigh(static_cast<float>(found), static_cast<float>(allowed));
  for (int i = threadIdx.x; i < size; i += 32) {
    // If all together are too far off, those that are above the mean are blamed.
    const double tolerance = found > allowed ? allowed : 6 * allowed + ulp * fabs(exact[i]);
    if (!(error(i) <= tolerance)) tally.add(place(i), exact[i], tolerance);
  }
  tally.report(findings);
  for (int i = threadIdx.x; i < size; i += 32) output[place(i)] = 0xffff;
}

}  // namespace tilehound::check
