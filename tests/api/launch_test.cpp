#include <cublasLt.h>

#include "api/fixture.hpp"
#include "attention/launch.h"
#include "base/subprocess.hpp"
#include "ops/gemm/kernel.hpp"
#include "ops/trial.hpp"
#include "ops/workbench.hpp"
#include "support/child.hpp"
#include "vendor/cublas.hpp"

namespace tilehound {
namespace {

class Launches : public OnFakeGpu {
 protected:
  // Twice as fast as the own kernel. The stand-in keeps an algorithm's attributes in its words.
  static Baseline algorithm_with(cublasLtReductionScheme_t scheme) {
    cublasLtMatmulAlgo_t algorithm{};
    algorithm.data[CUBLASLT_ALGO_CONFIG_REDUCTION_SCHEME] = scheme;
    return {"lt_tuned", 5, vendor::to_recipe(std::bit_cast<vendor::Algorithm>(algorithm))};
  }
};

TEST_F(Launches, CublasLtIsServedOnlyWhereItSumsInFp32) {
  for (const auto& [scheme, served] : {std::pair{CUBLASLT_REDUCTION_SCHEME_NONE, 1U},
                                       {CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE, 1U},
                                       {CUBLASLT_REDUCTION_SCHEME_INPLACE, 0U},
                                       {CUBLASLT_REDUCTION_SCHEME_OUTPUT_TYPE, 0U}}) {
    store({product_text(64), "hopper", described_gemm(), {algorithm_with(scheme)}, vendor::cublas_version()});
    const Context context = open();
    context.gemm(product(64));
    EXPECT_EQ(context.stats().cublaslt, served) << scheme;
    EXPECT_EQ(context.stats().winner, 1 - served) << scheme;
  }
}

TEST_F(Launches, APlanThatChoseCublasLtRunsOnPointersThatCublasLtWasNotTimedOn) {
  store({product_text(64),
         "hopper",
         described_gemm(),
         {{"cublas", 6}, algorithm_with(CUBLASLT_REDUCTION_SCHEME_NONE)},
         vendor::cublas_version()});
  const Context context = open();
  const tilehound_gemm_args args = product(64);
  const Pointers operands{at_page(1, 16), at_page(2), nullptr, nullptr, at_page(3)};
  for (const int32_t flags : {0, int{TILEHOUND_PLAN_TUNED_ONLY}}) {
    const Plan plan = context.plan("gemm", &args, flags);
    EXPECT_EQ(plan.choice().source, TILEHOUND_SOURCE_CUBLASLT);
    launch_of([&] { EXPECT_NO_THROW(plan.run(operands.data())) << flags; });
  }
}

TEST_F(Launches, ABatchInvariantCallGetsNeitherCublasLtNorASplitOfK) {
  store({product_text(64, 64, 4096),
         "hopper:parts=4",
         described_gemm(kCutting),
         {algorithm_with(CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE)},
         vendor::cublas_version()});
  store({product_text(4096), "hopper", described_gemm()});
  const Context context = open();
  tilehound_gemm_args args = product(64, 64, 4096);
  args.scratch = at_page(99);
  args.scratch_bytes = TILEHOUND_MAX_SCRATCH_BYTES;
  EXPECT_EQ(context.choice(args).source, TILEHOUND_SOURCE_CUBLASLT);
  args.batch_invariant = 1;
  EXPECT_STREQ(context.choice(args).config, "hopper");
  EXPECT_EQ(launch_of([&] { context.gemm(args); }).blocks, 1U);
}

TEST_F(Launches, TheWinnerQueryGivesTheSpeedupEvenWhereItIsALoss) {
  store({product_text(64), "hopper", described_gemm(), {{"cublas", 20}, {"lt_tuned", 5}}});
  store({product_text(512), "hopper", described_gemm(), {{"cublas", 5}}});
  const Context context = open();
  const auto answer = [&](int m) {
    const tilehound_winner winner = context.winner(product(m));
    return std::tuple(winner.source, winner.miss, winner.speedup, winner.noise);
  };
  EXPECT_EQ(answer(64), std::tuple(TILEHOUND_SOURCE_WINNER, TILEHOUND_MISS_NONE, 2, 0.01));
  EXPECT_EQ(answer(40), std::tuple(TILEHOUND_SOURCE_RANGE, TILEHOUND_MISS_NONE, 2, 0.01));
  EXPECT_EQ(answer(512), std::tuple(TILEHOUND_SOURCE_WINNER, TILEHOUND_MISS_NONE, 0.5, 0.01));
  EXPECT_EQ(answer(100), std::tuple(TILEHOUND_SOURCE_NONE, TILEHOUND_MISS_OUT_OF_RANGE, 0, 0));
}

// Release b834ad9 asked for a dependent launch with every pdl but 0.
TEST_F(Launches, AStoredKernelThatLetsTheNextStartAtOnceDoesNotStartEarly) {
  const jit::CubinPtr released = described_gemm(", .dependent_launch = 1");
  for (const auto& [config, early] : {std::pair{"hopper:band=8,pdl=1,evict=2", true},
                                      {"hopper:band=8,pdl=2,evict=2", false},
                                      {"hopper:band=8,pdl=3", true},
                                      {"hopper:band=8,pdl=2", false}}) {
    store({product_text(64), config, released});
    EXPECT_EQ(launch_of([&] { open().gemm(product(64)); }).dependent, early) << config;
  }
}

TEST_F(Launches, TheRefereeLaunchesAStoredKernelAsItIsServed) {
  Workbench workbench(0);
  for (const auto& [pdl, early] : {std::pair{1, true}, {2, false}}) {
    const db::Winner winner =
        store_winner(database, {product_text(64), formatted("hopper:band=8,pdl={}", pdl),
                                described_gemm(formatted(", .band = {}, .dependent_launch = 1", pdl))});
    const jit::CubinPtr cubin = db::Database(database, db::Database::Access::kRead).cubin(winner);
    const std::unique_ptr<Trial> trial = parse_problem(product_text(64))->trial(workbench);
    EXPECT_EQ(launch_of([&] { trial->call (*cubin)(0); }).dependent, early) << pdl;
  }
}

// Emitted kernels and new candidates go by the description alone.
TEST_F(Launches, TodaysKernelThatLetsTheNextStartAtOnceDoesNotAskToStartEarly) {
  for (const auto& [pdl, early] : {std::pair{1, 1}, {2, 0}}) {
    const Config config = parse_config(formatted("hopper:tile_m=64,tile_n=8,consumers=1,pdl={}", pdl));
    const jit::CubinPtr cubin =
        jit::compile(parse_problem(product_text(64))->program(gpu::query_device(0), config));
    EXPECT_EQ(gemm::read_launch(*cubin).dependent_launch, early);
  }
}

TEST_F(Launches, AKernelThatTheDriverWillNotLoadIsUnavailable) {
  store({product_text(64), "hopper", described_gemm()});
  const Context context = open();
  const tilehound_gemm_args args = product(64);
  for (const CUresult result : {CUDA_ERROR_INVALID_IMAGE, CUDA_ERROR_NO_BINARY_FOR_GPU}) {
    fake.loading = result;
    EXPECT_TRUE(
        refused(tilehound_gemm(context.get(), &args, nullptr), TILEHOUND_UNAVAILABLE, "tilehound doctor"));
  }
  fake.loading = CUDA_SUCCESS;
  launch_of([&] { context.gemm(args); });
}

TEST_F(Launches, ACallRunsInItsStreamsContextWithABlockForEachOfItsSms) {
  constexpr int kRows = 64 * FakeGpu::kSms * FakeGpu::kGreenSms;
  store({product_text(kRows), "hopper", described_gemm(", .blocks_per_sm = 1")});
  // What it loads into a green context is never freed, so it stays within a leak checker's reach.
  static const Context& context = *new Context(open());
  const gpu::Context primary(0);
  const tilehound_gemm_args args = product(kRows);
  const Pointers operands{args.a, args.b, nullptr, nullptr, args.d};
  const Plan plan = context.plan("gemm", &args);
  const auto expect_in = [&](CUcontext expected, unsigned sms, CUstream stream) {
    for (const FakeGpu::Launch& launch : {launch_of([&] { context.gemm(args, stream); }),
                                          launch_of([&] { plan.run(operands.data(), nullptr, stream); })}) {
      EXPECT_EQ(std::tie(launch.runs_in, launch.loaded_in, launch.blocks), std::tie(expected, expected, sms));
    }
  };

  expect_in(primary.get(), FakeGpu::kSms, nullptr);
  const gpu::InsideContext outer(primary.get());
  const gpu::Stream primary_stream = gpu::make_stream();
  gpu::Stream green_stream;
  {
    const gpu::InsideContext inner(fake.green_context);
    green_stream = gpu::make_stream();
    expect_in(fake.green_context, FakeGpu::kGreenSms, nullptr);
    expect_in(primary.get(), FakeGpu::kSms, primary_stream.get());
  }
  expect_in(fake.green_context, FakeGpu::kGreenSms, green_stream.get());
  expect_in(primary.get(), FakeGpu::kSms, nullptr);
}

// A process describes its GPU only once.
const ChildCommand kCountPairs("count-pairs", [](const std::vector<std::string>& arguments) {
  fake_gpu().loading = static_cast<CUresult>(std::stoi(arguments.at(0)));
  send_to_parent(std::to_string(gpu::query_device(0).clusters[2]));
  return 0;
});

TEST_F(Launches, AGpuWhoseDriverWillNotLoadPtxIsStillDescribed) {
  for (const CUresult result :
       {CUDA_ERROR_JIT_COMPILER_NOT_FOUND, CUDA_ERROR_INVALID_IMAGE, CUDA_ERROR_NO_BINARY_FOR_GPU}) {
    EXPECT_EQ(Subprocess({"count-pairs", std::to_string(result)}).receive(std::chrono::minutes(1)).text, "66")
        << result;
  }
}

TEST_F(Launches, AGreenStreamIsFoundOnCuda12AndAStreamOfNoKnownContextIsAnError) {
  store({product_text(64), "hopper", described_gemm()});
  static const Context& context = *new Context(open());
  const gpu::Stream stream = [&] {
    const gpu::InsideContext inside(fake.green_context);
    return gpu::make_stream();
  }();
  const tilehound_gemm_args args = product(64);
  fake.green_stream_query = CUDA_ERROR_NOT_SUPPORTED;
  EXPECT_EQ(launch_of([&] { context.gemm(args, stream.get()); }).loaded_in, fake.green_context);
  fake.green_stream_query = CUDA_ERROR_INVALID_HANDLE;
  EXPECT_TRUE(
      refused(tilehound_gemm(context.get(), &args, stream.get()), TILEHOUND_GPU_ERROR, "stream's context"));
}

TEST_F(Launches, AGreenContextThatIsTooSmallForTheWinnersClusterGetsAKernelThatFits) {
  store({product_text(16, 64, 8192), "hopper:split_k=8", described_gemm(", .cluster_k = 8")});
  store({product_text(4096), "hopper:split_k=2", described_gemm(", .cluster_k = 2")});
  static const Context& stored_only = *new Context(open());
  static const Context& compiling = *new Context(open(TILEHOUND_COMPILE_SYNC));
  const tilehound_gemm_args args = product(16, 64, 8192);
  const Pointers operands{args.a, args.b, nullptr, nullptr, args.d};
  const Plan plan = stored_only.plan("gemm", &args);
  EXPECT_STREQ(plan.choice().config, "hopper:split_k=8");

  const gpu::InsideContext inside(fake.tiny_context);
  EXPECT_EQ(launch_of([&] { stored_only.gemm(args); }).blocks, 2U);
  EXPECT_EQ(launch_of([&] { plan.run(operands.data()); }).blocks, 2U);
  EXPECT_EQ(launch_of([&] { compiling.gemm(args); }).loaded_in, fake.tiny_context);
  EXPECT_EQ(compiling.choice(args).source, TILEHOUND_SOURCE_FIRST_CHOICE);
  EXPECT_NE(compiling.choice(args).config,
            to_string(parse_problem(product_text(16))->general_config(gpu::query_device(0))));
}

TEST_F(Launches, TheLongestLengthsThatACallerStatesDoNotBoundTheKernel) {
  store({"attention:heads=1,q=64,d=64,dtype=bf16", "flash", described_attention()});
  tilehound_attention_args args = one_head(16, 256);
  args.query_starts = args.key_starts = static_cast<int32_t*>(at_page(5));
  args.total_queries = 100;
  args.total_keys = 600;
  const auto params = argument_of<AttentionParams>([&] { open().attention(args); });
  EXPECT_EQ(std::pair(params.queries, params.keys), std::pair(100, 600));
}

TEST_F(Launches, AKernelWithoutAFeatureNeverTakesACallThatHasIt) {
  store({"attention:heads=1,q=64,d=64,dtype=bf16", "flash", described_attention()});
  using Args = tilehound_attention_args;
  for (const auto add : {+[](Args& args) { args.softcap = 2; }, +[](Args& args) { args.sinks = at_page(5); },
                         +[](Args& args) { args.key_ranges = static_cast<int32_t*>(at_page(5)); }}) {
    Args args = one_head(64, 64);
    add(args);
    EXPECT_TRUE(refused(tilehound_attention(open().get(), &args, nullptr), TILEHOUND_NO_KERNEL, "no kernel"));
  }
}

// 40 pages of 48 tokens, for 3 sequences.
tilehound_attention_args paged_head() {
  tilehound_attention_args args = one_head(1, 960);
  args.batch = args.total_queries = 3;
  args.k_strides.batch = args.v_strides.batch = int64_t{48} * 64;
  args.query_starts = args.key_lengths = args.block_table = static_cast<int32_t*>(at_page(5));
  args.block_table_width = args.block_table_stride = 20;
  args.pages = 40;
  args.page_size = 48;
  return args;
}

TEST_F(Launches, APagedCallFillsTheGpuAndGivesItsKernelsTheScales) {
  tilehound_attention_args args = paged_head();
  args.cache_type = TILEHOUND_E4M3;
  args.k_scale = 0.25F;
  args.v_scale = 0.5F;
  const Context context({.struct_size = sizeof(tilehound_options), .path = ""});
  const auto params = argument_of<AttentionParams>([&] { context.attention(args); });
  EXPECT_EQ(std::pair(params.scale, params.cache.value_scale), std::pair(0.25F / 8, 0.5F));
  EXPECT_EQ(std::tuple(params.total_keys, params.paged_schedule.box_tokens, params.v_strides.batch),
            std::tuple(960, 16, 48 * 64));
  EXPECT_EQ(params.schedule.units, 0U) << "there is no scratch memory";

  args.scratch = at_page(6);
  args.scratch_bytes = context.attention_scratch_bytes(args);
  fake.launched = 0;
  context.attention(args);
  ASSERT_EQ(fake.launched, 2U);
  EXPECT_TRUE(fake.launches[0].blocks == FakeGpu::kSms && fake.launches[1].blocks == FakeGpu::kSms &&
              fake.launches[1].dependent);
}

TEST_F(Launches, EachFaultOfAPagedCallIsNamed) {
  using Args = tilehound_attention_args;
  for (const auto& [plant, message] : std::vector<std::pair<void (*)(Args&), const char*>>{
           {[](Args& args) { args.block_table = nullptr; }, "need a block_table"},
           {[](Args& args) { args.key_lengths = nullptr; }, "needs query_starts and key_lengths"},
           {[](Args& args) { args.pages = 0; }, "pages 0"},
           {[](Args& args) { args.block_table_stride = -1; }, "block_table_stride is -1"},
           {[](Args& args) { args.page_size = 8; }, "the page size is 8"},
           {[](Args& args) { args.cache_type = TILEHOUND_E5M2; }, "cache_type must be"},
           {[](Args& args) { args.k_strides.batch += 4; }, "aligned to 16"},
           {[](Args& args) { args.v_scale = -1; }, "v_scale is -1"}}) {
    Args args = paged_head();
    plant(args);
    const tilehound_status status = tilehound_attention(nullptr, &args, nullptr);
    EXPECT_TRUE(refused(status, status, message));
  }
}

}  // namespace
}  // namespace tilehound
