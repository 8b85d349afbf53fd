#include "ops/attention/call.hpp"
#include "ops/attention/kernel.hpp"
#include "runtime/api/entry.hpp"

using namespace tilehound;
using namespace tilehound::runtime;

static_assert(attention::kMaxScratchBytes <= TILEHOUND_MAX_SCRATCH_BYTES);

tilehound_status tilehound_attention(tilehound_context* context, const tilehound_attention_args* args,
                                     void* stream) {
  return launch_call<attention::AttentionCall>(context, args, stream);
}

tilehound_status tilehound_attention_scratch_bytes(tilehound_context* context,
                                                   const tilehound_attention_args* args, size_t* bytes) {
  return query_scratch<attention::AttentionCall>(context, args, bytes);
}

tilehound_status tilehound_attention_choice(tilehound_context* context, const tilehound_attention_args* args,
                                            tilehound_choice* choice) {
  return query_choice<attention::AttentionCall>(context, args, choice);
}
