#include "ops/cross_entropy/call.hpp"
#include "runtime/api/entry.hpp"

tilehound_status tilehound_cross_entropy(tilehound_context* context, const tilehound_cross_entropy_args* args,
                                         void* stream) {
  return tilehound::runtime::launch_call<tilehound::cross_entropy::CrossEntropyCall>(context, args, stream);
}
