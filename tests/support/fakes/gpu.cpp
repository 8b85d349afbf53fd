// The libcuda.so.1 that support/fake_gpu.hpp describes.
#include <algorithm>
#include <cstdint>
#include <cstring>
#include <deque>
#include <span>
#include <string>
#include <utility>

#include "support/fake_gpu.hpp"

using tilehound::FakeGpu;

struct CUctx_st {
  unsigned long long id;
  unsigned sms;
};
struct CUstream_st {
  CUcontext context;
};
struct CUfunc_st {
  std::string name;
  CUcontext context;
};

namespace {

CUctx_st primary{1, FakeGpu::kSms};
CUctx_st green{2, FakeGpu::kGreenSms};
CUctx_st tiny{3, 2};
FakeGpu state{.green_context = &green, .tiny_context = &tiny};

thread_local std::array<CUcontext, 8> context_stack{};
thread_local size_t depth = 0;

CUcontext& current() { return context_stack.at(depth); }

bool is_default(CUstream stream) {
  return stream == nullptr || stream == CU_STREAM_LEGACY || stream == CU_STREAM_PER_THREAD;
}
CUcontext context_of(CUstream stream) { return is_default(stream) ? current() : stream->context; }

template <class T, class Value>
CUresult give(T* result, Value value) {
  *result = static_cast<T>(value);
  return CUDA_SUCCESS;
}

// It lasts as long as the process.
template <class T>
CUresult give_new(T** result, T object) {
  static auto& all = *new std::deque<T>;
  return give(result, &all.emplace_back(std::move(object)));
}

}  // namespace

extern "C" {

FakeGpu* fake_gpu_state() { return &state; }

CUresult cuDriverGetVersion(int* version) { return give(version, CUDA_VERSION); }
CUresult cuDeviceGetCount(int* count) { return give(count, 1); }
CUresult cuDeviceGet(CUdevice* device, int ordinal) { return give(device, ordinal); }
CUresult cuDeviceTotalMem(size_t* bytes, CUdevice) { return give(bytes, size_t{80} << 30); }

CUresult cuDeviceGetName(char* name, int length, CUdevice) {
  std::strncpy(name, "NVIDIA H100 80GB HBM3", length);
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice) {
  for (const auto& [known, answer] : {std::pair{CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, 9},
                                      {CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, FakeGpu::kSms},
                                      {CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN, 227 << 10},
                                      {CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR, 228 << 10},
                                      {CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE, 50 << 20},
                                      {CU_DEVICE_ATTRIBUTE_CLUSTER_LAUNCH, 1}}) {
    if (attribute == known) return give(value, answer);
  }
  return give(value, 0);
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice) { return give(context, &primary); }
CUresult cuDevicePrimaryCtxGetState(CUdevice, unsigned*, int* active) { return give(active, 1); }
CUresult cuCtxGetCurrent(CUcontext* context) { return give(context, current()); }
CUresult cuCtxSetCurrent(CUcontext context) { return give(&current(), context); }
CUresult cuCtxPushCurrent(CUcontext context) { return give(&context_stack.at(++depth), context); }
CUresult cuCtxPopCurrent(CUcontext* context) { return give(context, context_stack.at(depth--)); }

CUresult cuCtxGetId(CUcontext context, unsigned long long* id) {
  if (context == nullptr) context = current();
  return context == nullptr ? CUDA_ERROR_INVALID_CONTEXT : give(id, context->id);
}

#if CUDA_VERSION >= 12040
CUresult cuCtxGetDevResource(CUcontext context, CUdevResource* resource, CUdevResourceType) {
  return give(&resource->sm.smCount, context->sms);
}

CUresult cuStreamGetGreenCtx(CUstream stream, CUgreenCtx* result) {
  return give(result,
              reinterpret_cast<CUgreenCtx>(context_of(stream) == &primary ? nullptr : context_of(stream)));
}

CUresult cuCtxFromGreenCtx(CUcontext* context, CUgreenCtx from) {
  return give(context, reinterpret_cast<CUcontext>(from));
}
#endif

CUresult cuStreamCreate(CUstream* stream, unsigned) { return give_new(stream, {current()}); }

CUresult cuStreamGetCtx(CUstream stream, CUcontext* context) {
  if (!is_default(stream) && stream->context != &primary && state.green_stream_query != CUDA_SUCCESS)
    return state.green_stream_query;
  return context_of(stream) == nullptr ? CUDA_ERROR_INVALID_CONTEXT : give(context, context_of(stream));
}

// cuda.h would name a later version.
CUresult elapsed_time(float* milliseconds, CUevent, CUevent) __asm__("cuEventElapsedTime");
CUresult elapsed_time(float* milliseconds, CUevent, CUevent) { return give(milliseconds, 1); }

CUresult cuMemGetInfo(size_t* free, size_t* /*total*/) { return cuDeviceTotalMem(free, 0); }

CUresult cuMemAlloc(CUdeviceptr* memory, size_t bytes) {
  static CUdeviceptr end = CUdeviceptr{1} << 32;
  return give(memory, std::exchange(end, end + (bytes + 511) / 512 * 512));
}

CUresult cuMemHostAlloc(void** memory, size_t bytes, unsigned) { return give(memory, new std::byte[bytes]); }

CUresult cuMemFreeHost(void* memory) {
  delete[] static_cast<std::byte*>(memory);
  return CUDA_SUCCESS;
}

CUresult cuMemcpyDtoH(void* host, CUdeviceptr, size_t bytes) {
  std::memset(host, 0, bytes);
  return CUDA_SUCCESS;
}

// A module is its context, and has a kernel of every name.
CUresult cuModuleLoadData(CUmodule* module, const void*) {
  if (current() == nullptr) return CUDA_ERROR_INVALID_CONTEXT;
  *module = reinterpret_cast<CUmodule>(current());
  return state.loading;
}

CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char* name) {
  return give_new(function, {name, reinterpret_cast<CUcontext>(module)});
}

CUresult cuOccupancyMaxActiveBlocksPerMultiprocessor(int* blocks, CUfunction, int, size_t) {
  return give(blocks, 1);
}

CUresult cuOccupancyMaxActiveClusters(int* clusters, CUfunction, const CUlaunchConfig* config) {
  return give(clusters, current()->sms / config->attrs[0].value.clusterDim.x);
}

// With the limits that the driver documents.
CUresult cuTensorMapEncodeTiled(CUtensorMap* map, CUtensorMapDataType, cuuint32_t rank, void* address,
                                const cuuint64_t* sizes, const cuuint64_t* strides, const cuuint32_t* box,
                                const cuuint32_t*, CUtensorMapInterleave, CUtensorMapSwizzle,
                                CUtensorMapL2promotion, CUtensorMapFloatOOBfill) {
  for (cuuint32_t i = 0; i < rank; ++i) {
    const bool stride_fits = i == 0 || (strides[i - 1] % 16 == 0 && strides[i - 1] < uint64_t{1} << 40);
    if (!stride_fits || sizes[i] < 1 || sizes[i] > uint64_t{1} << 32 || box[i] < 1 || box[i] > 256)
      return CUDA_ERROR_INVALID_VALUE;
  }
  *map = {};
  return cuTensorMapReplaceAddress(map, address);
}

CUresult cuTensorMapReplaceAddress(CUtensorMap* map, void* address) {
  const auto bits = reinterpret_cast<uintptr_t>(address);
  return bits % 16 != 0 ? CUDA_ERROR_INVALID_VALUE : give(map->opaque, bits);
}

CUresult cuLaunchKernelEx(const CUlaunchConfig* config, CUfunction function, void** arguments, void**) {
  if (config->gridDimX == 0 || config->gridDimY == 0 || config->gridDimY > 65535)
    return CUDA_ERROR_INVALID_VALUE;
  if (state.launched++ >= state.launches.size()) return CUDA_SUCCESS;
  FakeGpu::Launch& launch = state.launches.at(state.launched - 1);
  launch = {function->name, function->context, context_of(config->hStream), config->gridDimX};
  launch.dependent =
      std::ranges::count(std::span(config->attrs, config->numAttrs),
                         CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION, &CUlaunchAttribute::id) > 0;
  std::memcpy(launch.argument.data(), arguments[0], state.argument_bytes);
  return CUDA_SUCCESS;
}

}  // extern "C"
