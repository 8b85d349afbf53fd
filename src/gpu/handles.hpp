// Owners of driver objects. All are movable, and all but Context act on the calling thread's current context.
#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <string_view>

#include "gpu/driver.hpp"

namespace tilehound::gpu {

struct Release {
  void operator()(CUstream stream) const;
  void operator()(CUevent event) const;
  void operator()(CUmodule module) const;
  void operator()(CUgraph graph) const;
  void operator()(CUgraphExec graph) const;
  void operator()(std::byte* device_memory) const;
};

using Stream = std::unique_ptr<CUstream_st, Release>;
using Event = std::unique_ptr<CUevent_st, Release>;
using Module = std::unique_ptr<CUmod_st, Release>;
using Graph = std::unique_ptr<CUgraphExec_st, Release>;
using Memory = std::unique_ptr<std::byte, Release>;

// Throws Cause::kUnavailable if there is no such GPU.
CUdevice device_handle(int ordinal);

// Holds a GPU's primary context, the one that the CUDA runtime and PyTorch use.
class Context {
 public:
  explicit Context(int ordinal);
  CUcontext get() const { return context_.get(); }
  void make_current() const;

 private:
  std::shared_ptr<CUctx_st> context_;
};

// Makes a context current for a scope, and leaves the thread as it found it.
class InsideContext {
 public:
  explicit InsideContext(CUcontext context) {
    CUcontext current = nullptr;
    driver().cuCtxGetCurrent(&current);
    // If this fails, so does the work inside, with a better message.
    pushed_ = current != context && driver().cuCtxPushCurrent(context) == CUDA_SUCCESS;
  }
  InsideContext(const InsideContext&) = delete;
  InsideContext& operator=(const InsideContext&) = delete;
  ~InsideContext() {
    CUcontext popped = nullptr;
    if (pushed_) driver().cuCtxPopCurrent(&popped);
  }

 private:
  bool pushed_ = false;
};

// Lets this thread make calls that the driver otherwise refuses while a stream is being captured.
class RelaxedCapture {
 public:
  RelaxedCapture() { driver().cuThreadExchangeStreamCaptureMode(&mode_); }
  RelaxedCapture(const RelaxedCapture&) = delete;
  RelaxedCapture& operator=(const RelaxedCapture&) = delete;
  ~RelaxedCapture() { driver().cuThreadExchangeStreamCaptureMode(&mode_); }

 private:
  CUstreamCaptureMode mode_ = CU_STREAM_CAPTURE_MODE_RELAXED;
};

Stream make_stream();  // Non-blocking.
Event make_event();
Memory allocate(size_t bytes);

// Safe while a stream is being captured. Throws Cause::kUnavailable if the driver cannot run such code.
Module load_module(std::string_view cubin);
CUfunction function(const Module& module, const char* name);

// The work that `enqueue` puts on `stream`, ready to launch. The capture ends even if `enqueue` throws.
Graph capture(CUstream stream, const std::function<void()>& enqueue);

inline CUdeviceptr address(const void* device_pointer) {
  return reinterpret_cast<CUdeviceptr>(device_pointer);
}

// An ordinary launch on a one-dimensional grid. The arguments' types must be exactly the kernel's.
template <class... Args>
void launch(CUfunction kernel, unsigned blocks, unsigned threads, CUstream stream, Args... arguments) {
  void* pointers[] = {&arguments..., nullptr};
  check(driver().cuLaunchKernel(kernel, blocks, 1, 1, threads, 1, 1, 0, stream, pointers, nullptr),
        "launching a kernel");
}

}  // namespace tilehound::gpu
