// Launches with clusters, cooperatively, or as the dependent of the previous kernel.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>

#include "base/error.hpp"
#include "gpu/device.hpp"
#include "gpu/driver.hpp"
#include "gpu/handles.hpp"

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

  void cooperate() { add(CU_LAUNCH_ATTRIBUTE_COOPERATIVE).cooperative = 1; }

  const CUlaunchConfig* get() const { return &config_; }

 private:
  CUlaunchAttributeValue& add(CUlaunchAttributeID id) {
    attributes_.at(config_.numAttrs).id = id;
    return attributes_.at(config_.numAttrs++).value;
  }

  std::array<CUlaunchAttribute, 2> attributes_{};
  CUlaunchConfig config_;
};

// One entry point of a loaded module, with the shape of its blocks.
class Function {
 public:
  Function() = default;
  Function(const Module& module, const char* name, int threads, int shared_bytes = 0, int cluster = 1)
      : function_(function(module, name)), threads_(threads), shared_bytes_(shared_bytes), cluster_(cluster) {
    set(CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, shared_bytes);
  }

  // For a kernel that follows one with much shared memory: an SM has to drain before it changes its split
  // between that and L1.
  void keep_shared_memory_split() const {
    set(CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT, CU_SHAREDMEM_CARVEOUT_MAX_SHARED);
  }

  // How many clusters run at once on the device's SMs. Throws Cause::kUnavailable if not even one does.
  int resident_clusters(const Device& device) const {
    int resident = 0;
    check(driver().cuOccupancyMaxActiveBlocksPerMultiprocessor(&resident, function_, threads_, shared_bytes_),
          "asking how many blocks fit on an SM");
    resident = resident * device.sms / cluster_;
    if (cluster_ > 1) {
      int clusters = 0;
      const GridLaunch grid(cluster_, threads_, shared_bytes_, cluster_, false, nullptr);
      check(driver().cuOccupancyMaxActiveClusters(&clusters, function_, grid.get()),
            "asking how many clusters fit on the GPU");
      resident = std::min(resident, clusters);
    }
    if (resident == 0) fail(Cause::kUnavailable, "the kernel needs more resources than {} has", device.name);
    return resident;
  }

  void launch(int64_t clusters, bool dependent, void** arguments, CUstream stream, int rows = 1) const {
    const GridLaunch grid(clusters * cluster_, threads_, shared_bytes_, cluster_, dependent, stream, rows);
    check(driver().cuLaunchKernelEx(grid.get(), function_, arguments, nullptr), "launching a kernel");
  }

  // All blocks run at once, so they may wait for one another.
  void launch_together(int blocks, void** arguments, CUstream stream) const {
    GridLaunch grid(blocks, threads_, shared_bytes_, cluster_, false, stream);
    grid.cooperate();
    check(driver().cuLaunchKernelEx(grid.get(), function_, arguments, nullptr), "launching a kernel");
  }

 private:
  void set(CUfunction_attribute attribute, int value) const {
    check(driver().cuFuncSetAttribute(function_, attribute, value), "setting a kernel's shared memory");
  }

  CUfunction function_ = nullptr;
  int threads_ = 0;
  int shared_bytes_ = 0;
  int cluster_ = 1;
};

}  // namespace tilehound::gpu
