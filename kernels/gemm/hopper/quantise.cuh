// Dynamic scales: A comes in 16 bits, and is quantised by blocks. With up to 8 tokens every block does that
// for itself, on A's way into a stage. With more, a prepass does it once.
#pragma once

#include "gemm/hopper/scales.cuh"
#include "ptx/global.cuh"
#include "ptx/quantise.cuh"
#include "ptx/shared_words.cuh"

namespace tilehound::hopper {

// A warp takes 8 rows of a slab at a time, and each lane of a quad every fourth run of 8 elements in one.
class QuarterOfBlock {
  static constexpr Dtype kType = Config::kind.out;
  static constexpr int kRuns = 4;

 public:
  // Zeros, unless `wanted`.
  __device__ __forceinline__ void load(bool wanted, const u16* block) {
#pragma unroll
    for (int i = 0; i < 4 * kRuns; ++i) pairs_[i] = 0;
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
      if (wanted) ptx::load_global<16>(&pairs_[4 * run], block + place_of_run(run));
    }
  }

  // The same by way of a lane's own places in a buffer.
  static __device__ __forceinline__ void copy(bool wanted, const u16* block, u32 buffer) {
#pragma unroll
    for (int run = 0; run < kRuns; ++run)
      ptx::copy_async_if<16>(wanted, buffer + 16 * (32 * run + lane_index()), block + place_of_run(run));
    ptx::commit_copies();
  }

  __device__ __forceinline__ void read(u32 buffer) {
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
      const float4 words = ptx::load_shared(buffer + 16 * (32 * run + lane_index()));
      const float all[] = {words.x, words.y, words.z, words.w};
#pragma unroll
      for (int i = 0; i < 4; ++i) pairs_[4 * run + i] = __float_as_uint(all[i]);
    }
  }

  // Calls store(place in the block, 8 bytes) for each run, and returns the scale.
  template <class Store>
  __device__ __forceinline__ float quantise(Store store) const {
    u32 both = ptx::larger_magnitudes<kType>(pairs_[0], pairs_[1]);
#pragma unroll
    for (int i = 2; i < 4 * kRuns; i += 2)
      both = ptx::larger_magnitudes<kType>(both, ptx::larger_magnitudes<kType>(pairs_[i], pairs_[i + 1]));
#pragma unroll
    for (int other = 1; other < 4; other *= 2)
      both = ptx::larger_magnitudes<kType>(both, __shfl_xor_sync(~0U, both, other));
    const float largest = fmaxf(fmaxf(fabsf(half(both, 0)), fabsf(half(both, 1))), 1e-20F);
    const float factor = 448 / largest;
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
      float values[2][4];
#pragma unroll
      for (int i = 0; i < 8; ++i) values[i / 4][i % 4] = factor * half(pairs_[4 * run + i / 2], i % 2);
      const u32 bytes[] = {ptx::narrow_e4m3(values[0]), ptx::narrow_e4m3(values[1])};
      store(place_of_run(run), bytes);
    }
    return largest / 448;
  }

 private:
  static __device__ u32 place_of_run(int run) { return 8 * (4 * run + lane_index() % 4); }

  static __device__ __forceinline__ float half(u32 pair, int which) {
    if (kType == Dtype::kBf16) return __uint_as_float(which == 0 ? pair << 16 : pair & 0xffff0000);
    return ptx::widen<Dtype::kF16>(pair >> 16 * which);
  }

  u32 pairs_[4 * kRuns];
};

// The role of the warp of one slab of each stage. It copies A far ahead of the ring, because even a load from
// L2 queues behind those of the weights.
class Quantiser {
 public:
  __device__ Quantiser(const GemmParams& params, const GemmMaps&, const Job& job)
      : row_(static_cast<const u16*>(params.a) + job.batch * params.stride_a +
             (job.m + own_row()) * params.lda),
        next_k_(job.first_step * kLaunch.tile_k + own_slab() * kScaleBlock),
        end_of_k_(min(params.k, (job.first_step + job.steps) * kLaunch.tile_k)) {
    if (job.m + own_row() >= (Config::kind.grouped ? job.group_end : params.m)) end_of_k_ = 0;
  }

  static __device__ void prefetch_maps(const GemmMaps&) {}
  __device__ void prepare() {}

  // Steps come in order.
  __device__ __forceinline__ void fill(const Pipeline& pipeline, int) {
    if (!started_) {
      ptx::wait_for_all_copies();  // The previous job's last ones, of zeros.
#pragma unroll 1
      for (int i = 0; i < kPiecesInFlight; ++i) copy_next();
      started_ = true;
    }
    ptx::wait_for_copies<kPiecesInFlight - 1>();
    QuarterOfBlock quarter;
    quarter.read(buffer());
    pipeline.wait_until_empty();
    const u32 start = pipeline.stage_address() + (own_slab() * kPieceRows + own_row()) * kSlabBytes;
    const u32 scale = __float_as_uint(quarter.quantise([&](u32 place, const u32(&bytes)[2]) {
      ptx::store_shared_words<2>(true, start + (place ^ own_row() * 16), bytes);
    }));
    ptx::store_shared_words<1>(lane_index() % 4 == 0,
                               scales_of_a(pipeline.stage(), own_slab()) + 4 * own_row(), &scale);
    ptx::fence_for_async_reads();
    ptx::arrive(pipeline.full_barrier());
    copy_next();
  }

 private:
  // The first is the warp that would have been A's producer, and the others follow B's and the scales'.
  static __device__ int own_slab() { return max(0, int(threadIdx.x / 32) - kConsumerWarps - kProducerWarps); }
  static __device__ int own_row() { return lane_index() / 4; }

  __device__ u32 buffer() const {
    return shared_address(kPlan.unquantised_offset +
                          (own_slab() * kPiecesInFlight + buffer_) * kUnquantisedBytes);
  }

  __device__ __forceinline__ void copy_next() {
    QuarterOfBlock::copy(next_k_ < end_of_k_, row_ + next_k_, buffer());
    buffer_ = buffer_ + 1 == kPiecesInFlight ? 0 : buffer_ + 1;
    next_k_ += kLaunch.tile_k;
  }

  const u16* row_;
  int next_k_;  // To be copied.
  int end_of_k_;
  int buffer_ = 0;
  bool started_ = false;
};

// A warp's piece of the prepass.
__device__ __forceinline__ void quantise_piece(const GemmParams& from, const GemmParams& to, u32 piece) {
  const u32 blocks = from.k / kScaleBlock;
  const u32 in_matrix = ceil_div(from.m, kPieceRows) * blocks;
  const u32 matrix = piece / in_matrix;
  const int row = piece % in_matrix / blocks * kPieceRows + lane_index() / 4;
  const u32 block = piece % blocks;
  const bool inside = row < from.m && matrix < (Config::kind.grouped ? 1 : from.batch);
  const auto index_in = [&](const GemmParams& call) {
    return matrix * call.stride_a + row * call.lda + block * kScaleBlock;
  };

  QuarterOfBlock quarter;
  quarter.load(inside, static_cast<const u16*>(from.a) + index_in(from));
  char* const target = static_cast<char*>(const_cast<void*>(to.a)) + index_in(to);
  const float scale = quarter.quantise([&](u32 place, const u32(&bytes)[2]) {
    if (inside) *reinterpret_cast<uint2*>(target + place) = {bytes[0], bytes[1]};
  });
  const Scales& scales = to.a_scales;
  if (inside && lane_index() % 4 == 0)
    const_cast<float*>(scales.data)[matrix * scales.batch_stride + block * scales.block_stride + row] = scale;
}

}  // namespace tilehound::hopper
