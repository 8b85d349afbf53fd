#include "ops/decode/call.hpp"
#include "runtime/api/entry.hpp"

using namespace tilehound;
using namespace tilehound::runtime;

tilehound_status tilehound_decode(tilehound_context* context, const tilehound_decode_args* args,
                                  void* stream) {
  return launch_call<decode::DecodeCall>(context, args, stream);
}

tilehound_status tilehound_decode_scratch_bytes(tilehound_context* context, const tilehound_decode_args* args,
                                                size_t* bytes) {
  return query_scratch<decode::DecodeCall>(context, args, bytes);
}
