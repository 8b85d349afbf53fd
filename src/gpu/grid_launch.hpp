// Launches with clusters, or as the dependent of the previous kernel.
#pragma once

#include <array>
#include <cstdint>

#include "gpu/device.hpp"
#include "gpu/driver.hpp"

namespace tilehound::gpu {

// A CUlaunchConfig with the attributes that it points to.
class GridLaunch {
 public:
  GridLaunch(int64_t blocks, int threads, int shared_bytes, int cluster, bool dependent, CUstream stream,
             int rows = 1)
      : config_{.gridDimX = static_cast<unsigned>(blocks),
                .gridDimY = static_cast<unsigned>(rows),
                .gridDimZ = 1,
                .blockDimX = static_cast<unsigned>(threads),
                .blockDimY = 1,
                .blockDimZ = 1,
                .sharedMemBytes = static_cast<unsigned>(shared_bytes),
                .hStream = stream,
                .attrs = attributes_.data()} {
    if (cluster > 1)
      add(CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION).clusterDim = {static_cast<unsigned>(cluster), 1, 1};
    if (dependent) {
      add(CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION).programmaticStreamSerializationAllowed = 1;
    }
  }
  GridLaunch(const GridLaunch&) = delete;
  GridLaunch& operator=(const GridLaunch&) = delete;

  const CUlaunchConfig* get() const { return &config_; }

 private:
  CUlaunchAttributeValue& add(CUlaunchAttributeID id) {
    attributes_.at(config_.numAttrs).id = id;
    return attributes_.at(config_.numAttrs++).value;
  }

  std::array<CUlaunchAttribute, 2> attributes_{};
  CUlaunchConfig config_;
};

// How many clusters of `size` blocks run at once. 0 if not even one does.
inline int resident_clusters(CUfunction function, int size, int threads, int shared_bytes,
                             const Device& device) {
  int resident = 0;
  if (size == 1) {
    check(driver().cuOccupancyMaxActiveBlocksPerMultiprocessor(&resident, function, threads, shared_bytes),
          "asking how many blocks fit on an SM");
    return resident * device.sms;
  }
  const GridLaunch grid(size, threads, shared_bytes, size, false, nullptr);
  check(driver().cuOccupancyMaxActiveClusters(&resident, function, grid.get()),
        "asking how many clusters fit on the GPU");
  return resident;
}

}  // namespace tilehound::gpu
