#include "ops/gemm/call.hpp"
#include "ops/gemm/kernel.hpp"
#include "runtime/api/entry.hpp"

using namespace tilehound;
using namespace tilehound::runtime;

static_assert(gemm::kMaxScratchBytes <= TILEHOUND_MAX_SCRATCH_BYTES);

tilehound_status tilehound_gemm(tilehound_context* context, const tilehound_gemm_args* args, void* stream) {
  return launch_call<gemm::GemmCall>(context, args, stream);
}

tilehound_status tilehound_gemm_scratch_bytes(tilehound_context* context, const tilehound_gemm_args* args,
                                              size_t* bytes) {
  return query_scratch<gemm::GemmCall>(context, args, bytes);
}

tilehound_status tilehound_gemm_choice(tilehound_context* context, const tilehound_gemm_args* args,
                                       tilehound_choice* choice) {
  return query_choice<gemm::GemmCall>(context, args, choice);
}

tilehound_status tilehound_gemm_winner(const tilehound_context* context, const tilehound_gemm_args* args,
                                       tilehound_winner* winner) {
  return guarded([&] {
    const gemm::GemmCall call(args, Purpose::kQuery);
    const tilehound_winner known = required(context, "context").engine.winner(call);
    write_struct(winner, &known, sizeof known, "tilehound_winner");
  });
}

tilehound_status tilehound_gemm_forecast(const tilehound_context* context, const tilehound_gemm_args* args,
                                         tilehound_forecast* forecast) {
  return guarded([&] {
    const gemm::GemmCall call(args, Purpose::kQuery);
    const policy::Estimate estimate =
        required(context, "context").engine.forecast(call).value_or(policy::Estimate{});
    const tilehound_forecast known{.least_speedup = estimate.least_speedup,
                                   .most_speedup = estimate.most_speedup};
    write_struct(forecast, &known, sizeof known, "tilehound_forecast");
  });
}
