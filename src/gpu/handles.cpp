#include "gpu/handles.hpp"

#include <algorithm>

#include "base/error.hpp"

namespace tilehound::gpu {
// Releasing fails only in a context that a fault has already ruined, where nothing is left to do.
void Release::operator()(CUstream stream) const { driver().cuStreamDestroy(stream); }
void Release::operator()(CUevent event) const { driver().cuEventDestroy(event); }
void Release::operator()(CUgraph graph) const { driver().cuGraphDestroy(graph); }
void Release::operator()(CUgraphExec graph) const { driver().cuGraphExecDestroy(graph); }
void Release::operator()(std::byte* device_memory) const { driver().cuMemFree(address(device_memory)); }
void Release::operator()(CUmodule module) const {
  const RelaxedCapture relaxed;
  driver().cuModuleUnload(module);
}

CUdevice device_handle(int ordinal) {
  int count = 0;
  check(driver().cuDeviceGetCount(&count), "counting GPUs");
  if (ordinal < 0 || ordinal >= count) {
    fail(Cause::kUnavailable, "there is no GPU {}: the driver sees {}, numbered from 0", ordinal, count);
  }
  CUdevice device = 0;
  check(driver().cuDeviceGet(&device, ordinal), "opening the GPU");
  return device;
}

Context::Context(int ordinal) {
  const CUdevice device = device_handle(ordinal);
  CUcontext context = nullptr;
  check(driver().cuDevicePrimaryCtxRetain(&context, device), "creating the GPU's context");
  context_.reset(context, [device](CUcontext) { driver().cuDevicePrimaryCtxRelease(device); });
}

void Context::make_current() const { check(driver().cuCtxSetCurrent(get()), "entering the GPU's context"); }

Stream make_stream() {
  CUstream stream = nullptr;
  check(driver().cuStreamCreate(&stream, CU_STREAM_NON_BLOCKING), "creating a stream");
  return Stream(stream);
}

Event make_event() {
  CUevent event = nullptr;
  check(driver().cuEventCreate(&event, CU_EVENT_DEFAULT), "creating an event");
  return Event(event);
}

Memory allocate(size_t bytes) {
  CUdeviceptr memory = 0;
  // The driver refuses a size of 0, which empty matrices have.
  const CUresult result = driver().cuMemAlloc(&memory, std::max<size_t>(bytes, 1));
  if (result != CUDA_SUCCESS) {
    throw_driver_error(result, formatted("allocating {} bytes on the GPU", bytes).c_str());
  }
  return Memory(reinterpret_cast<std::byte*>(memory));
}

Module load_module(std::string_view cubin) {
  const RelaxedCapture relaxed;
  CUmodule module = nullptr;
  const CUresult result = driver().cuModuleLoadData(&module, cubin.data());
  if (result == CUDA_ERROR_INVALID_IMAGE || result == CUDA_ERROR_NO_BINARY_FOR_GPU) {
    fail(Cause::kUnavailable,
         "driver {} cannot load the kernel, which may come from a newer NVRTC; run `tilehound doctor`",
         driver_version());
  }
  check(result, "loading a kernel");
  return Module(module);
}

CUfunction function(const Module& module, const char* name) {
  const RelaxedCapture relaxed;  // With lazy loading, this is when the code goes to the GPU.
  CUfunction kernel = nullptr;
  const CUresult result = driver().cuModuleGetFunction(&kernel, module.get(), name);
  if (result != CUDA_SUCCESS) throw_driver_error(result, formatted("finding the kernel {}", name).c_str());
  return kernel;
}

Graph capture(CUstream stream, const std::function<void()>& enqueue) {
  using RecordedGraph = std::unique_ptr<CUgraph_st, Release>;
  check(driver().cuStreamBeginCapture(stream, CU_STREAM_CAPTURE_MODE_THREAD_LOCAL), "starting a capture");
  CUgraph raw = nullptr;
  try {
    enqueue();
  } catch (...) {
    driver().cuStreamEndCapture(stream, &raw);
    const RecordedGraph abandoned(raw);
    throw;
  }
  check(driver().cuStreamEndCapture(stream, &raw), "ending a capture");
  const RecordedGraph recorded(raw);

  CUgraphExec executable = nullptr;
  check(driver().cuGraphInstantiateWithFlags(&executable, recorded.get(), 0), "instantiating a graph");
  Graph graph(executable);
  // Otherwise the first launch would do this, and take longer than the rest.
  check(driver().cuGraphUpload(executable, stream), "uploading a graph");
  return graph;
}

}  // namespace tilehound::gpu
