// Epilogues, FP8 and groups through the C API.
#include "ops/gemm/vendor_solution.hpp"
#include "runtime/allocations.hpp"
#include "runtime/engine.hpp"
#include "runtime/fused_product.hpp"

namespace tilehound::runtime {
namespace {

constexpr TestEpilogue kBiasReluResidual{
    "bias+relu+residual", [](const EpilogueTerms& t) { return std::max(t.acc + t.bias, 0.0F) + t.residual; }};
constexpr TestEpilogue kBiasReglu{
    "bias+reglu", [](const EpilogueTerms& t) { return std::max(t.acc + t.bias, 0.0F) * (t.up + t.up_bias); }};
constexpr TestEpilogue kScaledExpression{
    "Min(acc * row_scale, 4) - column_scale",
    [](const EpilogueTerms& t) { return std::min(t.acc * t.row_scale, 4.0F) - t.column_scale; }};

class GpuFusedCalls : public OnGpu {
 protected:
  void expect_right(const std::vector<FusedCase>& cases) const {
    std::vector<FusedProduct> products;
    std::vector<std::unique_ptr<Call>> calls;
    for (const FusedCase& spec : cases)
      calls.push_back(
          std::make_unique<gemm::GemmCall>(call_of(products.emplace_back(spec, stream.get()).args())));
    compile_ahead(calls);
    const Context context;
    for (size_t i = 0; i < cases.size(); ++i) {
      const FusedProduct& product = products[i];
      const std::string problem = formatted("case {}, {}", i, calls[i]->problem().label());
      try {
        context.gemm(product.args(), stream.get());
        const std::string_view config = context.choice(product.args()).config;
        EXPECT_TRUE(product.is_right()) << problem << " with " << config;
        EXPECT_TRUE(gpu::query_device(0).compute != 90 || config.starts_with(cases[i].family))
            << problem << " with " << config;
      } catch (const Failure& failure) {
        ADD_FAILURE() << problem << ": " << failure.what();
      }
    }
  }
};

class GpuFp8Calls : public GpuFusedCalls {
 protected:
  void SetUp() override {
    GpuFusedCalls::SetUp();
    if (!IsSkipped() && !HasFailure() && gpu::query_device(0).compute != 90)
      GTEST_SKIP() << "FP8 needs sm_90";
  }
};

TEST_F(GpuFusedCalls, EpiloguesByNameAndByExpression) {
  expect_right({{130, 136, 72, kBiasReluResidual},
                {1, 105, 107, kBiasReluResidual, TILEHOUND_F16},
                {16, 16, 0, kBiasReluResidual},
                {33, 288, 136, kBiasReglu},
                {.m = 33, .n = 70, .k = 41, .epilogue = kBiasReglu, .layout = TILEHOUND_LAYOUT_NN},
                {.m = 40, .n = 72, .k = 64, .epilogue = kScaledExpression, .batch = 3}});
}

TEST_F(GpuFusedCalls, EmptyAndRaggedGroups) {
  const std::vector<int32_t> rows = {162, 0, 2577, 446, 0, 83};
  expect_right({{.m = 3268, .n = 72, .k = 64, .rows = rows},
                {.m = 3300, .n = 64, .k = 40, .epilogue = kBiasReglu, .a_type = TILEHOUND_F16, .rows = rows},
                {.m = 3268,
                 .n = 40,
                 .k = 72,
                 .epilogue = kBiasReluResidual,
                 .rows = rows,
                 .layout = TILEHOUND_LAYOUT_NN},
                {.m = 9, .n = 13, .k = 21, .rows = {0, 0, 8}},
                {.m = 9, .n = 72, .k = 64, .rows = {7}},
                {.m = 9, .n = 72, .k = 64, .rows = {0, 0}}});
}

TEST_F(GpuFusedCalls, AGatedPairsHalvesAreTakenWhereTheyLieInEitherOrder) {
  std::vector<FusedCase> cases;
  for (const int64_t order : {1, -1}) {
    for (FusedCase spec :
         {FusedCase{.m = 5, .n = 288, .k = 136, .halves_gap = 24, .family = "hopper"},
          {.m = 130,
          .n = 272,
          .k = 72,
          .batch = 2,
          .d_type = TILEHOUND_BF16,
          .halves_gap = 8,
          .family = "hopper"},
          {.m = 90, .n = 96, .k = 64, .rows = {50, 0, 33}, .halves_gap = 8, .family = "hopper"},
          {.m = 33, .n = 288, .k = 136, .halves_gap = 3, .family = "portable"},
          {.m = 33, .n = 80, .k = 48, .layout = TILEHOUND_LAYOUT_NN, .halves_gap = 8, .family = "portable"},
          {.m = 33,
          .n = 70,
          .k = 41,
          .layout = TILEHOUND_LAYOUT_NN,
          .batch = 2,
          .halves_gap = 1,
          .family = "portable"}}) {
      spec.epilogue = kBiasReglu;
      spec.halves_gap *= order;
      cases.push_back(spec);
    }
  }
  expect_right(cases);
}

TEST_F(GpuFp8Calls, EveryScalingWithItsOwnStrides) {
  constexpr int32_t kE4 = TILEHOUND_E4M3;
  constexpr int32_t kE5 = TILEHOUND_E5M2;
  expect_right({{16, 32, 32, {}, kE4, kE4, TILEHOUND_SCALING_TENSOR},
                {15, 33, 16, {}, kE5, kE5, TILEHOUND_SCALING_TENSOR},
                {17, 40, 48, kBiasReluResidual, kE4, kE5, TILEHOUND_SCALING_ROW, {}, TILEHOUND_LAYOUT_TN, 2},
                {1, 264, 272, {}, kE4, kE4, TILEHOUND_SCALING_BLOCK},
                {300, 136, 144, {}, kE4, kE4, TILEHOUND_SCALING_BLOCK, {162, 0, 131}},
                {300, 48, 32, kBiasReglu, kE4, kE4, TILEHOUND_SCALING_TENSOR, {162, 0, 131}}});
}

TEST_F(GpuFusedCalls, ACapturedCallFollowsTheGroupsAndAWarmOneAllocatesNothing) {
  FusedProduct product({.m = 300, .n = 64, .k = 40, .epilogue = kBiasReglu, .rows = {100, 0, 200}},
                       stream.get());
  Engine engine({.path = ""});
  const auto call = [&] { engine.launch(call_of(product.args()), stream.get()); };
  const gpu::Graph graph = gpu::capture(stream.get(), call);
  for (const std::vector<int32_t>& rows : {std::vector{100, 0, 200}, {1, 299, 0}}) {
    product.set_rows(rows);
    gpu::check(gpu::driver().cuGraphLaunch(graph.get(), stream.get()), "launching the graph");
    EXPECT_TRUE(product.is_right());
  }
  const size_t before = allocations_so_far();
  call();
  EXPECT_EQ(allocations_so_far(), before);
  EXPECT_TRUE(product.is_right());
}

TEST(FusedArguments, AnEpilogueIsKnownByItsTextAndParsedOnce) {
  std::string text = "relu";
  tilehound_gemm_args args = args_for_query({4, 8, 16});
  args.epilogue = text.data();
  EXPECT_EQ(gemm::epilogue_name(call_of(args).kind()), "relu");
  text.replace(0, 2, "si");
  EXPECT_EQ(gemm::epilogue_name(call_of(args).kind()), "silu");
  const size_t before = allocations_so_far();
  call_of(args);
  EXPECT_EQ(allocations_so_far(), before);
}

TEST(FusedArguments, CublasLtGetsOnlyScalesThatLieAsItWantsThem) {
  tilehound_gemm_args args = args_for_query({8, 256, 512});
  args.a_type = args.b_type = TILEHOUND_E4M3;
  args.scaling = TILEHOUND_SCALING_BLOCK;
  args.a_scales = {.line_stride = 1, .block_stride = 8};
  args.b_scales = {.line_stride = 4, .block_stride = 1};
  const gemm::Shape tuned = call_of(args, Purpose::kQuery).shape();
  EXPECT_TRUE(gemm::is_as_tuned(call_of(args, Purpose::kQuery), {}, tuned));
  args.a_scales = {.line_stride = 4, .block_stride = 1};
  EXPECT_FALSE(gemm::is_as_tuned(call_of(args, Purpose::kQuery), {}, tuned));
}

}  // namespace
}  // namespace tilehound::runtime
