// What the example needs beside its operation: GPU memory, random values, and a clock that times as
// tilehound's referee does.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <functional>
#include <string>
#include <vector>

#include "check/workbench.cuh"
#include "gpu/handles.hpp"

namespace example {

namespace th = tilehound;
using th::gpu::check;

constexpr int kThreads = th::check::kThreads;

// Memory lasts until the program ends. Its bytes start as 0xff, which is NaN in every type.
template <class T = char>
T* allocate(size_t count) {
  void* memory = nullptr;
  if (count == 0) return nullptr;
  check(cudaMalloc(&memory, count * sizeof(T)), "allocating GPU memory");
  check(cudaMemset(memory, 0xff, count * sizeof(T)), "filling GPU memory");
  return static_cast<T*>(memory);
}

template <class T>
T* upload(const std::vector<T>& values) {
  T* copy = allocate<T>(values.size());
  if (copy != nullptr)
    check(cudaMemcpy(copy, values.data(), values.size() * sizeof(T), cudaMemcpyDefault),
          "copying to the GPU");
  return copy;
}

template <class T>
std::vector<T> download(const T* values, size_t count) {
  std::vector<T> copy(count);
  check(cudaGetLastError(), "launching a kernel");
  check(cudaMemcpy(copy.data(), values, count * sizeof(T), cudaMemcpyDefault), "running on the GPU");
  return copy;
}

// Null if there are no elements.
inline void* random_array(th::Dtype type, size_t elements, float mean = 0, float deviation = 1) {
  static th::u32 seed = 0;
  void* array = allocate(elements * th::size_of(type));
  th::check::fill_normal<<<1024, kThreads>>>({.first = array,
                                              .elements = elements,
                                              .type = type,
                                              .seed = th::check::mix(++seed),
                                              .mean = mean,
                                              .deviation = deviation});
  return array;
}

// How far a value may move when it is rounded to `type`.
inline double rounding_error(th::Dtype type, double value) {
  const double half_ulp = type == th::Dtype::kF16 ? 0x1p-11 : type == th::Dtype::kBf16 ? 0x1p-8 : 0x1p-24;
  return half_ulp * std::abs(value) + 0x1p-25;
}

// Counts, and prints the first of, the values that are not as expected.
class Verdict {
 public:
  void compare(const std::string& what, double found, double expected, double tolerance) {
    ++compared_;
    if (std::abs(found - expected) <= tolerance || wrong_++ > 0) return;
    std::printf("%s is %g instead of %g +- %g\n", what.c_str(), found, expected, tolerance);
  }

  bool report() const {
    const bool right = compared_ > 0 && wrong_ == 0;
    std::printf("%s: %d of %d sampled elements differ from an FP64 reference\n", right ? "right" : "WRONG",
                wrong_, compared_);
    return right;
  }

 private:
  int compared_ = 0;
  int wrong_ = 0;
};

// One call's median time in µs. L2 is flushed, and then a graph makes `calls` calls, each on other operands.
// If `mixed`, a small ordinary kernel runs before each, and its own time is subtracted.
inline double time_us(bool mixed, int calls, cudaStream_t stream, const std::function<void(int)>& call) {
  constexpr int kRounds = 15;
  constexpr int kSpacerBlocks = 16;
  const th::gpu::Device device = th::gpu::current_device({});
  const size_t flushed = 2 * device.l2_bytes / sizeof(uint4);
  uint4* zeros = upload(std::vector<uint4>(flushed));
  float* spacers = upload(std::vector<float>(kSpacerBlocks * kThreads));

  const auto capture = [&](bool with_calls) {
    cudaGraph_t graph = nullptr;
    cudaGraphExec_t ready = nullptr;
    check(cudaStreamBeginCapture(stream, cudaStreamCaptureModeRelaxed), "capturing a graph");
    for (int i = 0; i < calls; ++i) {
      if (mixed) th::check::spacer<<<kSpacerBlocks, kThreads, 0, stream>>>(spacers);
      if (with_calls) call(i);
    }
    check(cudaStreamEndCapture(stream, &graph), "capturing a graph");
    check(cudaGraphInstantiate(&ready, graph), "preparing a graph");
    return ready;
  };
  const auto median_us = [&](cudaGraphExec_t graph) {
    cudaEvent_t events[kRounds][2];
    for (auto& pair : events) {
      for (cudaEvent_t& event : pair) check(cudaEventCreate(&event), "making an event");
    }
    for (const auto& [start, end] : events) {
      th::check::flush_l2<<<8 * device.sms, kThreads, 0, stream>>>(zeros, flushed);
      check(cudaEventRecord(start, stream), "starting the clock");
      check(cudaGraphLaunch(graph, stream), "launching a graph");
      check(cudaEventRecord(end, stream), "stopping the clock");
    }
    check(cudaStreamSynchronize(stream), "running on the GPU");
    float times[kRounds];
    for (int i = 0; i < kRounds; ++i)
      check(cudaEventElapsedTime(&times[i], events[i][0], events[i][1]), "reading the clock");
    std::sort(times, times + kRounds);
    return 1e3 * times[kRounds / 2] / calls;
  };
  return median_us(capture(true)) - (mixed ? median_us(capture(false)) : 0);
}

// `tuned_us` is 0 if unknown.
inline void report_time(const std::string& mode, int calls, double tuned_us, cudaStream_t stream,
                        const std::function<void(int)>& call) {
  const double us = time_us(mode == "mixed", calls, stream, call);
  std::printf("%.2f us a call, mode %s", us, mode.c_str());
  if (tuned_us > 0) std::printf("; %.2f us when it was tuned (%+.1f%%)", tuned_us, 100 * (us / tuned_us - 1));
  std::printf("\n");
}

inline int exit_status(bool (*run)()) {
  try {
    return run() ? 0 : 1;
  } catch (const std::exception& error) {
    std::fprintf(stderr, "%s\n", error.what());
    return 1;
  }
}

}  // namespace example
