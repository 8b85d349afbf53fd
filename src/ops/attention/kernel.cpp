#include "ops/attention/kernel.hpp"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstddef>
#include <limits>
#include <numbers>

#include "base/error.hpp"
#include "gpu/tensor_map.hpp"
#include "ops/attention/schedule.hpp"
#include "ops/description.hpp"

namespace tilehound::attention {
namespace {

constexpr i64 kElementBytes = 2;
// kRaggedEnd times this is a multiple of 2^64.
constexpr i64 kTokenStrideLimit = i64{1} << 34;

bool is_plausible(const AttentionLaunch& launch) {
  const bool cuts_soundly = launch.max_parts == 1 || (all_within({launch.finish_threads}, 1, 1024) &&
                                                      launch.part_floats > 0 && launch.part_floats % 4 == 0);
  return all_within({launch.threads, launch.tile_tokens, launch.tile_keys, launch.max_parts}, 1, 1024) &&
         all_within({launch.query_box_tokens, launch.key_box_tokens}, 1, 256) &&
         all_within({launch.tile_heads}, 1, 32) && all_within({launch.cluster}, 1, 8) &&
         all_within({launch.sorted_rounds}, 0, 1024) && launch.shared_bytes >= 0 && cuts_soundly &&
         unsupported(launch.kind).empty();
}

const char* layout_cannot_run(const Tensor& tensor) {
  constexpr i64 kTmaStrideLimit = i64{1} << 40;
  if (reinterpret_cast<uintptr_t>(tensor.data) % 16 != 0) return "Q, K, V and O must be aligned to 16 bytes";
  for (const i64 stride : {tensor.strides.batch, tensor.strides.head, tensor.strides.token}) {
    if (stride < 0 || stride >= kTmaStrideLimit / kElementBytes)
      return "a stride is negative, or 2^39 or more";
    if (stride * tensor.element_bytes % 16 != 0)
      return "the strides of Q, K, V and O must be multiples of 16 bytes";
  }
  return tensor.strides.token < kTokenStrideLimit ? nullptr : "the stride between tokens is 2^34 or more";
}

struct Dimension {
  i64 size;
  i64 stride;  // In elements.
};

// The last three of a tensor's map.
std::array<Dimension, 3> outer_dimensions(const Tensor& tensor, const AttentionParams& call) {
  const i64 token = tensor.strides.token;
  if (tensor.by_offset) {
    const i64 unit = 16 / tensor.element_bytes;
    return {{{kRaggedEnd, token}, {1 << kOffsetBits, unit}, {1 << kOffsetBits, unit << kOffsetBits}}};
  }
  if (call.query_starts != nullptr)
    return {{{kRaggedEnd, token}, {tensor.total + 1, token}, {kRaggedEnd + 1, kTokenStrideLimit - token}}};
  return {{{tensor.longest, token}, {call.batch, tensor.strides.batch}, {1, 0}}};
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

std::array<Tensor, 4> tensors_of(const AttentionParams& call) {
  const bool variable = call.query_starts != nullptr;
  const auto tensor = [&](const void* data, HeadStrides strides, int heads, int longest, int total) {
    if (variable || call.batch == 1) strides.batch = 0;
    if (heads == 1) strides.head = 0;
    if ((variable ? total : longest) <= 1) strides.token = 0;
    return Tensor{data, strides, heads, longest, total};
  };
  // Keys that no query sees are left out, and so read as zeros: a NaN in V would survive a weight of 0.
  const int keys = call.mask.bottom_right ? call.keys : std::min(call.keys, call.queries + call.mask.after);
  const auto cache = [&](const void* data, const HeadStrides& strides) {
    Tensor made = tensor(data, strides, call.kv_heads, keys, call.total_keys);
    made.by_offset = call.key_ranges != nullptr || call.cache.table != nullptr;
    if (call.cache.pages > 1) made.strides.batch = strides.batch;
    if (call.cache.fp8) made.element_bytes = 1;
    return made;
  };
  return {tensor(call.q, call.q_strides, call.heads, call.queries, call.total_queries),
          cache(call.k, call.k_strides), cache(call.v, call.v_strides),
          tensor(call.o, call.o_strides, call.heads, call.queries, call.total_queries)};
}

TensorMap describe_to_tma(const Tensor& tensor, const AttentionParams& call, int head_size, int box_heads,
                          int box_tokens) {
  const auto bytes = [&](i64 stride) { return static_cast<cuuint64_t>(stride * tensor.element_bytes); };
  const auto count = [](i64 value) { return static_cast<cuuint32_t>(value); };
  const bool fp8 = tensor.element_bytes == 1;
  const auto [z, w, v] = outer_dimensions(tensor, call);
  const cuuint64_t sizes[] = {count(head_size), count(tensor.heads), count(z.size), count(w.size),
                              count(v.size)};
  const cuuint64_t strides[] = {bytes(tensor.strides.head), bytes(z.stride), bytes(w.stride),
                                bytes(v.stride)};
  const int box_bytes = fp8 ? fp8_box_bytes(head_size) : 128;
  const cuuint32_t box[] = {count(box_bytes / tensor.element_bytes), count(box_heads), count(box_tokens), 1,
                            1};
  return gpu::encode_tensor_map(tensor.data, fp8 ? Dtype::kE4m3 : Dtype::kF16, sizes, strides, box);
}

void derive_scales(AttentionParams& call) {
  const bool capped = call.softcap > 0;
  call.base2_scale =
      std::max(static_cast<float>((capped ? call.softcap : call.scale) * std::numbers::log2e), kLeastScale);
  call.tanh_scale = capped ? std::min(call.scale / call.softcap, std::numeric_limits<float>::max()) : 0;
}

AttentionLaunch read_launch(const jit::Cubin& cubin) {
  return read_description<AttentionLaunch>(cubin, offsetof(AttentionLaunch, finish_loops), is_plausible);
}

const char* cannot_run(const AttentionParams& call) {
  if (!(call.scale >= 0 && call.scale <= 0x1p100F)) return "the scale must be from 0 to 2^100";
  if (!(call.softcap >= 0 && call.softcap <= 0x1p60F)) return "the soft cap must be from 0 to 2^60";
  if ((call.query_starts == nullptr) != (call.key_starts == nullptr && call.cache.lengths == nullptr))
    return "variable lengths need the starts of both the queries and the keys";
  if (call.query_starts != nullptr && (std::min(call.total_queries, call.total_keys) < 0 ||
                                       std::max(call.total_queries, call.total_keys) > kMaxLength)) {
    return "the total numbers of queries and of keys must be from 0 to 2^29";
  }
  for (const Tensor& tensor : tensors_of(call)) {
    if (const char* reason = layout_cannot_run(tensor)) return reason;
  }
  return nullptr;
}

const char* cannot_run(const AttentionLaunch& launch, const AttentionKind& kind,
                       const AttentionParams& call) {
  if (launch.kind != kind) return "it was compiled for another type or head size";
  if (launch.features != features_of(call)) return "it was compiled for other features than the call has";
  if (const char* reason = cannot_run(call)) return reason;
  if (call.heads / call.kv_heads % launch.tile_heads != 0)
    return "it packs heads that do not share their keys";
  return count_tiles(launch, call) > kMaxTiles ? "O has too many tiles" : nullptr;
}

Kernel::Kernel(const jit::Cubin& cubin, const gpu::Device& device)
    : launch_(read_launch(cubin)),
      module_(gpu::load_module(cubin.image)),
      main_(module_, "tilehound_kernel", launch_.threads, launch_.shared_bytes, launch_.cluster),
      resident_clusters_(main_.resident_clusters(device)) {
  if (launch_.max_parts > 1) {
    finish_ = {module_, "tilehound_finish", launch_.finish_threads};
    finish_.keep_shared_memory_split();
  }
}

size_t Kernel::scratch_bytes(const AttentionParams& call) const {
  if (launch_.max_parts == 1) return 0;
  AttentionParams params = with_tight_lengths(call);
  schedule_call(params, launch_, resident_clusters_, kMaxScratchBytes);
  return size_t{params.schedule.units - params.schedule.whole_units} * launch_.part_floats * sizeof(float);
}

void Kernel::launch(const AttentionParams& call, CUstream stream) const {
  AttentionParams params = with_tight_lengths(call);
  schedule_call(params, launch_, resident_clusters_, call.scratch == nullptr ? 0 : kMaxScratchBytes);
  derive_scales(params);

  const auto [q, k, v, o] = tensors_of(params);
  params.k_strides = k.strides;  // A kernel's offsets must agree with the maps.
  params.v_strides = v.strides;
  const int size = launch_.kind.head_size;
  const bool paged = launch_.features.paged;
  const int key_box_tokens = paged ? params.paged_schedule.box_tokens : launch_.key_box_tokens;
  AttentionMaps maps{describe_to_tma(q, params, size, launch_.tile_heads, launch_.query_box_tokens),
                     describe_to_tma(k, params, size, 1, key_box_tokens),
                     describe_to_tma(v, params, size, 1, key_box_tokens),
                     describe_to_tma(o, params, size, launch_.tile_heads, launch_.query_box_tokens)};
  const int expected_queries = params.queries;
  if (params.query_starts != nullptr) {  // The longest lengths were only hints, for the schedule.
    params.queries = params.total_queries;
    params.keys = params.total_keys;
  }

  void* arguments[] = {&params, &maps};
  const AttentionSchedule& schedule = params.schedule;
  main_.launch(schedule.clusters, launch_.dependent_launch != 0, arguments, stream);
  const u32 cut_tiles = schedule.parts.quotient(schedule.units - schedule.whole_units);
  if (cut_tiles == 0) return;
  const int tokens = std::min(launch_.tile_tokens, launch_.finish_loops ? expected_queries : params.queries);
  const int rows = launch_.tile_heads * std::max(tokens, 1);
  if (paged) {  // Most of its blocks may find nothing to join, so there are few of them.
    const int most_rows = ceil_div(launch_.tile_tokens * launch_.tile_heads, 8);
    finish_.launch(schedule.clusters, true, arguments, stream, std::min(rows, most_rows));
  } else {
    finish_.launch(cut_tiles, true, arguments, stream, rows);
  }
}

}  // namespace tilehound::attention
