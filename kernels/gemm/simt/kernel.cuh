// The GEMM on CUDA cores, for sm_80 and later: exact in fp32, whatever the inputs' type and alignment.
//
// Its knobs reach from the textbook's first kernel, where a thread computes one element
// straight from global memory, to a pipeline that leaves little but FFMA in its main loop.
#pragma once

#include "gemm/simt/loader.cuh"
#include "gemm/simt/store.cuh"
#include "ptx/grid.cuh"

namespace tilehound::simt {

static_assert(contradiction(Config{}, Config::kind) == nullptr, "see contradiction() in plan.h");
static_assert(!Config::pdl || Config::compute >= 90, "`pdl` needs sm_90 or later");

constexpr int kSlices = Config::tile_k / Slice::kDepth;
constexpr bool kUnrolled = Config::unroll;  // In a pragma, nvcc takes no qualified name.

__device__ __forceinline__ void follow_previous_kernel() {
  if constexpr (Config::pdl) {
    ptx::wait_for_previous_kernel();
    ptx::let_next_kernel_start();
  }
}

// A thread's rows of A or columns of B, read where they lie. Past the edge it reads the last one again.
template <class Side, bool kKMajor, int kCount>
__device__ __forceinline__ void read_directly(float (&values)[kCount], const Panel& panel, int first, int k) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    const int side = min(panel.side_begin + first + Side::offset(i), panel.side_end - 1);
    values[i] = ptx::load_element<kIn>(panel.matrix, kKMajor ? side * panel.ld + k : k * panel.ld + side);
  }
}

// stages=0: no shared memory.
__device__ __forceinline__ void multiply_directly(Accumulators& acc, const Panel& a, const Panel& b) {
#pragma unroll 4
  for (int k = a.k_begin; k < a.k_end; ++k) {
    CudaCores slice;
    read_directly<CudaCores::Rows, Config::kind.a_k_major>(slice.a, a, CudaCores::row(), k);
    read_directly<CudaCores::Columns, Config::kind.b_k_major>(slice.b, b, CudaCores::column(), k);
    slice.add_to(acc);
  }
}

// Both operands' rings: what fills them, and where this thread reads them.
struct Rings {
  Loader<kPlan.a> a;
  Loader<kPlan.b> b;
  const float* own_a;
  const float* own_b;
  int stage_a = 0;
  int stage_b = 0;

  __device__ __forceinline__ Rings(const Panel& panel_a, const Panel& panel_b, float* shared)
      : a(panel_a, shared),
        b(panel_b, shared + kPlan.a.floats()),
        own_a(shared + Slice::a_start()),
        own_b(shared + kPlan.a.floats() + Slice::b_start()) {}

  __device__ __forceinline__ void fetch() {
    a.fetch();
    b.fetch();
    if constexpr (Config::async != kAsyncNone) ptx::commit_copies();
  }

  // Afterwards the next k-block is in shared memory, and every warp has read the last of the k-block before.
  __device__ __forceinline__ void await_k_block() {
    a.deposit();
    b.deposit();
    if constexpr (Config::async != kAsyncNone) ptx::wait_for_copies<Config::stages - 2>();
    __syncthreads();
  }

  // Gives cp.async its lead. Every k-block is one group of copies, so that a constant number is in flight.
  __device__ __forceinline__ void start() {
#pragma unroll 1
    for (int k_block = 2; k_block < Config::stages; ++k_block) {
      if constexpr (kPlan.a.async) a.fetch();
      if constexpr (kPlan.b.async) b.fetch();
      ptx::commit_copies();
    }
  }

  __device__ __forceinline__ void read(Slice& slice, int index) const {
    slice.read(own_a + stage_a, own_b + stage_b, index);
  }

  __device__ __forceinline__ void read_next_stage() {
    stage_a = next_stage<kPlan.a>(stage_a);
    stage_b = next_stage<kPlan.b>(stage_b);
  }
};

// stages=1: the block loads a k-block together, and then multiplies it.
__device__ __forceinline__ void multiply_unpipelined(Accumulators& acc, Rings& rings, int k_blocks) {
#pragma unroll 1
  for (int k_block = 0; k_block < k_blocks; ++k_block) {
    rings.fetch();
    rings.await_k_block();
#pragma unroll(kUnrolled ? kSlices : 2)
    for (int index = 0; index < kSlices; ++index) {
      Slice slice;
      rings.read(slice, index);
      slice.add_to(acc);
    }
    __syncthreads();
  }
}

// stages>=2: later k-blocks load while this one is multiplied. Slices are read one ahead of their products,
// across k-blocks too, so the barrier comes before a k-block's last products.
__device__ __forceinline__ void multiply_pipelined(Accumulators& acc, Rings& rings, int k_blocks) {
  Slice even;
  Slice odd;
  rings.start();
  rings.fetch();
  rings.await_k_block();
  rings.read(even, 0);
#pragma unroll 1
  for (int k_block = 0; k_block < k_blocks; ++k_block) {
    rings.fetch();
#pragma unroll(kUnrolled ? kSlices : 1)
    for (int index = 0; index < kSlices - 2; index += 2) {
      rings.read(odd, index + 1);
      even.add_to(acc);
      rings.read(even, index + 2);
      odd.add_to(acc);
    }
    rings.read(odd, kSlices - 1);
    even.add_to(acc);
    rings.await_k_block();
    rings.read_next_stage();
    rings.read(even, 0);  // After the last k-block this is stale, and unused.
    odd.add_to(acc);
  }
}

// After a work tile's last barrier no warp uses what shared memory holds, so the next may fill it at once.
template <int kStages>
__device__ __forceinline__ void gemm(const GemmParams& params, const Job& job, float* shared) {
  const int k_begin = job.first_step * Config::tile_k;
  const int k_end = min(params.k, k_begin + job.steps * Config::tile_k);
  const Panel a{static_cast<const char*>(params.a) + job.batch * params.stride_a * kElementBytes,
                params.lda,
                job.m,
                params.m,
                k_begin,
                k_end};
  const Panel b{static_cast<const char*>(params.b) + job.batch * params.stride_b * kElementBytes,
                params.ldb,
                job.n,
                params.n,
                k_begin,
                k_end};
  Accumulators acc = {};
  if constexpr (kStages == 0) {
    multiply_directly(acc, a, b);
  } else if (params.k > 0) {
    Rings rings(a, b, shared);
    if constexpr (kStages == 1) {
      multiply_unpipelined(acc, rings, job.steps);
    } else {
      multiply_pipelined(acc, rings, job.steps);
    }
  }
  store(acc, params, job);
}

extern "C" __device__ const GemmLaunch tilehound_launch = kLaunch;

extern "C" __global__ void __launch_bounds__(kPlan.threads, 1)
    tilehound_kernel(const __grid_constant__ GemmParams params) {
  extern __shared__ __align__(16) float shared[];
  follow_previous_kernel();
  Tiles::for_each_job(params.schedule, [&](const Job& job) { gemm<Config::stages>(params, job, shared); });
}

extern "C" __global__ void __launch_bounds__(kMaxThreads)
    tilehound_finish(const __grid_constant__ GemmParams params) {
  if constexpr (Tiles::kCutsTiles) {
    follow_previous_kernel();
    add_parts(params);
  }
}

}  // namespace tilehound::simt
