#include "api/fixture.hpp"
#include "gemm/launch.h"
#include "ops/gemm/problem.hpp"
#include "runtime/allocations.hpp"

namespace tilehound {
namespace {

class Plans : public OnFakeGpu {
 protected:
  // With a null scratch pointer, and on the default stream.
  static tilehound_status run_once(const Context& context, const tilehound_gemm_args& args,
                                   const Pointers& operands, int32_t flags = 0) {
    try {
      context.plan("gemm", &args, flags).run(operands.data());
      return TILEHOUND_OK;
    } catch (const Failure& failure) {
      return failure.status();
    }
  }
};

std::string operand_names(const char* operation) {
  std::vector<std::string> names;
  while (const char* name = tilehound_operand_name(operation, names.size())) names.emplace_back(name);
  return join(names, " ");
}

// Programs that are already built depend on the order.
TEST_F(Plans, OperandsKeepTheirNamesAndTheirOrder) {
  EXPECT_EQ(operand_names("gemm"),
            "a b c bias d row_scale column_scale a_scales b_scales group_ends b_up bias_up b_second "
            "bias_second b_third bias_third");
  EXPECT_TRUE(operand_names("attention").starts_with("q k v o query_starts key_starts lse"));
  EXPECT_EQ(operand_names("convolution"), "");
  EXPECT_EQ(operand_names(nullptr), "");
}

TEST_F(Plans, ACallIsCheckedWithoutAContext) {
  tilehound_gemm_args gemm = product(8);
  tilehound_attention_args attention = one_head(8, 8);
  EXPECT_EQ(tilehound_check("gemm", &gemm), TILEHOUND_OK);
  EXPECT_EQ(tilehound_check("attention", &attention), TILEHOUND_OK);
  EXPECT_TRUE(refused(tilehound_check("convolution", &gemm), TILEHOUND_BAD_ARGUMENT, "expected gemm or"));
  EXPECT_TRUE(refused(tilehound_check(nullptr, &gemm), TILEHOUND_BAD_ARGUMENT, "operation pointer is null"));
  EXPECT_TRUE(refused(tilehound_check("gemm", nullptr), TILEHOUND_BAD_ARGUMENT, "pointer is null"));
  gemm.lda = 63;
  attention.head_size = 20;
  EXPECT_TRUE(refused(tilehound_check("gemm", &gemm), TILEHOUND_BAD_ARGUMENT, "lda is 63"));
  EXPECT_TRUE(refused(tilehound_check("attention", &attention), TILEHOUND_UNSUPPORTED, "head size is 20"));
}

TEST_F(Plans, ARunTakesItsOwnPointersAndIgnoresThoseThatThePlanDoesNotUse) {
  store({product_text(64), "hopper", described_gemm()});
  const Context context = open();
  const tilehound_gemm_args args = product(64);
  const Plan plan = context.plan("gemm", &args);
  EXPECT_EQ(plan.choice().source, TILEHOUND_SOURCE_WINNER);
  EXPECT_EQ(context.stats().winner + fake.launched, 0U);

  const Pointers operands{at_page(11), at_page(12), at_page(13, 1), at_page(14, 1), at_page(15)};
  const auto params = argument_of<GemmParams>([&] { plan.run(operands.data()); });
  EXPECT_EQ((Pointers{params.a, params.b, params.c, params.bias, params.d}),
            (Pointers{at_page(11), at_page(12), nullptr, nullptr, at_page(15)}));
  EXPECT_EQ(context.stats().winner, 1U);
}

TEST_F(Plans, ARunRefusesAnOperandThatIsNullOrAlignedWorseThanAtFirst) {
  store({product_text(64), "hopper", described_gemm()});
  store({product_text(64, 64, 32768), "hopper:parts=4", described_gemm(kCutting)});
  const Context context = open();
  tilehound_gemm_args args = product(64);
  args.b = at_page(2, 4);
  const auto status_with = [&](const void* a, const void* b, const void* d) {
    return run_once(context, args, {a, b, nullptr, nullptr, d});
  };
  EXPECT_TRUE(refused(status_with(at_page(1, 8), at_page(2), at_page(3)), TILEHOUND_BAD_ARGUMENT,
                      "a is 0x100008, which is not aligned to 16"));
  EXPECT_TRUE(refused(status_with(at_page(1), at_page(2, 2), at_page(3)), TILEHOUND_BAD_ARGUMENT,
                      "b is 0x200002, which is not aligned to 4"));
  EXPECT_TRUE(refused(status_with(at_page(1), at_page(2), nullptr), TILEHOUND_BAD_ARGUMENT, "d is null"));
  EXPECT_TRUE(refused(
      run_once(context, product(64, 64, 32768), {at_page(1), at_page(2), nullptr, nullptr, at_page(3)}),
      TILEHOUND_BAD_ARGUMENT, "scratch is null"));
  EXPECT_THROW(context.plan("gemm", &args).run(nullptr), Failure);
  EXPECT_TRUE(refused(tilehound_plan_run(nullptr, nullptr, nullptr, nullptr), TILEHOUND_BAD_ARGUMENT,
                      "plan pointer is null"));
  EXPECT_TRUE(refused(run_once(context, args, {}, 2), TILEHOUND_BAD_ARGUMENT, "flags is 2"));
  EXPECT_EQ(fake.launched, 0U);
  EXPECT_EQ(status_with(at_page(1, 16), at_page(2, 12), at_page(3, 48)), TILEHOUND_OK);
}

TEST_F(Plans, AnEmptyCallsPlanLaunchesNothing) {
  store({product_text(64), "hopper", described_gemm()});
  const Context context = open();
  EXPECT_EQ(run_once(context, product(0), {}), TILEHOUND_OK);
  EXPECT_EQ(run_once(context, product(0), {}, TILEHOUND_PLAN_TUNED_ONLY), TILEHOUND_OK);
  EXPECT_EQ(fake.launched, 0U);
  EXPECT_EQ(context.stats().empty, 2U);
}

TEST_F(Plans, ATunedOnlyPlanSaysWhyItHasNoKernelAndCompilesNone) {
  store({product_text(64), "hopper", described_gemm(kAligned), {{"cublas", 20}, {"lt_tuned", 5}}});
  store({product_text(512), "hopper", described_gemm(), {{"cublas", 9.8}}});
  const Context context = open(TILEHOUND_COMPILE_SYNC);
  tilehound_gemm_args misaligned = product(64);
  misaligned.a = at_page(1, 2);
  const Pointers operands{at_page(1), at_page(2), nullptr, nullptr, at_page(3)};
  for (const auto& [args, miss] : {std::pair{product(64, 72), TILEHOUND_MISS_UNTUNED},
                                   {product(100), TILEHOUND_MISS_OUT_OF_RANGE},
                                   {misaligned, TILEHOUND_MISS_OPERANDS},
                                   {product(512), TILEHOUND_MISS_SLOWER}}) {
    const tilehound_choice choice = context.plan("gemm", &args, TILEHOUND_PLAN_TUNED_ONLY).choice();
    EXPECT_EQ(choice.source, TILEHOUND_SOURCE_NONE) << miss;
    EXPECT_EQ(choice.miss, miss);
    EXPECT_TRUE(refused(run_once(context, args, operands, TILEHOUND_PLAN_TUNED_ONLY), TILEHOUND_NO_KERNEL,
                        "without TILEHOUND_PLAN_TUNED_ONLY"));
  }
  EXPECT_EQ(context.stats().kernels_compiled + fake.launched, 0U);
  launch_of(
      [&] { EXPECT_EQ(run_once(context, product(40), operands, TILEHOUND_PLAN_TUNED_ONLY), TILEHOUND_OK); });
}

TEST_F(Plans, AttentionThatIsSlowerThanItsBaselineGetsNoTunedOnlyPlan) {
  store({"attention:heads=1,q=64,d=64,dtype=bf16", "flash", described_attention(), {{"cudnn", 20}}});
  store({"attention:heads=1,q=512,d=64,dtype=bf16", "flash", described_attention(), {{"cudnn", 5}}});
  const Context context = open();
  for (const auto& [length, miss] : {std::pair{64, TILEHOUND_MISS_NONE}, {512, TILEHOUND_MISS_SLOWER}}) {
    const tilehound_attention_args args = one_head(length, length);
    EXPECT_EQ(context.plan("attention", &args, TILEHOUND_PLAN_TUNED_ONLY).choice().miss, miss);
  }
}

TEST_F(Plans, NotEvenTheFirstRunAllocates) {
  const std::string with_maps = kCutting + ", .a_box = {64, 64}, .b_box = {64, 64}";
  store({product_text(64, 64, 32768), "hopper:parts=4", described_gemm(with_maps)});
  store({"attention:heads=1,q=64,d=64,dtype=bf16", "flash", described_attention()});
  const Context context = open();
  const tilehound_gemm_args gemm = product(64, 64, 32768);
  const tilehound_attention_args attention = one_head(64, 64);
  const size_t at_first = runtime::allocations_so_far();
  const std::array plans{context.plan("gemm", &gemm), context.plan("attention", &attention)};
  const size_t planned = runtime::allocations_so_far();
  for (const uintptr_t page : {10, 20}) {
    const Pointers operands{at_page(page), at_page(page + 1), at_page(page + 2), at_page(page + 3),
                            at_page(page + 4)};
    for (const Plan& plan : plans) plan.run(operands.data(), at_page(99));
  }
  EXPECT_EQ(runtime::allocations_so_far(), planned);
  EXPECT_GT(planned, at_first);
  EXPECT_EQ(fake.launched, 6U);
}

class GatedHalves : public OnFakeGpu {
 protected:
  static constexpr const char* kGated = "gemm:m=64,n=128,k=64,epilogue=bias+swiglu";
  static constexpr int kHalfBytes = 64 * 64 * 2;

  static jit::CubinPtr described_gated(const std::string& fields) {
    const GemmKind kind = gemm::shape_of(*parse_problem(kGated))->kind;
    return described_gemm(fields,
                          formatted("{{.bias = true, .formula = {}}}", gemm::formula_source(kind.formula)));
  }

  static tilehound_gemm_args gated(const void* b_up, const void* bias_up) {
    tilehound_gemm_args args = product(64, 128);
    args.ldd = 64;
    args.epilogue = "bias+swiglu";
    args.bias = at_page(4);
    args.b_up = b_up;
    args.bias_up = bias_up;
    return args;
  }
};

TEST_F(GatedHalves, AKernelThatIgnoresTheirDistanceNeverGetsThem) {
  store({kGated, "hopper", described_gated("")});
  const Context context = open();
  launch_of([&] { context.gemm(gated(nullptr, nullptr)); });
  // The last lie side by side now, and need not when their plan runs.
  for (const tilehound_gemm_args& args : {gated(at_page(5), nullptr), gated(nullptr, at_page(6)),
                                          gated(at_page(2, kHalfBytes), at_page(4, 128))}) {
    EXPECT_TRUE(refused(tilehound_gemm(context.get(), &args, nullptr), TILEHOUND_NO_KERNEL,
                        "cannot take these pointers"));
    EXPECT_THROW(context.plan("gemm", &args), Failure);
  }
  EXPECT_EQ(fake.launched, 1U);
}

TEST_F(GatedHalves, OnePlanFollowsThemInEitherOrder) {
  store({kGated, "hopper", described_gated(", .b_box = {64, 64}, .separate_halves = 1")});
  const Context context = open();
  const tilehound_gemm_args args = gated(at_page(5), at_page(6));
  const Plan plan = context.plan("gemm", &args);
  for (const int pages : {3, -3, 3}) {
    Pointers operands{at_page(1), at_page(10), nullptr, at_page(20), at_page(3)};
    operands[10] = at_page(10 + pages);
    operands[11] = at_page(20 - pages);
    const auto params = argument_of<GemmParams>([&] { plan.run(operands.data()); });
    EXPECT_EQ(2 * params.up_shift, pages * (1 << 20) - kHalfBytes);
    EXPECT_EQ(2 * params.up_bias_shift, -pages * (1 << 20) - 128);
    EXPECT_EQ(params.up_first, int{pages < 0});
  }
}

TEST_F(GatedHalves, EachFaultIsNamed) {
  const auto check = [](const tilehound_gemm_args& args) { return tilehound_check("gemm", &args); };
  EXPECT_TRUE(refused(check(gated(at_page(5, 1), nullptr)), TILEHOUND_BAD_ARGUMENT, "b_up is 0x500001"));
  EXPECT_TRUE(refused(check(gated(at_page(3), nullptr)), TILEHOUND_BAD_ARGUMENT, "the same memory as b_up"));
  EXPECT_TRUE(refused(check(gated(at_page(1 << 21), nullptr)), TILEHOUND_UNSUPPORTED, "1 TiB or more apart"));
  tilehound_gemm_args args = gated(nullptr, at_page(6));
  args.epilogue = "swiglu";
  args.bias = nullptr;
  EXPECT_TRUE(refused(check(args), TILEHOUND_BAD_ARGUMENT, "bias is null"));
  args = product(64);
  args.b_up = at_page(5);
  EXPECT_TRUE(refused(check(args), TILEHOUND_BAD_ARGUMENT, "the epilogue has none"));
}

}  // namespace
}  // namespace tilehound
