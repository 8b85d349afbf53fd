// Arrays whose type is known only at run time, so that one program checks every kind of problem.
#pragma once

#include "check/workbench.h"
#include "ptx/convert.cuh"

namespace tilehound::check {

__device__ inline u64 thread_index() { return u64{blockIdx.x} * blockDim.x + threadIdx.x; }
__device__ inline u64 thread_count() { return u64{gridDim.x} * blockDim.x; }

__device__ inline float load(Dtype type, const void* array, i64 index) {
  if (type == Dtype::kF16) return ptx::load_element<Dtype::kF16>(array, index);
  if (type == Dtype::kBf16) return ptx::load_element<Dtype::kBf16>(array, index);
  return ptx::load_element<Dtype::kF32>(array, index);
}

__device__ inline void store(Dtype type, void* array, i64 index, float value) {
  if (type == Dtype::kF16) return ptx::store_element<Dtype::kF16>(array, index, value);
  if (type == Dtype::kBf16) return ptx::store_element<Dtype::kBf16>(array, index, value);
  ptx::store_element<Dtype::kF32>(array, index, value);
}

__device__ inline float rounded(Dtype type, float value) {
  if (type == Dtype::kF16) return ptx::widen<Dtype::kF16>(ptx::narrow<Dtype::kF16>(value));
  if (type == Dtype::kBf16) return ptx::widen<Dtype::kBf16>(ptx::narrow<Dtype::kBf16>(value));
  return value;
}

// Arithmetic never yields this NaN: the GPU's own has the sign bit clear.
__device__ inline bool is_poison(Dtype type, const void* array, i64 index) {
  if (type == Dtype::kF32) return static_cast<const u32*>(array)[index] == 0xffffffffU;
  return static_cast<const u16*>(array)[index] == 0xffff;
}

// A thread's wrong elements. They are reported once, at its end, because all of them may be wrong.
class Tally {
 public:
  __device__ Tally(Dtype type, const void* output) : type_(type), output_(output) {}

  __device__ void add(i64 index, double expected, double tolerance) {
    if (wrong_++ > 0) return;
    index_ = index;
    expected_ = expected;
    tolerance_ = tolerance;
  }

  __device__ void report(Findings* findings) const {
    if (wrong_ == 0 || atomicAdd(&findings->wrong, wrong_) > 0) return;
    findings->index = index_;
    findings->found = load(type_, output_, index_);
    findings->expected = expected_;
    findings->tolerance = tolerance_;
    findings->unwritten = is_poison(type_, output_, index_);
  }

 private:
  Dtype type_;
  const void* output_;
  u64 wrong_ = 0;
  i64 index_ = 0;
  double expected_ = 0;
  double tolerance_ = 0;
};

}  // namespace tilehound::check
