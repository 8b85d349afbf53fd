#include "ops/attention_backward/kernel.hpp"

#include "ops/attention/kernel.hpp"
#include "ops/attention_backward/schedule.hpp"
#include "ops/description.hpp"

namespace tilehound::attention_backward {

BackwardLaunch read_launch(const jit::Cubin& cubin) {
  return read_description<BackwardLaunch>(cubin, sizeof(BackwardLaunch), [](const BackwardLaunch& launch) {
    return all_within({launch.threads, launch.prepare_threads, launch.spacing}, 1, 1024) &&
           all_within({launch.tile_keys, launch.tile_queries}, 64, 256) &&
           all_within({launch.shared_bytes, launch.query_tile_floats, launch.query_tile_counters,
                       launch.key_tile_floats, launch.key_tile_counters, launch.most_steps},
                      0, 1 << 20) &&
           attention::unsupported(launch.kind).empty();
  });
}

const char* cannot_run(const BackwardLaunch& launch, const AttentionKind& kind, const AttentionParams& call) {
  if (launch.kind != kind) return "it was compiled for another type or head size";
  return (launch.softcap != 0) == (call.softcap > 0) ? nullptr
                                                     : "it and the call differ in having a soft cap";
}

AttentionParams inputs_of(const BackwardParams& call) {
  AttentionParams inputs = call.forward;
  inputs.o = const_cast<void*>(call.d_o);
  inputs.o_strides = call.d_o_strides;
  return inputs;
}

AttentionParams gradients_of(const BackwardParams& call) {
  AttentionParams gradients = call.forward;
  std::tie(gradients.q, gradients.k, gradients.v, gradients.o) = std::tie(call.dq, call.dk, call.dv, call.dq);
  std::tie(gradients.q_strides, gradients.k_strides, gradients.v_strides, gradients.o_strides) =
      std::tie(call.dq_strides, call.dk_strides, call.dv_strides, call.dq_strides);
  return gradients;
}

Kernel::Kernel(const jit::Cubin& cubin, const gpu::Device& device)
    : launch_(read_launch(cubin)),
      module_(gpu::load_module(cubin.image)),
      prepare_(module_, "tilehound_prepare", launch_.prepare_threads),
      main_(module_, "tilehound_kernel", launch_.threads, launch_.shared_bytes),
      blocks_(main_.resident_clusters(device)) {}

size_t Kernel::arrange(BackwardParams& params, void* scratch) const {
  const AttentionParams& call = params.forward;
  const BackwardSchedule& schedule = params.schedule = make_timetable(launch_, call, blocks_).schedule;
  const size_t query_tiles = size_t{schedule.query_slots} * call.heads;
  const size_t key_tiles = size_t{schedule.key_slots} * call.kv_heads;
  const bool shares_queries = (call.key_starts == nullptr ? call.keys : call.total_keys) > launch_.tile_keys;
  const bool shares_keys = schedule.head_parts.value * schedule.query_parts.value > 1;

  constexpr size_t kAlignment = 128;
  const uintptr_t first = ceil_div(reinterpret_cast<uintptr_t>(scratch), kAlignment) * kAlignment;
  size_t bytes = 0;
  const auto take = [&]<class T>(T*& array, size_t count) {
    array = reinterpret_cast<T*>(first + bytes);
    bytes += ceil_div(count * sizeof(T), kAlignment) * kAlignment;
  };
  take(params.next_unit, 1);
  take(params.query_counters, query_tiles * launch_.query_tile_counters);
  take(params.key_counters, key_tiles * launch_.key_tile_counters);
  take(params.row_stats, query_tiles * 2 * launch_.tile_queries);
  take(params.query_sums, shares_queries ? size_t{schedule.query_sums.value} * launch_.query_tile_floats : 0);
  take(params.key_sums, shares_keys ? key_tiles * launch_.key_tile_floats : 0);
  return bytes + kAlignment;
}

size_t Kernel::scratch_bytes(const BackwardParams& call) const {
  BackwardParams params = call;
  return arrange(params, nullptr);
}

void Kernel::launch(const BackwardParams& call, void* scratch, CUstream stream) const {
  BackwardParams params = call;
  arrange(params, scratch);
  AttentionParams& forward = params.forward;
  attention::derive_scales(forward);

  const auto [q, k, v, d_o] = attention::tensors_of(inputs_of(params));
  forward.k_strides = k.strides;  // A kernel's offsets must agree with the maps.
  forward.v_strides = v.strides;
  const auto map = [&](const attention::Tensor& tensor, int box_tokens) {
    return attention::describe_to_tma(tensor, forward, launch_.kind.head_size, 1, box_tokens);
  };
  BackwardMaps maps{map(q, launch_.tile_queries), map(k, launch_.tile_keys), map(v, launch_.tile_keys),
                    map(d_o, launch_.tile_queries), map(attention::tensors_of(gradients_of(params))[0], 16)};
  if (forward.query_starts != nullptr) {  // The longest lengths were only hints, for the schedule.
    forward.queries = forward.total_queries;
    forward.keys = forward.total_keys;
  }

  void* arguments[] = {&params, &maps};
  const BackwardSchedule& schedule = params.schedule;
  prepare_.launch(
      int64_t{schedule.query_slots} * forward.heads + int64_t{schedule.key_slots} * forward.kv_heads, false,
      arguments, stream);
  main_.launch(std::min<int64_t>(blocks_, schedule.units), true, arguments, stream);
}

}  // namespace tilehound::attention_backward
