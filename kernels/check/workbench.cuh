// The kernels behind Workbench.
#pragma once

#include "check/elements.cuh"
#include "ptx/grid.cuh"
#include "ptx/timer.cuh"

namespace tilehound::check {

// The deadline covers a host that cannot open the gate: its queue is full, or launches are synchronous.
extern "C" __global__ void wait_for_host(const volatile u32* gate, u32 ticket) {
  constexpr u64 kDeadlineNs = 3'000'000;
  const u64 start = ptx::nanoseconds();
  while (static_cast<int>(*gate - ticket) < 0 && ptx::nanoseconds() - start < kDeadlineNs) {
  }
}

// `zeros` holds what its name says. The store never happens, but keeps the loads alive.
extern "C" __global__ void flush_l2(uint4* zeros, u64 count) {
  u32 seen = 0;
  for (u64 i = thread_index(); i < count; i += thread_count()) {
    const uint4 value = zeros[i];
    seen |= value.x | value.y | value.z | value.w;
  }
  if (seen != 0) zeros[0].x = 0;
}

extern "C" __global__ void spacer(float* values) { values[thread_index()] += 1.0F; }

// Box and Muller's transform, on two 16-bit uniforms. Values stay within 4.9.
__device__ inline float2 normal_pair(u32 bits) {
  const float radius = __fsqrt_rn(fmaxf(-2.0F * __logf(((bits >> 16) + 0.5F) * 0x1p-16F), 0.0F));
  const float angle = ((bits & 0xffff) - 32767.5F) * (3.14159265F * 0x1p-15F);
  return make_float2(radius * __cosf(angle), radius * __sinf(angle));
}

extern "C" __global__ void fill_normal(NormalFill fill) {
  const u64 pairs = ceil_div<u64>(fill.elements, 2);
  for (u64 copy = 0; copy < fill.copies; ++copy) {
    void* array = static_cast<char*>(fill.first) + copy * fill.copy_stride;
    for (u64 pair = thread_index(); pair < pairs; pair += thread_count()) {
      const float2 values = normal_pair(hash(fill.seed, copy * pairs + pair));
      store(fill.type, array, 2 * pair, fill.mean + fill.deviation * values.x);
      if (2 * pair + 1 < fill.elements)
        store(fill.type, array, 2 * pair + 1, fill.mean + fill.deviation * values.y);
    }
  }
}

// An odd weight that depends on the place: any change to one word changes the sum.
__device__ inline u64 weighted(u64 word, u64 place) {
  return word * ((2 * place + 1) * 0x9e3779b97f4a7c15ULL);
}

__device__ inline u64 own_checksum(Span span) {
  u64 sum = 0;
  if ((reinterpret_cast<u64>(span.begin) | span.bytes) % sizeof(uint4) == 0) {
    for (u64 i = thread_index(); i < span.bytes / sizeof(uint4); i += thread_count()) {
      const uint4 words = static_cast<const uint4*>(span.begin)[i];
      sum += weighted(words.x, 4 * i) + weighted(words.y, 4 * i + 1) + weighted(words.z, 4 * i + 2) +
             weighted(words.w, 4 * i + 3);
    }
  } else {
    for (u64 i = thread_index(); i < span.bytes / sizeof(u16); i += thread_count()) {
      sum += weighted(static_cast<const u16*>(span.begin)[i], i);
    }
  }
  return sum;
}

extern "C" __global__ void add_checksums(Spans spans, u64* sums) {
#pragma unroll
  for (int i = 0; i < kMaxSpans; ++i) {
    u64 sum = own_checksum(spans.span[i]);
    for (int lanes = 16; lanes > 0; lanes /= 2) sum += __shfl_xor_sync(0xffffffff, sum, lanes);
    if (threadIdx.x % 32 == 0 && sum != 0) atomicAdd(&sums[i], sum);
  }
}

// These two go before and after a call. The first lets the call start, and ends much later. The second starts
// as soon as the call lets it, and like many a library's kernel, relies at once on all that went before the
// call.
extern "C" __global__ void end_late(Findings* findings) {
  constexpr u64 kDelayNs = 50'000;
  ptx::let_next_kernel_start();
  for (const u64 start = ptx::nanoseconds(); ptx::nanoseconds() - start < kDelayNs;) {
  }
  findings->index = 1;
}

extern "C" __global__ void rely_on_earlier_kernels(Findings* findings) {
  if (__ldcv(&findings->index) == 0) findings->wrong = 1;
  ptx::wait_for_previous_kernel();
}

}  // namespace tilehound::check
