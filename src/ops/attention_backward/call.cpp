#include "ops/attention_backward/call.hpp"

#include "base/hash.hpp"
#include "ops/attention/kernel.hpp"
#include "ops/attention_backward/kernel.hpp"

namespace tilehound::attention_backward {
namespace {

const tilehound_attention_args* forward_of(const tilehound_attention_backward_args& args) {
  if (args.forward == nullptr)
    fail(Cause::kBadInput, "forward is null; expected the forward call's arguments");
  return args.forward;
}

void read_tensors(const tilehound_attention_backward_args& args, Purpose purpose, BackwardParams& params) {
  const AttentionParams& call = params.forward;
  const bool packed = call.query_starts != nullptr;
  const int64_t batch = packed ? 1 : call.batch;
  const std::array<int64_t, 3> queries{batch, call.heads, packed ? call.total_queries : call.queries};
  const std::array<int64_t, 3> keys{batch, call.kv_heads, packed ? call.total_keys : call.keys};
  const auto heads = [&](const char* name, const void* pointer, tilehound_strides strides,
                         const std::array<int64_t, 3>& counts) {
    return attention::Heads{name, pointer, strides, counts, args.forward->head_size, 2, 16};
  };
  params.d_o_strides = checked_strides(heads("d_o", args.d_o, args.d_o_strides, queries), purpose);
  params.dq_strides = checked_output_strides(heads("dq", args.dq, args.dq_strides, queries), purpose);
  params.dk_strides = checked_output_strides(heads("dk", args.dk, args.dk_strides, keys), purpose);
  params.dv_strides = checked_output_strides(heads("dv", args.dv, args.dv_strides, keys), purpose);
  std::tie(params.d_o, params.dq, params.dk, params.dv) = std::tie(args.d_o, args.dq, args.dk, args.dv);
}

}  // namespace

BackwardCall::BackwardCall(const tilehound_attention_backward_args* given, Purpose purpose)
    : BackwardCall(read_struct(given, tilehound_default_attention_backward_args(), sizeof *given,
                               "tilehound_attention_backward_args"),
                   purpose) {}

BackwardCall::BackwardCall(const tilehound_attention_backward_args& args, Purpose purpose)
    : forward_(forward_of(args), purpose) {
  if (empty()) return;
  params.forward = forward_.params;
  params.forward.sinks = nullptr;
  Shape largest = forward_.shape();
  if (largest.variable_lengths) {  // Its lengths are only hints.
    largest.queries = ceil_div<int64_t>(params.forward.total_queries, largest.batch);
    largest.keys = ceil_div<int64_t>(params.forward.total_keys, largest.batch);
  }
  if (const char* why = attention_backward::unsupported(largest)) throw Refusal(TILEHOUND_UNSUPPORTED, why);
  problem_ = BackwardProblem(forward_.shape());
  if (params.forward.lse == nullptr && purpose == Purpose::kLaunch)
    fail(Cause::kBadInput, "forward->lse is null; the backward pass needs the forward pass's log-sum-exp");
  read_tensors(args, purpose, params);

  const Pointers all = pointers();
  for (const auto& [name, output] : {std::pair{"dq", args.dq}, {"dk", args.dk}, {"dv", args.dv}}) {
    if (output != nullptr && std::ranges::count(all, output) > 1)
      fail(Cause::kBadInput, "{} is the same memory as another operand; it needs its own", name);
  }
  scratch = read_scratch(args.scratch, args.scratch_bytes, purpose);
  for (const AttentionParams& tensors : {inputs_of(params), gradients_of(params)}) {
    if (const char* why = attention::cannot_run(tensors)) throw Refusal(TILEHOUND_UNSUPPORTED, why);
  }
}

Pointers BackwardCall::pointers() const {
  const AttentionParams& call = params.forward;
  return {call.q,          call.k,         call.v,    call.o,    call.lse,
          params.d_o,      params.dq,      params.dk, params.dv, call.query_starts,
          call.key_starts, call.key_ranges};
}

BackwardParams BackwardCall::params_at(const Pointers& at) const {
  BackwardParams placed = params;
  AttentionParams& call = placed.forward;
  place(at, call.q, call.k, call.v, call.o, call.lse, placed.d_o, placed.dq, placed.dk, placed.dv,
        call.query_starts, call.key_starts, call.key_ranges);
  return placed;
}

ProblemPtr BackwardCall::rounded() const {
  return std::make_shared<BackwardProblem>(*attention::shape_of(*forward_.rounded()));
}

uint64_t BackwardCall::route_key() const { return hash_of(kBackwardLaunchVersion, forward_.route_key()); }

}  // namespace tilehound::attention_backward
