#include "ops/attention/kernel.hpp"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <numbers>

#include "base/error.hpp"
#include "gpu/grid_launch.hpp"
#include "ops/attention/schedule.hpp"

namespace tilehound::attention {
namespace {

constexpr i64 kElementBytes = 2;
// kRaggedEnd times this is a multiple of 2^64.
constexpr i64 kTokenStrideLimit = i64{1} << 34;

// Keeps a stranger's description from dividing by zero or overflowing in the launcher.
bool is_plausible(const AttentionLaunch& launch) {
  const auto all_within = [](std::initializer_list<int> values, int low, int high) {
    return std::ranges::all_of(values, [&](int value) { return value >= low && value <= high; });
  };
  const bool cuts_soundly = launch.max_parts == 1 || (all_within({launch.finish_threads}, 1, 1024) &&
                                                      launch.part_floats > 0 && launch.part_floats % 4 == 0);
  return all_within({launch.threads, launch.tile_tokens, launch.tile_keys, launch.max_parts}, 1, 1024) &&
         all_within({launch.query_box_tokens, launch.key_box_tokens}, 1, 256) &&
         all_within({launch.tile_heads}, 1, 32) && all_within({launch.cluster}, 1, 8) &&
         all_within({launch.sorted_rounds}, 0, 1024) && launch.shared_bytes >= 0 && cuts_soundly &&
         unsupported(launch.kind).empty();
}

// One of Q, K, V and O.
struct Tensor {
  const void* data;
  HeadStrides strides;  // 0 where never stepped over, because a call may have anything there.
  int heads;
  int longest;
  int total;
};

std::array<Tensor, 4> tensors_of(const AttentionParams& call) {
  const bool variable = call.query_starts != nullptr;
  const auto tensor = [&](const void* data, HeadStrides strides, int heads, int longest, int total) {
    if (variable || call.batch == 1) strides.batch = 0;
    if (heads == 1) strides.head = 0;
    if ((variable ? total : longest) <= 1) strides.token = 0;
    return Tensor{data, strides, heads, longest, total};
  };
  return {tensor(call.q, call.q_strides, call.heads, call.queries, call.total_queries),
          tensor(call.k, call.k_strides, call.kv_heads, call.keys, call.total_keys),
          tensor(call.v, call.v_strides, call.kv_heads, call.keys, call.total_keys),
          tensor(call.o, call.o_strides, call.heads, call.queries, call.total_queries)};
}

const char* layout_objection(const Tensor& tensor) {
  constexpr i64 kTmaStrideLimit = i64{1} << 40;
  if (reinterpret_cast<uintptr_t>(tensor.data) % 16 != 0) return "Q, K, V and O must be aligned to 16 bytes";
  for (const i64 stride : {tensor.strides.batch, tensor.strides.head, tensor.strides.token}) {
    if (stride < 0 || stride >= kTmaStrideLimit / kElementBytes)
      return "a stride is negative, or 2^39 or more";
    if (stride * kElementBytes % 16 != 0) return "the strides of Q, K, V and O must be multiples of 8";
  }
  return tensor.strides.token < kTokenStrideLimit ? nullptr : "the stride between tokens is 2^34 or more";
}

TensorMap describe_to_tma(const Tensor& tensor, const AttentionParams& call, int head_size, int box_heads,
                          int box_tokens) {
  const auto bytes = [](i64 stride) { return static_cast<cuuint64_t>(stride * kElementBytes); };
  const bool variable = call.query_starts != nullptr;
  const cuuint64_t token_bytes = bytes(tensor.strides.token);
  const auto count = [](int value) { return static_cast<cuuint64_t>(value); };
  const cuuint64_t sizes[] = {
      count(head_size), count(tensor.heads), count(variable ? kRaggedEnd : tensor.longest),
      count(variable ? tensor.total + 1 : call.batch), count(variable ? kRaggedEnd + 1 : 1)};
  const cuuint64_t strides[] = {bytes(tensor.strides.head), token_bytes,
                                variable ? token_bytes : bytes(tensor.strides.batch),
                                variable ? bytes(kTokenStrideLimit - tensor.strides.token) : 0};
  const cuuint32_t box[] = {64, static_cast<cuuint32_t>(box_heads), static_cast<cuuint32_t>(box_tokens), 1,
                            1};
  const cuuint32_t every_element[] = {1, 1, 1, 1, 1};

  CUtensorMap encoded;
  gpu::check(gpu::driver().cuTensorMapEncodeTiled(
                 &encoded, CU_TENSOR_MAP_DATA_TYPE_UINT16, 5, const_cast<void*>(tensor.data), sizes, strides,
                 box, every_element, CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
                 CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE),
             "describing a tensor to TMA");
  return std::bit_cast<TensorMap>(encoded);
}

// No sequence is longer than all of them together, and the schedule is better for knowing that.
AttentionParams with_tight_lengths(AttentionParams call) {
  if (call.query_starts == nullptr) return call;
  call.queries = std::clamp(call.total_queries, 1, call.queries);
  call.keys = std::clamp(call.total_keys, 1, call.keys);
  call.o_strides.batch = call.lse_strides.batch = 0;
  return call;
}

}  // namespace

AttentionLaunch read_launch(const jit::Cubin& cubin) {
  const std::string bytes = jit::read_variable(cubin, "tilehound_launch").value_or("");
  AttentionLaunch launch;
  if (bytes.size() < sizeof(launch.version))
    fail(Cause::kCompile, "the kernel does not define tilehound_launch");
  std::memcpy(&launch, bytes.data(), std::min(bytes.size(), sizeof(launch)));
  if (launch.version != kAttentionLaunchVersion) {
    fail(Cause::kCompile, "the kernel's launch description has version {}; attention's has version {}",
         launch.version, kAttentionLaunchVersion);
  }
  if (bytes.size() != sizeof(launch) || !is_plausible(launch)) {
    fail(Cause::kCompile, "the kernel's launch description has a size or a count out of range");
  }
  return launch;
}

const char* objection(const AttentionParams& call) {
  if (!(call.scale >= 0 && call.scale <= 0x1p100F)) return "the scale must be from 0 to 2^100";
  if ((call.query_starts == nullptr) != (call.key_starts == nullptr))
    return "variable lengths need the starts of both the queries and the keys";
  if (call.query_starts != nullptr && (std::min(call.total_queries, call.total_keys) < 0 ||
                                       std::max(call.total_queries, call.total_keys) > kMaxLength)) {
    return "the total numbers of queries and of keys must be from 0 to 2^29";
  }
  for (const Tensor& tensor : tensors_of(call)) {
    if (const char* reason = layout_objection(tensor)) return reason;
  }
  return nullptr;
}

const char* objection(const AttentionLaunch& launch, const AttentionKind& kind, const AttentionParams& call) {
  if (launch.kind != kind) return "it was compiled for another type or head size";
  if (const char* reason = objection(call)) return reason;
  if (call.heads / call.kv_heads % launch.tile_heads != 0)
    return "it packs heads that do not share their keys";
  return count_tiles(launch, call) > kMaxTiles ? "O has too many tiles" : nullptr;
}

Kernel::Kernel(const jit::Cubin& cubin, const gpu::Device& device)
    : launch_(read_launch(cubin)),
      module_(gpu::load_module(cubin.image)),
      main_(gpu::function(module_, "tilehound_kernel")) {
  const gpu::Driver& driver = gpu::driver();
  gpu::check(
      driver.cuFuncSetAttribute(main_, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, launch_.shared_bytes),
      "reserving a kernel's shared memory");
  if (launch_.max_parts > 1) {
    finish_ = gpu::function(module_, "tilehound_finish");
    // An SM has to drain before it changes its split between L1 and shared memory.
    gpu::check(driver.cuFuncSetAttribute(finish_, CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT,
                                         CU_SHAREDMEM_CARVEOUT_MAX_SHARED),
               "setting a kernel's shared memory");
  }
  resident_clusters_ =
      gpu::resident_clusters(main_, launch_.cluster, launch_.threads, launch_.shared_bytes, device);
  if (resident_clusters_ == 0)
    fail(Cause::kUnavailable, "the kernel needs more resources than {} has", device.name);
}

size_t Kernel::scratch_bytes(const AttentionParams& call) const {
  if (launch_.max_parts == 1) return 0;
  const AttentionSchedule schedule =
      make_schedule(launch_, with_tight_lengths(call), resident_clusters_, kMaxScratchBytes);
  return size_t{schedule.units - schedule.whole_units} * launch_.part_floats * sizeof(float);
}

void Kernel::launch(const AttentionParams& call, CUstream stream) const {
  AttentionParams params = with_tight_lengths(call);
  params.schedule =
      make_schedule(launch_, params, resident_clusters_, call.scratch == nullptr ? 0 : kMaxScratchBytes);
  params.base2_scale = std::max(static_cast<float>(call.scale * std::numbers::log2e), 0x1p-120F);

  const auto [q, k, v, o] = tensors_of(params);
  const int size = launch_.kind.head_size;
  AttentionMaps maps{describe_to_tma(q, params, size, launch_.tile_heads, launch_.query_box_tokens),
                     describe_to_tma(k, params, size, 1, launch_.key_box_tokens),
                     describe_to_tma(v, params, size, 1, launch_.key_box_tokens),
                     describe_to_tma(o, params, size, launch_.tile_heads, launch_.query_box_tokens)};
  void* arguments[] = {&params, &maps};

  const AttentionSchedule& schedule = params.schedule;
  const gpu::GridLaunch grid(int64_t{schedule.clusters} * launch_.cluster, launch_.threads,
                             launch_.shared_bytes, launch_.cluster, launch_.dependent_launch != 0, stream);
  gpu::check(gpu::driver().cuLaunchKernelEx(grid.get(), main_, arguments, nullptr), "launching attention");
  if (const u32 cut_tiles = schedule.parts.quotient(schedule.units - schedule.whole_units); cut_tiles > 0) {
    const gpu::GridLaunch finish(cut_tiles, launch_.finish_threads, 0, 1, true, stream,
                                 launch_.tile_heads * std::min(launch_.tile_tokens, params.queries));
    gpu::check(gpu::driver().cuLaunchKernelEx(finish.get(), finish_, arguments, nullptr),
               "launching attention's second kernel");
  }
}

}  // namespace tilehound::attention
