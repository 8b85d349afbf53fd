// The main loop for packed weights, which each warp expands from its strips into wgmma's registers.
#pragma once

#include "moe/gather/block.cuh"
#include "packed/expand.cuh"
#include "ptx/wgmma_registers.cuh"

namespace tilehound::gather {

// One column of packed tiles in a stage. Two sets of registers take turns, so that one chunk's products run
// while the next is expanded.
template <class P, int kColumns, packed::Format kFormat = kKind.format>
__device__ __forceinline__ void multiply_tiles(float (&sums)[P::kRowBlocks][P::kTokens / 2], int first_strip,
                                               int stage, int tile, bool add) {
  using Chunk = packed::Chunk<kFormat, kType>;  // Dependent, or nvcc would want it for dense weights too.
  constexpr Plan kPlan = P::kPlan;
  constexpr int kPieces = kLayout.chunks * P::kRowBlocks;
  const int start = stage * kPlan.stage_bytes;
  const char* tiles =
      in_shared<char>(start + kPlan.weight_offset + first_strip * kPlan.strip_bytes + tile * kLayout.bytes);
  const u64 tokens = ptx::matrix_descriptor<kSlabBytes, 0>(
      shared_address(start + tile * kLayout.chunks * P::kTokens * kSlabBytes));
  const auto load = [&](int piece) {
    return Chunk(tiles + piece % P::kRowBlocks * kWgmmaRows / packed::kStripRows * kPlan.strip_bytes,
                 piece / P::kRowBlocks, nullptr);
  };
  constexpr bool kLoadsAhead = P::kRowBlocks == 1;  // Higher tiles lack the registers.
  Chunk next = load(0);
#pragma unroll
  for (int piece = 0; piece < kPieces; ++piece) {
    const int slab = piece / P::kRowBlocks;
    const int block = piece % P::kRowBlocks;
    const Chunk chunk = kLoadsAhead ? next : load(piece);
    if (kLoadsAhead && piece + 1 < kPieces) next = load(piece + 1);
    u32 fragments[Chunk::kFragments][4];
#pragma unroll
    for (int i = 0; i < Chunk::kFragments; ++i) chunk.expand(i, fragments[i]);
#pragma unroll
    for (int i = 0; i < 4 * Chunk::kFragments; ++i)
      ptx::pin(reinterpret_cast<float&>(fragments[i / 4][i % 4]));
    ptx::begin_products();
#pragma unroll
    for (int i = 0; i < Chunk::kFragments; ++i) {
      ptx::wgmma_from_registers<kType, true>(
          reinterpret_cast<float(&)[kColumns / 2]>(sums[block]), fragments[i],
          ptx::moved_descriptor(tokens, (slab * P::kTokens * kSlabBytes + i * kWgmmaBytes) / 16),
          add || slab + i > 0);
    }
    ptx::commit_products();
    ptx::wait_for_products<kPieces % 2 == 0 ? 1 : 0>();
  }
}

}  // namespace tilehound::gather
