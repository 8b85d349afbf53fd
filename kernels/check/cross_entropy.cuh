// The referee's kernels for cross-entropy. Every element is compared with FP64.
#pragma once

#include "check/elements.cuh"
#include "cross_entropy/launch.h"

namespace tilehound::check {

// If `varied`, some rows are ignored, some labels are no class or the last, and the weights are 0, 1, 2...
extern "C" __global__ void write_labels(CrossEntropyParams call, u32 seed, bool varied) {
  for (u64 row = thread_index(); row < call.rows; row += thread_count()) {
    const i64 special[] = {call.classes - 1, call.ignored, call.classes, -1};
    const_cast<i64*>(call.labels)[row] =
        varied && row % 8 >= 4 ? special[row % 4] : hash(seed, row) % call.classes;
    if (call.weights != nullptr) const_cast<float*>(call.weights)[row] = row % 7;
  }
}

template <class Join>
__device__ double across_block(double value, Join join) {
  __shared__ double values[kThreads];
  __syncthreads();
  values[threadIdx.x] = value;
  __syncthreads();
  value = values[0];
  for (int i = 1; i < kThreads; ++i) value = join(value, values[i]);
  return value;
}

// A block for each row. `logits` are what the call's were before it ran. The losses are tagged with the top
// bit.
extern "C" __global__ void compare_losses(CrossEntropyParams call, Dtype type, const void* logits,
                                          Findings* findings) {
  const i64 row = blockIdx.x * call.stride, label = call.labels[blockIdx.x];
  double max = -1e300, sum = 0;
  for (int i = threadIdx.x; i < call.classes; i += kThreads)
    max = fmax(max, double(load(type, logits, row + i)));
  max = across_block(max, [](double a, double b) { return fmax(a, b); });
  for (int i = threadIdx.x; i < call.classes; i += kThreads) sum += exp(load(type, logits, row + i) - max);
  sum = across_block(sum, [](double a, double b) { return a + b; });

  const bool ignored = label == call.ignored, is_class = label >= 0 && label < call.classes;
  const auto compare = [&](Tally& tally, i64 index, float found, double expected, double tolerance) {
    const bool right = ignored ? found == 0 : is_class ? fabs(found - expected) <= tolerance : isnan(found);
    if (!right) tally.add(index, ignored ? 0 : expected, tolerance);
  };
  Tally losses(Dtype::kF32, call.losses, u64{1} << 63), gradients(type, call.gradients);
  const double loss = max + log(sum) - load(type, logits, row + (is_class ? label : 0));
  if (threadIdx.x == 0) compare(losses, blockIdx.x, call.losses[blockIdx.x], loss, 0x1p-16 + 0x1p-21 * loss);
  const double weight = call.scale * (call.weights == nullptr ? 1 : call.weights[blockIdx.x]);
  for (int i = threadIdx.x; i < call.classes && call.gradients != nullptr; i += kThreads) {
    const double share = exp(load(type, logits, row + i) - max) / sum,
                 expected = (share - (i == label)) * weight;
    const double rounding =
        type == Dtype::kBf16 ? 0x1p-8 * fabs(expected) + 0x1p-110 : 0x1p-11 * fabs(expected) + 0x1p-25;
    compare(gradients, row + i, load(type, call.gradients, row + i), expected,
            rounding + 0x1p-15 * share * weight);
  }
  losses.report(findings);
  gradients.report(findings);
}

}  // namespace tilehound::check
