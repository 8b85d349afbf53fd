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

}  // namespace
}  // namespace tilehound
