#include "ops/moe/call.hpp"
#include "ops/route/call.hpp"
#include "support/errors.hpp"

namespace tilehound {
namespace {

void* at_page(uintptr_t page, uintptr_t bytes = 0) { return reinterpret_cast<void*>((page << 20) + bytes); }

// A Refusal has Cause::kUnavailable, and tells the caller to turn to another library.
template <class TypedCall, class Args>
auto changer(Args& args) {
  return [&args](auto& field, auto value, Cause cause, std::string_view message) {
    const auto before = std::exchange(field, value);
    EXPECT_TRUE(fails_with(cause, message, [&] { const TypedCall call(&args, Purpose::kLaunch); }));
    field = before;
  };
}

TEST(MoeArguments, EachFaultIsNamed) {
  tilehound_moe_args args{sizeof args, TILEHOUND_BF16, 2,          5,          4,          128,
                          256,         at_page(1),     at_page(2), at_page(3), at_page(4), {at_page(5)},
                          {at_page(6)}};
  EXPECT_EQ(moe::MoeCall(&args, Purpose::kLaunch).problem().label(), "moe t5 e2/4 128x256 bf16");
  const auto with = changer<moe::MoeCall>(args);
  with(args.tokens, -1, Cause::kBadInput, "tokens is -1");
  with(args.expert_ids, nullptr, Cause::kBadInput, "expert_ids is null");
  with(args.format, TILEHOUND_EXPERTS_FP8, Cause::kBadInput, "gate_up.scales is null");
  with(args.down.scales, at_page(7), Cause::kBadInput, "only FP8 weights have any");
  with(args.packed, TILEHOUND_PACKED_SPARSE, Cause::kUnavailable, "cannot be lossless or 2:4");
  with(args.limit, -1.0F, Cause::kBadInput, "limit is -1");
  with(args.activation, 9, Cause::kBadInput, "activation is 9");
  with(args.weight_type, TILEHOUND_E4M3, Cause::kBadInput, "weight_type is 5");
  with(args.experts, 513, Cause::kUnavailable, "experts is 513");
  with(args.x, at_page(1, 2), Cause::kUnavailable, "x is not aligned");
  with(args.down.row_stride, 260, Cause::kUnavailable, "down.row_stride is 260");
  args.activation = TILEHOUND_MOE_RELU2;
  with(args.interleaved, 1, Cause::kBadInput, "need an activation with a gate");
  with(args.gate_scale, 2.0F, Cause::kBadInput, "only SwiGLU has one");
}

TEST(RouteArguments, EachFaultIsNamed) {
  tilehound_route_args args{sizeof args, TILEHOUND_F32, 3, 5, 8, at_page(1), at_page(2), at_page(3)};
  args.groups = 4;
  EXPECT_FALSE(route::RouteCall(&args, Purpose::kLaunch).empty());
  const auto with = changer<route::RouteCall>(args);
  with(args.top, 9, Cause::kBadInput, "top is 9");
  with(args.top_groups, 1, Cause::kBadInput, "the 2 experts to choose from");
  with(args.groups, 3, Cause::kBadInput, "groups is 3");
  with(args.group_top, 3, Cause::kBadInput, "group_top is 3");
  with(args.logits_stride, -8, Cause::kBadInput, "logits_stride is -8");
  with(args.expert_weights, nullptr, Cause::kBadInput, "expert_weights is null");
  with(args.experts, 1024, Cause::kUnavailable, "experts is 1024");
}

}  // namespace
}  // namespace tilehound
