// How results get from block to block. A fence waits for all the loads that its SM has on their way, which
// here takes 2 to 3 microseconds. So results go without one, into memory that was filled with a NaN that no
// arithmetic gives, and whoever finds that NaN reads again.
//
// Layers take three areas of scratch in turn. During each, the next one's is filled again, which the last but
// one has used. That takes a fence and a barrier, but no result waits for them. Only the gated results of a
// wide step are too many to be filled again, so there the barrier comes right after them, and two areas do.
#pragma once

#include "decode/streaming/block.cuh"
#include "ptx/counter.cuh"

namespace tilehound::streaming {

constexpr u32 kUnwritten = ~0U;

template <class T>
__device__ __forceinline__ T* in_area(const DecodeParams& params, int layer, int offset) {
  return reinterpret_cast<T*>(static_cast<char*>(params.scratch) + kZeroedScratchBytes + kPlan.choices_bytes +
                              u32(layer) % kPlan.areas * kPlan.area_bytes + offset);
}

// Each of these has one reader, which fills it again at once. So one set serves all layers.
template <class T>
__device__ __forceinline__ T* norm_sums(const DecodeParams& params, int sublayer) {
  return in_area<T>(params, 0, kPlan.areas * kPlan.area_bytes + sublayer % 2 * kPlan.sums_bytes);
}

__device__ __forceinline__ void refill(void* sixteen_bytes) {
  *static_cast<uint4*>(sixteen_bytes) = {kUnwritten, kUnwritten, kUnwritten, kUnwritten};
}

// By the consumers of all blocks.
__device__ __forceinline__ void refill(uint4* first, int bytes) {
#pragma unroll 1
  for (int i = blockIdx.x * kConsumerThreads + thread_index(); i < bytes / 16;
       i += gridDim.x * kConsumerThreads)
    refill(first + i);
}

__device__ __forceinline__ void refill_area(const DecodeParams& params, int layer) {
  const int experts = kRouted ? min(params.tokens * kKind.top, kKind.experts) : 1;
  refill(in_area<uint4>(params, layer, 0),
         kPlan.gated_offset + (!kWide ? 2 * Config::tile_tokens * kKind.intermediate * experts : 0));
}

// `value` is the result of arithmetic.
__device__ __forceinline__ void send(float* place, float value) {
  ptx::store_relaxed(reinterpret_cast<u32*>(place), __float_as_uint(value));
}

__device__ __forceinline__ void send(u16* place, float value) {
  ptx::store_relaxed(place, ptx::narrow<kType>(value));
}

// Eight elements of one token.
using Piece = float[8];

__device__ __forceinline__ uint4 narrow_piece(const Piece& values) {
  const auto pair = [&](int i) { return ptx::narrow_pair<kType>(values[i], values[i + 1]); };
  return {pair(0), pair(2), pair(4), pair(6)};
}

__device__ __forceinline__ void add_piece(Piece& values, uint4 bits) {
  const u32 pairs[] = {bits.x, bits.y, bits.z, bits.w};
#pragma unroll
  for (int i = 0; i < 8; ++i) values[i] += ptx::widen<kType>(pairs[i / 2] >> i % 2 * 16);
}

__device__ __forceinline__ void send(u16* place, const Piece& values) {
  ptx::store_relaxed(reinterpret_cast<uint4*>(place), narrow_piece(values));
}

// One try at reading what was sent, four bytes or more at a time.
class Receiver {
 public:
  __device__ float one(const float* place) {
    return noted(ptx::load_relaxed(reinterpret_cast<const u32*>(place)));
  }

  __device__ float2 two(const float* place) {
    const uint2 bits = ptx::load_relaxed(reinterpret_cast<const uint2*>(place));
    return {noted(bits.x), noted(bits.y)};
  }

  __device__ float4 four(const float* place) {
    return four(ptx::load_relaxed(reinterpret_cast<const uint4*>(place)));
  }

  __device__ float4 four(uint4 bits) { return {noted(bits.x), noted(bits.y), noted(bits.z), noted(bits.w)}; }

  // The sum of a piece's splits, which have `width` columns each.
  template <int kSplits>
  __device__ __forceinline__ void add_splits(Piece& sum, const u16* place, int width) {
#pragma unroll
    for (float& each : sum) each = 0;
#pragma unroll
    for (int split = 0; split < kSplits; ++split) {
      const uint4 bits =
          ptx::load_relaxed(reinterpret_cast<const uint4*>(place + split * width * Config::tile_tokens));
      largest_ = __vimax3_u32(__vimax3_u32(largest_, bits.x, bits.y), bits.z, bits.w);
      add_piece(sum, bits);
    }
  }

  __device__ bool has_all() const { return largest_ != kUnwritten; }

 private:
  __device__ float noted(u32 bits) {
    largest_ = max(largest_, bits);
    return __uint_as_float(bits);
  }

  u32 largest_ = 0;
};

// Calls read(receiver) until all that it reads has arrived.
template <class Read>
__device__ __forceinline__ void receive(Read read) {
  ptx::spin_until([&] {
    Receiver receiver;
    read(receiver);
    return receiver.has_all();
  });
}

// The last warp has the least to do around a barrier.
__device__ __forceinline__ bool is_delegate() { return thread_index() == kConsumerThreads - 1; }

// For the consumers of all blocks. The producers never wait for it, so DRAM stays busy.
class GridBarrier {
 public:
  __device__ explicit GridBarrier(const DecodeParams& params)
      : arrivals_(static_cast<u32*>(params.scratch)) {}

  __device__ __forceinline__ void arrive(bool fenced) {
    wait();  // Or one block's two arrivals could stand in for another's one.
    sync_consumers();
    if (is_delegate()) ptx::count_up(arrivals_, fenced);
    expected_ += gridDim.x;
    pending_ = true;
  }

  // Between two products. No result depends on it, but it keeps the blocks from reading a large input over
  // and over before it is there.
  __device__ __forceinline__ void hold_back() {
    if constexpr (Config::hold) return arrive(false);
    wait();
    sync_consumers();
  }

  __device__ __forceinline__ void wait() {
    if (!pending_) return;
    if (is_delegate()) ptx::wait_for_count(arrivals_, expected_);
    sync_consumers();
    pending_ = false;
  }

 private:
  u32* arrivals_;
  u32 expected_ = 0;
  bool pending_ = false;
};

// Tells all blocks that this one has refilled its share of an area, and has done with the previous layer's.
// The last warp takes both steps where it would otherwise wait for results.
class Refills {
 public:
  __device__ explicit Refills(const DecodeParams& params)
      : arrivals_(static_cast<u32*>(params.scratch) + 128) {}

  __device__ __forceinline__ void announce() {
    expected_ += gridDim.x;
    if (warp_index() < kConsumerWarps - 1) return ptx::pass_group<kAreaRefilled, kConsumerThreads>();
    ptx::sync_group<kAreaRefilled, kConsumerThreads>();
    if (is_delegate()) ptx::count_up(arrivals_, true);
    __syncwarp();
  }

  // It holds for the other warps from the next sync_consumers() on.
  __device__ __forceinline__ void await_all() const {
    if (is_delegate()) ptx::wait_for_count(arrivals_, expected_);
    __syncwarp();
  }

 private:
  u32* arrivals_;
  u32 expected_ = 0;
};

}  // namespace tilehound::streaming
