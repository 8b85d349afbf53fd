#include "ops/moe/call.hpp"
#include "ops/route/call.hpp"
#include "runtime/api/entry.hpp"

using namespace tilehound;
using namespace tilehound::runtime;

tilehound_status tilehound_moe(tilehound_context* context, const tilehound_moe_args* args, void* stream) {
  return launch_call<moe::MoeCall>(context, args, stream);
}

tilehound_status tilehound_moe_scratch_bytes(tilehound_context* context, const tilehound_moe_args* args,
                                             size_t* bytes) {
  return query_scratch<moe::MoeCall>(context, args, bytes);
}

tilehound_status tilehound_route(tilehound_context* context, const tilehound_route_args* args, void* stream) {
  return launch_call<route::RouteCall>(context, args, stream);
}
