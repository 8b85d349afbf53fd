#include "ops/weight_gradient/call.hpp"
#include "runtime/api/entry.hpp"

tilehound_status tilehound_weight_gradient(tilehound_context* context,
                                           const tilehound_weight_gradient_args* args, void* stream) {
  return tilehound::runtime::launch_call<tilehound::weight_gradient::GradientCall>(context, args, stream);
}
