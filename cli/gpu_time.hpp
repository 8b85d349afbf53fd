// How much of a profiled program's GPU time goes to GEMMs.
#pragma once

#include <optional>
#include <string>

namespace tilehound::cli {

struct GpuTime {
  double all_us = 0;   // Kernels, copies and fills, added up.
  double gemm_us = 0;  // The kernels that are named as GEMMs are.
};

// Nothing unless `source` is a file with a PyTorch profiler trace that has GPU events.
std::optional<GpuTime> read_gpu_time(const std::string& source);

}  // namespace tilehound::cli
