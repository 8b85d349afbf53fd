#include "api/fixture.hpp"

namespace tilehound {
namespace {

class Training : public OnFakeGpu {
 protected:
  // Checks `args` with one field changed.
  static void expect_refused(const char* operation, const void* args, auto& field, auto value,
                             tilehound_status status, std::string_view message) {
    const auto before = std::exchange(field, value);
    EXPECT_TRUE(refused(tilehound_check(operation, args), status, message));
    field = before;
  }

  static constexpr int64_t kTokens = 16384;
  static constexpr tilehound_strides kDense{0, kTokens * 128, 128};
  tilehound_attention_args forward{.struct_size = sizeof forward,
                                   .type = TILEHOUND_BF16,
                                   .head_size = 128,
                                   .batch = 1,
                                   .heads = 16,
                                   .kv_heads = 16,
                                   .queries = kTokens,
                                   .keys = kTokens,
                                   .q = at_page(1),
                                   .q_strides = kDense,
                                   .k = at_page(2),
                                   .k_strides = kDense,
                                   .v = at_page(3),
                                   .v_strides = kDense,
                                   .o = at_page(4),
                                   .o_strides = kDense,
                                   .lse = static_cast<float*>(at_page(5)),
                                   .lse_strides = {0, kTokens, 1}};
  tilehound_attention_backward_args backward{sizeof backward, &forward,   at_page(6), kDense,     at_page(7),
                                             kDense,          at_page(8), kDense,     at_page(9), kDense};
  tilehound_cross_entropy_args loss{.struct_size = sizeof loss,
                                    .type = TILEHOUND_F16,
                                    .rows = 5,
                                    .classes = 21,
                                    .logits = at_page(1),
                                    .stride = 24,
                                    .labels = static_cast<int64_t*>(at_page(2)),
                                    .losses = static_cast<float*>(at_page(3))};
};

TEST_F(Training, TheBackwardPassIsTwoLaunchesAndItsScratchHoldsAFewHeadsOfDq) {
  const Context context({.struct_size = sizeof(tilehound_options), .path = ""});
  require(tilehound_attention_backward_scratch_bytes(context.get(), &backward, &backward.scratch_bytes));
  EXPECT_NEAR(static_cast<double>(backward.scratch_bytes) / (kTokens * 128 * 4), 5, 3);
  backward.scratch = at_page(10);
  require(tilehound_attention_backward(context.get(), &backward, nullptr));
  EXPECT_EQ(fake.launched, 2U);

  backward.scratch_bytes -= 16;
  EXPECT_TRUE(refused(tilehound_attention_backward(context.get(), &backward, nullptr), TILEHOUND_BAD_ARGUMENT,
                      "scratch_bytes"));
  forward.queries = 0;
  require(tilehound_attention_backward(context.get(), &backward, nullptr));
  EXPECT_EQ(fake.launched, 2U);
}

TEST_F(Training, EachFaultOfTheBackwardPassIsNamed) {
  const auto with = [&](auto& field, auto value, tilehound_status status, std::string_view message) {
    expect_refused("attention_backward", &backward, field, value, status, message);
  };
  EXPECT_EQ(tilehound_check("attention_backward", &backward), TILEHOUND_OK);
  with(backward.forward, nullptr, TILEHOUND_BAD_ARGUMENT, "forward is null");
  with(forward.lse, nullptr, TILEHOUND_BAD_ARGUMENT, "lse is null");
  with(forward.head_size, 264, TILEHOUND_UNSUPPORTED, "the head size is 264");
  with(backward.dv, nullptr, TILEHOUND_BAD_ARGUMENT, "dv is null");
  with(backward.dq, at_page(6), TILEHOUND_BAD_ARGUMENT, "dq is the same memory");
  with(backward.dk_strides.head, 0, TILEHOUND_BAD_ARGUMENT, "dk_strides");
  with(backward.d_o_strides.token, 132, TILEHOUND_UNSUPPORTED, "aligned to 16 bytes");
}

TEST_F(Training, CrossEntropyIsOneLaunchAndEachFaultIsNamed) {
  const Context context({.struct_size = sizeof(tilehound_options), .path = ""});
  EXPECT_EQ(launch_of([&] { require(tilehound_cross_entropy(context.get(), &loss, nullptr)); }).blocks, 5U);
  const auto with = [&](auto& field, auto value, tilehound_status status, std::string_view message) {
    expect_refused("cross_entropy", &loss, field, value, status, message);
  };
  with(loss.type, TILEHOUND_F32, TILEHOUND_UNSUPPORTED, "only f16 or bf16");
  with(loss.classes, 0, TILEHOUND_BAD_ARGUMENT, "classes is 0");
  with(loss.stride, 16, TILEHOUND_BAD_ARGUMENT, "stride is 16");
  with(loss.stride, 21, TILEHOUND_UNSUPPORTED, "aligned to 16 bytes");
  with(loss.labels, nullptr, TILEHOUND_BAD_ARGUMENT, "labels is null");
}

TEST_F(Training, AWeightGradientIsWrittenEvenWithoutRowsAndEachFaultIsNamed) {
  const Context context({.struct_size = sizeof(tilehound_options), .path = ""});
  tilehound_weight_gradient_args args{.struct_size = sizeof args,
                                      .type = TILEHOUND_BF16,
                                      .rows = 100,
                                      .groups = 3,
                                      .height = 264,
                                      .width = 16,
                                      .a = at_page(1),
                                      .b = at_page(2),
                                      .group_ends = static_cast<int32_t*>(at_page(3)),
                                      .d = at_page(4)};
  const auto with = [&](auto& field, auto value, tilehound_status status, std::string_view message) {
    expect_refused("weight_gradient", &args, field, value, status, message);
  };
  with(args.type, TILEHOUND_F32, TILEHOUND_UNSUPPORTED, "only f16 or bf16");
  with(args.width, 12, TILEHOUND_UNSUPPORTED, "multiples of 8");
  with(args.lda, 256, TILEHOUND_BAD_ARGUMENT, "lda is 256");
  with(args.ldb, 20, TILEHOUND_UNSUPPORTED, "aligned to 16 bytes");
  with(args.group_ends, nullptr, TILEHOUND_BAD_ARGUMENT, "group_ends is null");
  with(args.d, at_page(2), TILEHOUND_BAD_ARGUMENT, "the same memory");

  const auto run = [&] { return tilehound_weight_gradient(context.get(), &args, nullptr); };
  EXPECT_TRUE(refused(run(), TILEHOUND_BAD_ARGUMENT, "scratch_bytes"));
  args.scratch = at_page(5);
  args.scratch_bytes = TILEHOUND_WEIGHT_GRADIENT_SCRATCH_BYTES;
  require(run());
  args.rows = 0;
  args.a = args.b = nullptr;
  require(run());
  args.groups = 0;
  require(run());
  EXPECT_EQ(fake.launched, 4U);

  args.groups = 3;
  const Context limited(
      {.struct_size = sizeof(tilehound_options), .path = "", .sms = 5, .batch_invariant = 1});
  require(tilehound_weight_gradient(limited.get(), &args, nullptr));
  EXPECT_EQ(fake.launches.at(1).blocks, 12U);
  EXPECT_EQ(fake.launches.at(5).blocks, 4U);
}

}  // namespace
}  // namespace tilehound
