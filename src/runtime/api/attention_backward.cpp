#include "ops/attention_backward/call.hpp"
#include "runtime/api/entry.hpp"

using namespace tilehound;
using namespace tilehound::runtime;

tilehound_status tilehound_attention_backward(tilehound_context* context,
                                              const tilehound_attention_backward_args* args, void* stream) {
  return launch_call<attention_backward::BackwardCall>(context, args, stream);
}

tilehound_status tilehound_attention_backward_scratch_bytes(tilehound_context* context,
                                                            const tilehound_attention_backward_args* args,
                                                            size_t* bytes) {
  return query_scratch<attention_backward::BackwardCall>(context, args, bytes);
}
