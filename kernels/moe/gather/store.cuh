// A consumer's results have a column for each token, and leave through shared memory as rows. The activation
// comes after that, where a thread finds a gate beside its up in every layout of the weights.
#pragma once

#include "moe/gather/multiply.cuh"
#include "moe/prepare.cuh"
#include "ptx/counter.cuh"

namespace tilehound::gather {

// Chunks of tokens go through two buffers in turn. Deferred, the rounded tile waits in registers, and one
// chunk leaves during each step of the next.
template <class P>
class Store {
  static constexpr Plan kPlan = P::kPlan;
  static constexpr bool kGated = !P::kSecond && kKind.gated();
  static constexpr int kRowBytes = 2 * P::kConsumerRows;
  static constexpr int kUnits = kRowBytes / 16;  // In a token's row.
  static constexpr int kChunkTokens = kChunkBytes / kRowBytes;
  static constexpr int kChunkGroups = kChunkTokens / kGroupTokens;
  static constexpr int kGroups = P::kTokens / kGroupTokens;
  static constexpr int kChunks = ceil_div(kGroups, kChunkGroups);

 public:
  __device__ Store(const MoeParams& params, int warp)
      : params_(params), product_(P::of(params)), warp_(warp) {}

  // Of this thread's rows. They are asked for before the main loop, and first used after it.
  struct RowTerms {
    u32 biases[P::kRowBlocks][2];
    float factors[P::kRowBlocks][2];
  };

  __device__ __forceinline__ RowTerms fetch_terms(const Job& job) const {
    RowTerms terms{};
    if (!kKind.is_packed() && product_.bias == nullptr) return terms;
#pragma unroll
    for (int i = 0; i < 2 * P::kRowBlocks; ++i) {
      const u32 strip = warp_ / 4 * P::kConsumerRows + i / 2 * kWgmmaRows + warp_ % 4 * 16;
      const u32 row = kKind.is_packed() ? lane_index() / 4 * 2 + i % 2 : lane_index() / 4 + i % 2 * 8;
      const int output = min(P::output_at(product_, job.tile, strip + row), product_.n - 1);
      if (product_.bias != nullptr)
        terms.biases[i / 2][i % 2] =
            __ldcg(static_cast<const u16*>(product_.bias) + job.expert * product_.n + output);
      if constexpr (kKind.is_packed()) {
        terms.factors[i / 2][i % 2] = packed::row_factor<kKind.format, kType>(
            P::strip_of(product_, job.expert, output), product_.k, row);
      }
    }
    return terms;
  }

  __device__ __forceinline__ void store(const Accumulator<P>& accumulator, const RowTerms& terms,
                                        const Job& job) {
    send_all_deferred();
    row_ = job.row;
    left_ = job.tokens;
    column_ = job.tile * (kGated ? P::kRows / 2 : P::kRows);
    next_ = 0;
#pragma unroll
    for (int chunk = 0; chunk < kChunks; ++chunk) {
      if (!kPlan.defers && left_ <= 0) break;
      for_each_fragment(chunk, [&](int block, int group) {
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const float* sums = &accumulator.sums[block][8 * group + 2 * i];
          const float bias = ptx::from_bits<kType>(terms.biases[block][i % 2]);
          const float factor = kKind.is_packed() ? terms.factors[block][i % 2] : 1;
          rounded_[block][group][i] =
              ptx::narrow_pair<kType>(sums[0] * factor + bias, sums[1] * factor + bias);
        }
      });
      if constexpr (!kPlan.defers) {
        fill_buffer(true, chunk);
        send_buffer();
      }
    }
  }

  __device__ __forceinline__ void send_one_deferred() {
    if (kPlan.defers && left_ > 0) {
      // With a branch for each chunk, the compiler would index the chunks in local memory.
#pragma unroll
      for (int chunk = 0; chunk < kChunks; ++chunk) fill_buffer(chunk == next_, chunk);
      send_buffer();
    }
  }

  __device__ __forceinline__ void send_all_deferred() {
    while (kPlan.defers && left_ > 0) send_one_deferred();
  }

 private:
  template <class Use>
  static __device__ __forceinline__ void for_each_fragment(int chunk, Use use) {
#pragma unroll
    for (int i = 0; i < kChunkGroups * P::kRowBlocks; ++i) {
      const int group = chunk * kChunkGroups + i / P::kRowBlocks;
      if (group < kGroups) use(i % P::kRowBlocks, group);
    }
  }

  // Of 16 bytes in the present buffer, which is swizzled.
  __device__ int offset_of(u32 consumer, u32 token, u32 unit) const {
    return kPlan.chunk_offset + (consumer * 2 + turn_) * kChunkBytes + token * kRowBytes +
           (unit ^ token % 8) * 16;
  }

  __device__ __forceinline__ void fill_buffer(bool enabled, int chunk) const {
    const u32 lane = lane_index();
    const u32 own =
        shared_address(offset_of(warp_ / 4, lane / 16 * 8 + lane % 8, warp_ % 4 * 2 + lane / 8 % 2));
    for_each_fragment(chunk, [&](int block, int group) {
      ptx::store_matrices<true>(
          enabled, own + group % kChunkGroups * kGroupTokens * kRowBytes + block * 2 * kWgmmaRows,
          rounded_[block][group]);
    });
  }

  // Eight neighbouring rows. A packed strip gives its even rows first, and then its odd ones.
  __device__ __forceinline__ uint4 staged(u32 consumer, u32 token, u32 unit) const {
    if constexpr (!kKind.is_packed()) return *in_shared<uint4>(offset_of(consumer, token, unit));
    const uint2 even = *in_shared<uint2>(offset_of(consumer, token, unit & ~1U) + unit % 2 * 8);
    const uint2 odd = *in_shared<uint2>(offset_of(consumer, token, unit | 1U) + unit % 2 * 8);
    return {__byte_perm(even.x, odd.x, 0x5410), __byte_perm(even.x, odd.x, 0x7632),
            __byte_perm(even.y, odd.y, 0x5410), __byte_perm(even.y, odd.y, 0x7632)};
  }

  __device__ __forceinline__ uint4 finished(u32 consumer, u32 token, u32 unit) const {
    const auto read = [&](u32 which) { return staged(consumer, token, which); };
    if constexpr (P::kSecond) return read(unit);
    if constexpr (!kGated) {
      const uint4 ups = read(unit);
      return moe::narrow_eight<kType>(
          [&](int i) { return moe::relu_squared(moe::element_of<kType>(ups, i)); });
    }
    const uint4 both[] = {read(kKind.interleaved ? 2 * unit : unit),
                          read(kKind.interleaved ? 2 * unit + 1 : unit + kUnits / 2)};
    const auto at = [&](int index) { return moe::element_of<kType>(both[index / 8], index % 8); };
    return moe::narrow_eight<kType>([&](int i) {
      return moe::gated<kType, kKind.activation>(at(kKind.interleaved ? 2 * i : i),
                                                 at(kKind.interleaved ? 2 * i + 1 : i + 8), params_);
    });
  }

  // Past the barrier this buffer is complete, and the other one is free to be filled.
  __device__ __forceinline__ void send_buffer() {
    constexpr u32 kLanes = kGated ? kUnits / 2 : kUnits;  // For each token.
    constexpr u32 kSenders = kPlan.quantises ? 2 : 1;     // The consumers whose rows leave together.
    if (kSenders == kPlan.consumers || warp_ < 4) {
      ptx::sync_group<1, 128 * kSenders>();
    } else {
      ptx::sync_group<2, 128>();
    }
    const u32 units = (kGated ? product_.n / 2 : product_.n) / 8;
    const u32 consumer = kPlan.quantises ? threadIdx.x / kLanes % 2 : warp_ / 4;
    const u32 unit = column_ / 8 + consumer * kLanes + threadIdx.x % kLanes;
#pragma unroll
    for (int first = 0; first < min(kChunkTokens, P::kTokens); first += 128 / kLanes) {
      const int token = first + threadIdx.x / (kSenders * kLanes) % (128 / kLanes);
      const uint4 values = finished(consumer, token, threadIdx.x % kLanes);
      const u64 place = u64{static_cast<u32>(row_ + token)} * units + unit;
      if constexpr (kPlan.quantises) {
        const moe::InputUnit<kType, true> quantised(values);
        if (token < left_) quantised.store(params_.down, place);
      } else {
        uint4* target = static_cast<uint4*>(product_.output) + place;
        if (token < left_ && unit < units)
          kFewPairs&& P::kSecond ? ptx::store_relaxed(target, values) : void(*target = values);
      }
    }
    turn_ ^= 1;
    ++next_;
    row_ += kChunkTokens;
    left_ -= kChunkTokens;
  }

  const MoeParams& params_;
  const MoeProduct& product_;
  u32 warp_;
  u32 rounded_[P::kRowBlocks][kGroups][4] = {};
  int row_ = 0;   // Of the next chunk's first token.
  int left_ = 0;  // Tokens, from that one on.
  int column_ = 0;
  int next_ = 0;
  u32 turn_ = 0;
};

}  // namespace tilehound::gather
