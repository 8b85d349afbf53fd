// A consumer's accumulators, and its main loop.
#pragma once

#include "moe/gather/expand.cuh"
#include "ptx/wgmma.cuh"

namespace tilehound::gather {

template <class P>
class Accumulator {
  static constexpr Plan kPlan = P::kPlan;
  static constexpr int kSpanBytes = kKind.transposed ? kPlan.launch.box_bytes : kSlabBytes;

 public:
  float sums[P::kRowBlocks][P::kTokens / 2];

  __device__ explicit Accumulator(int warp)
      : warp_(warp),
        weights_(ptx::matrix_descriptor < kSpanBytes,
                 kKind.transposed
                     ? kSpanBytes * kSlabBytes / 2
                     : 0 > (shared_address(kPlan.weight_offset + warp / 4 * P::kConsumerRows * kSlabBytes))),
        tokens_(ptx::matrix_descriptor<kSlabBytes, 0>(shared_address(0))) {}

  // One job, in as few of wgmma's columns as hold its tokens. meanwhile() runs once in each step.
  template <int kColumns = P::kTokens, class Meanwhile>
  __device__ __forceinline__ void multiply(typename P::Ring& ring, const MoeProduct& product, int tokens,
                                           Meanwhile meanwhile) {
    if constexpr (kColumns > Config::trim) {
      if (tokens <= kColumns - Config::trim)
        return multiply<kColumns - Config::trim>(ring, product, tokens, meanwhile);
    }
    const int steps = P::steps(product);
    if constexpr (kKind.is_packed()) {
      if constexpr (kPlan.halves_tokens) {
        if (tokens <= kGroupTokens / 2) {
          sums[0][4] = sums[0][5] = sums[0][6] = sums[0][7] = 0;
          return expand_and_multiply<kGroupTokens / 2>(ring, product, meanwhile);
        }
      }
      expand_and_multiply<kColumns>(ring, product, meanwhile);
    } else if constexpr (kKind.fp8()) {
      multiply_and_promote<kColumns>(ring, steps, meanwhile);
    } else {
      multiply_in_place<kColumns>(ring, steps, meanwhile);
    }
  }

 private:
  template <int kCount>
  __device__ __forceinline__ void start_slab(float (&into)[kCount], u32 stage, int slab, int block,
                                             bool add) const {
    const u32 start = stage * kPlan.stage_bytes / 16;
#pragma unroll
    for (int byte = 0; byte < kSlabBytes; byte += kWgmmaBytes) {
      const int along_k = kKind.transposed ? byte / 2 * kSpanBytes : byte;
      const u64 a = ptx::moved_descriptor(
          weights_, start + ((slab * P::kRows + block * kWgmmaRows) * kSlabBytes + along_k) / 16);
      const u64 b = ptx::moved_descriptor(tokens_, start + (slab * P::kTokens * kSlabBytes + byte) / 16);
      if constexpr (kKind.fp8()) {
        ptx::wgmma_fp8<Dtype::kE4m3, Dtype::kE4m3>(into, a, b, add || byte > 0);
      } else {
        ptx::wgmma<kType, !kKind.transposed, true>(into, a, b, add || byte > 0);
      }
    }
  }

  template <int kColumns, class Meanwhile>
  __device__ __forceinline__ void multiply_in_place(typename P::Ring& ring, int steps, Meanwhile meanwhile) {
    int previous = 0;
    int step = 0;
#pragma unroll 1
    do {
      const int stage = ring.take();
      ptx::begin_products();
#pragma unroll
      for (int i = 0; i < Config::slabs * P::kRowBlocks; ++i) {
        const int slab = i / P::kRowBlocks;
        const int block = i % P::kRowBlocks;
        start_slab(reinterpret_cast<float(&)[kColumns / 2]>(sums[block]), stage, slab, block,
                   step > 0 || slab > 0);
      }
      ptx::commit_products();
      if constexpr (Config::blocks > 1) {
        // DRAM is the limit, and there are few stages.
        ptx::wait_for_products<0>();
        P::Ring::release(stage);
      } else {
        ptx::wait_for_products<1>();
        if (step > 0) P::Ring::release(previous);
        previous = stage;
      }
      meanwhile();
    } while (++step < steps);
    ptx::wait_for_products<0>();
    if constexpr (Config::blocks == 1) P::Ring::release(previous);
    pin_sums<kColumns>();
  }

  template <int kColumns>
  __device__ __forceinline__ void pin_sums() {
#pragma unroll
    for (int i = 0; i < P::kRowBlocks * kColumns / 2; ++i)
      ptx::pin(sums[i / (kColumns / 2)][i % (kColumns / 2)]);
  }

  template <int kColumns, class Meanwhile>
  __device__ __forceinline__ void expand_and_multiply(typename P::Ring& ring, const MoeProduct& product,
                                                      Meanwhile meanwhile) {
    const int first_strip = warp_ / 4 * (P::kConsumerRows / packed::kStripRows) + warp_ % 4;
    int step = 0;
#pragma unroll 1
    do {
      const int stage = ring.take();
      const int tiles = P::tiles_in(product, step);
#pragma unroll
      for (int tile = 0; tile < kPlan.stage_tiles; ++tile) {
        if (tile > 0 && tile >= tiles) break;
        multiply_tiles<P, kColumns>(sums, first_strip, stage, tile, step + tile > 0);
      }
      ptx::wait_for_products<0>();
      P::Ring::release(stage);
      meanwhile();
    } while (++step < P::steps(product));
    pin_sums<kColumns>();
  }

  // Each slab has scales of its own. While one consumer applies them, the other's products run. As many of
  // the tokens' as fit in registers are read once, during the first product.
  template <int kColumns>
  __device__ __forceinline__ void add_slab(int stage, int slab) {
    constexpr int kGroups = kColumns / kGroupTokens;
    constexpr int kRoom = (kPlan.free_registers - (P::kRowBlocks + 1) * kColumns / 2) / 4;
    const u32 scales = P::scales(stage, slab);
    const auto of_tokens = [&](int group) {
      return ptx::load_shared(scales + 4 * kGroupTokens * group + lane_index() % 4 * 16);
    };
    float4 held[kGroups];
#pragma unroll
    for (int block = 0; block < P::kRowBlocks; ++block) {
      float partial[kColumns / 2];
      ptx::begin_products();
      start_slab(partial, stage, slab, block, false);
      ptx::commit_products();
      const u32 row = warp_ / 4 * P::kConsumerRows + block * kWgmmaRows + warp_ % 4 * 16;
      const float of_weights = ptx::load_shared_float(scales + 4 * (P::kTokens + row / kScaleRows));
#pragma unroll
      for (int group = 0; block == 0 && group < kGroups && group < kRoom; ++group)
        held[group] = of_tokens(group);
      ptx::wait_for_products<0>();
#pragma unroll
      for (float& sum : partial) ptx::pin(sum);
#pragma unroll
      for (int group = 0; group < kGroups; ++group) {
        const float4 four = group < kRoom ? held[group] : of_tokens(group);
        const float both[] = {four.x * of_weights, four.y * of_weights, four.z * of_weights,
                              four.w * of_weights};
#pragma unroll
        for (int i = 0; i < 8; ++i) {
          float& sum = sums[block][8 * group + i];
          sum = fmaf(partial[8 * group + i], both[i / 4 * 2 + i % 2], sum);
        }
      }
    }
  }

  template <int kColumns, class Meanwhile>
  __device__ __forceinline__ void multiply_and_promote(typename P::Ring& ring, int steps,
                                                       Meanwhile meanwhile) {
#pragma unroll
    for (int i = 0; i < P::kRowBlocks * kColumns / 2; ++i) sums[i / (kColumns / 2)][i % (kColumns / 2)] = 0;
#pragma unroll 1
    do {
      const int stage = ring.take();
#pragma unroll
      for (int slab = 0; slab < Config::slabs; ++slab) add_slab<kColumns>(stage, slab);
      __syncwarp();
      P::Ring::release(stage);
      meanwhile();
    } while (--steps > 0);
  }

  u32 warp_;
  u64 weights_;
  u64 tokens_;
};

}  // namespace tilehound::gather
