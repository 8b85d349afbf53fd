// The SM limit and batch invariance: which configs they leave, and what those do on a GPU.
#include <algorithm>
#include <cmath>
#include <map>
#include <random>
#include <set>

#include "jit/pool.hpp"
#include "ops/gemm/kernel.hpp"
#include "ops/gemm/problem.hpp"
#include "ops/gemm/space.hpp"
#include "runtime/options.hpp"
#include "runtime/product.hpp"
#include "support/environment.hpp"
#include "support/errors.hpp"

namespace tilehound::runtime {
namespace {

constexpr Constraints kInvariant{.batch_invariant = true};

int knob_value(const Config& config, std::string_view name) {
  const auto& knobs = config.family->knobs;
  const auto knob = std::ranges::find(knobs, name, &Knob::name);
  return knob == knobs.end() ? 1 : config.values.at(knob - knobs.begin());
}

std::vector<Candidate> ranked_and_neighbours(const Problem& problem, const Target& target) {
  std::vector<Candidate> all = problem.rank(target, 8);
  std::ranges::move(problem.neighbours(target, all.at(0).config), std::back_inserter(all));
  return all;
}

TEST(ConstraintsText, KeysWithoutThemStayAndKeysWithThemReadBack) {
  EXPECT_EQ(to_string(Objective{}), "mixed");
  EXPECT_EQ(to_string(Objective{.mode = Mode::kServer}), "server:gap_us=5000");
  for (const char* key :
       {"mixed:sms=100", "offline:batch_invariant=1", "server:gap_us=0,sms=8,batch_invariant=1"})
    EXPECT_EQ(to_string(parse_objective(key)), key);
}

TEST(ConstraintsText, AnOptionOfZeroMeansTheEnvironment) {
  tilehound_options options = tilehound_default_options();
  {
    const ScopedVariable sms(kSmsVariable, "100");
    const ScopedVariable invariant(kBatchInvariantVariable, "1");
    EXPECT_EQ(read_options(nullptr).constraints, (Constraints{100, true}));
    options.sms = 64;
    EXPECT_EQ(read_options(&options).constraints, (Constraints{64, true}));
  }
  options.batch_invariant = 1;
  options.struct_size = offsetof(tilehound_options, sms);
  EXPECT_EQ(read_options(&options).constraints, Constraints{}) << "an older program has neither field";
  options = {.struct_size = sizeof options, .sms = -1};
  EXPECT_TRUE(fails_with(Cause::kBadInput, "sms is -1", [&] { read_options(&options); }));
  const ScopedVariable word(kBatchInvariantVariable, "yes");
  EXPECT_TRUE(fails_with(Cause::kBadInput, kBatchInvariantVariable, [] { read_options(nullptr); }));
}

TEST(ConstrainedRanking, EveryTokenCountGetsOneFamilyAndNoSplitOfK) {
  for (const char* gpu : {"h100", "a100"}) {
    const Target target{gpu::named_device(gpu), {.constraints = kInvariant}};
    // In the last three, some token counts suit TMA and others do not.
    for (const char* fields :
         {"n=128,k=16384", "n=5460,k=64,epilogue=swiglu", "n=512,k=64,layout=nn,epilogue=swiglu",
          "n=105,k=4096,layout=nn", "n=1,k=4099", "n=64,k=8192,layout=nt", "n=64,k=8192,layout=tt"}) {
      std::set<const Family*> families;
      for (const int m : {1, 7, 64, 1000}) {
        const ProblemPtr problem = parse_problem(formatted("gemm:m={},{}", m, fields));
        for (const auto& [config, us] : ranked_and_neighbours(*problem, target)) {
          families.insert(config.family);
          for (const char* knob : {"split_k", "parts", "max_parts"})
            EXPECT_EQ(knob_value(config, knob), 1) << to_string(config);
        }
      }
      EXPECT_EQ(families.size(), 1U) << fields << " on " << gpu;
    }
  }
}

TEST(ConstrainedRanking, OnlyAPersistentKernelMayHaveMoreTilesThanTheSmLimit) {
  for (const int sms : {1, 7, 100}) {
    const Target target{gpu::named_device("h100"), {.constraints = {sms}}};
    for (const int m : {1, 100, 4096}) {
      const ProblemPtr problem = gemm::make_problem({m, 1024, 8192});
      for (const auto& [config, us] : ranked_and_neighbours(*problem, target)) {
        const auto knob = [&config = config](std::string_view name) { return knob_value(config, name); };
        const bool persistent = config.family->name == "hopper" && knob("split_k") == 1;
        const int blocks =
            persistent ? knob("cluster_m") * knob("cluster_n")
                       : ceil_div(m, knob("tile_m")) * ceil_div(1024, knob("tile_n")) * knob("split_k");
        EXPECT_LE(blocks, sms) << to_string(config);
        EXPECT_EQ(knob("parts") * knob("max_parts") * knob("blocks"), 1) << to_string(config);
      }
    }
  }
}

TEST(ConstrainedRanking, HalfTheSmsArePredictedToTakeAboutTwiceAsLong) {
  const ProblemPtr problem = gemm::make_problem({8192, 8192, 8192});
  const auto us = [&](int sms) {
    return problem->rank({gpu::named_device("h100"), {.constraints = {sms}}}, 1).at(0).predicted_us;
  };
  EXPECT_NEAR(us(66) / us(0), 2, 0.4);
  const Target ampere{gpu::named_device("a100"), {.constraints = {66}}};
  EXPECT_TRUE(fails_with(Cause::kBadInput, "at most 66 SMs", [&] { problem->rank(ampere, 1); }));
}

// Normal random operands, of which a call takes some consecutive rows. Sums of these depend on their order.
class RandomRows {
 public:
  static constexpr int kM = 300;
  static constexpr int kN = 328;
  static constexpr int kK = 1064;  // Each tile_k pads it differently.

  struct Window {
    int first;
    int rows;
  };

  RandomRows(int32_t in, int32_t out, int32_t layout, bool bias)
      : a_(normal(in, kM * kK)),
        b_(normal(in, kN * kK)),
        bias_(normal(out, kN)),
        row_bytes_(size_t{kN} * (out == TILEHOUND_F32 ? 4 : 2)),
        d_(gpu::allocate(kM * row_bytes_)),
        scratch_(gpu::allocate(TILEHOUND_MAX_SCRATCH_BYTES)),
        args_{.struct_size = sizeof args_,
              .a_type = in,
              .b_type = in,
              .d_type = out,
              .layout = layout,
              .n = kN,
              .k = kK,
              .lda = kK,
              .b = b_.get(),
              .ldb = layout == TILEHOUND_LAYOUT_TN ? kK : kN,
              .d = d_.get(),
              .ldd = kN,
              .alpha = 0.7F,
              .bias = bias ? bias_.get() : nullptr,
              .batch = 1,
              .scratch = scratch_.get(),
              .scratch_bytes = TILEHOUND_MAX_SCRATCH_BYTES} {}

  tilehound_gemm_args args(Window window) const {
    tilehound_gemm_args args = args_;
    args.m = window.rows;
    args.a = a_.get() + int64_t{2} * kK * window.first;
    return args;
  }

  gemm::GemmCall call(Window window) const { return call_of(args(window)); }

  // The bytes of each row. `launch` uses the default stream.
  template <class Launch>
  std::vector<std::string> result(Window window, const Launch& launch) const {
    const gpu::Driver& driver = gpu::driver();
    std::string bytes(window.rows * row_bytes_, '\0');
    gpu::check(driver.cuMemsetD8Async(gpu::address(d_.get()), 0xff, bytes.size(), nullptr), "poisoning D");
    launch();
    gpu::check(driver.cuMemcpyDtoH(bytes.data(), gpu::address(d_.get()), bytes.size()), "reading D");
    std::vector<std::string> rows(window.rows);
    for (size_t row = 0; row < rows.size(); ++row) rows[row] = bytes.substr(row * row_bytes_, row_bytes_);
    return rows;
  }

  std::vector<std::string> result_of(const gemm::Kernel& kernel, Window window) const {
    const gemm::GemmCall given = call(window);
    return result(window,
                  [&] { kernel.launch(given.params_at(given.pointers(), given.scratch.memory), nullptr); });
  }

 private:
  static gpu::Memory normal(int32_t type, size_t count) {
    const size_t width = type == TILEHOUND_F32 ? 4 : 2;
    std::mt19937 random(count);
    std::normal_distribution<float> values;
    std::vector<std::byte> host(count * width);
    for (size_t i = 0; i < count; ++i) {
      const float value = values(random);
      store_element(&host[i * width], type, value + std::copysign(0.01F, value));  // Never subnormal.
    }
    gpu::Memory memory = gpu::allocate(host.size());
    gpu::check(gpu::driver().cuMemcpyHtoD(gpu::address(memory.get()), host.data(), host.size()), "uploading");
    return memory;
  }

  gpu::Memory a_, b_, bias_;
  size_t row_bytes_;
  gpu::Memory d_, scratch_;
  tilehound_gemm_args args_;
};

constexpr RandomRows::Window kAllRows{0, RandomRows::kM};

int differing_rows(const std::vector<std::string>& all, int first, const std::vector<std::string>& some) {
  int count = 0;
  for (size_t row = 0; row < some.size(); ++row) count += some[row] != all.at(first + row) ? 1 : 0;
  return count;
}

const std::vector<std::string> kUnsplitHopper = {"hopper:tile_m=128",
                                                 "hopper:tile_m=8,tile_n=64,tile_k=256,consumers=1,swap=1",
                                                 "hopper:tile_m=48,tile_k=128,swap=1,cluster_n=2,pdl=1",
                                                 "hopper:tile_m=64,tile_n=16,tile_k=128,consumers=1,blocks=2",
                                                 "hopper:tile_n=256,cluster_m=2,store=1",
                                                 "hopper:tile_m=192,tile_n=64,consumers=3,store=2,band=1",
                                                 "hopper:tile_m=64,swap=1,store=1"};
const std::vector<std::string> kUnsplitPortable = {
    "portable:tile_m=128", "portable:tile_m=16,tile_n=64,tile_k=128,warps=4",
    "portable:tile_m=64,tile_n=64,tile_k=64,warps=4,load_a=2,load_b=4,store=1"};

class GpuConstraints : public OnGpu {
 protected:
  // Those of `configs` that can run the call.
  static std::map<std::string, gemm::Kernel> load(const gemm::GemmCall& call,
                                                  const std::vector<std::string>& configs) {
    const gpu::Device device = gpu::query_device(0);
    jit::CompilePool pool(8);
    std::map<std::string, std::shared_future<jit::CubinPtr>> cubins;
    for (const std::string& text : configs) {
      if (const Config config = parse_config(text); call.problem().cannot_implement({device}, config).empty())
        cubins[text] = pool.submit(call.problem().program(device, config));
    }
    std::map<std::string, gemm::Kernel> kernels;
    for (const auto& [text, cubin] : cubins) kernels.try_emplace(text, *cubin.get(), device);
    return kernels;
  }

  static Context open_with(const Constraints& constraints) {
    return Context({.struct_size = sizeof(tilehound_options),
                    .path = "",
                    .sms = constraints.sms,
                    .batch_invariant = int32_t{constraints.batch_invariant}});
  }

  // In all the grids that the call launches.
  unsigned blocks_launched(const Context& context, const tilehound_gemm_args& args) const {
    const SharedLibrary library({"libcuda.so.1"}, "install the driver");
    struct {
      TILEHOUND_DECLARE_ENTRY(cuGraphGetNodes) TILEHOUND_DECLARE_ENTRY(cuGraphKernelNodeGetParams)
    } table;
    TILEHOUND_LOAD_ENTRY(cuGraphGetNodes)
    TILEHOUND_LOAD_ENTRY(cuGraphKernelNodeGetParams) CUgraph graph = nullptr;
    gpu::check(gpu::driver().cuStreamBeginCapture(stream.get(), CU_STREAM_CAPTURE_MODE_THREAD_LOCAL),
               "capturing");
    context.gemm(args, stream.get());
    gpu::check(gpu::driver().cuStreamEndCapture(stream.get(), &graph), "capturing");
    std::array<CUgraphNode, 4> nodes{};
    size_t count = nodes.size();
    gpu::check(table.cuGraphGetNodes(graph, nodes.data(), &count), "listing a graph's nodes");
    unsigned blocks = 0;
    for (size_t i = 0; i < count; ++i) {
      CUDA_KERNEL_NODE_PARAMS launch{};
      gpu::check(table.cuGraphKernelNodeGetParams(nodes.at(i), &launch), "reading a graph's node");
      blocks += launch.gridDimX * launch.gridDimY * launch.gridDimZ;
    }
    gpu::driver().cuGraphDestroy(graph);
    return blocks;
  }
};

TEST_F(GpuConstraints, AFamilysUnsplitConfigsGiveEveryRowTheSameBits) {
  // An f32 output shows every bit of a sum, and a 16-bit one can go through TMA.
  for (const RandomRows& data : {RandomRows(TILEHOUND_BF16, TILEHOUND_F32, TILEHOUND_LAYOUT_TN, false),
                                 RandomRows(TILEHOUND_F16, TILEHOUND_F32, TILEHOUND_LAYOUT_NN, true),
                                 RandomRows(TILEHOUND_F16, TILEHOUND_F16, TILEHOUND_LAYOUT_TN, true)}) {
    const GemmKind kind = data.call(kAllRows).kind();
    SCOPED_TRACE(gemm::make_problem({RandomRows::kM, RandomRows::kN, RandomRows::kK, 1, kind})->label());
    std::vector<std::vector<std::string>> of_each_family;
    for (const auto& configs : {kUnsplitPortable, kUnsplitHopper}) {
      const auto kernels = load(data.call(kAllRows), configs);
      if (kernels.empty()) continue;
      EXPECT_GE(kernels.size(), 3U);
      const auto& all = of_each_family.emplace_back(data.result_of(kernels.begin()->second, kAllRows));
      for (const auto& [config, kernel] : kernels) {
        for (const RandomRows::Window window : {kAllRows, {0, 1}, {299, 1}, {5, 7}, {3, 64}, {17, 129}}) {
          EXPECT_EQ(differing_rows(all, window.first, data.result_of(kernel, window)), 0)
              << config << " against " << kernels.begin()->first << ", " << window.rows << " rows from "
              << window.first;
        }
      }
    }
    // Nothing relies on the families agreeing, or on their not.
    std::printf("rows in which the families differ: %d\n",
                differing_rows(of_each_family.at(0), 0, of_each_family.back()));
  }
}

TEST_F(GpuConstraints, SplittingKChangesTheBits) {
  const RandomRows data(TILEHOUND_BF16, TILEHOUND_F32, TILEHOUND_LAYOUT_TN, false);
  for (const auto& [whole, split] : {std::pair{"portable:tile_m=128", "portable:tile_m=128,max_parts=4"},
                                     {"hopper:tile_m=128", "hopper:tile_m=128,split_k=2"},
                                     {"hopper:tile_m=128", "hopper:tile_m=128,parts=4"}}) {
    const auto kernels = load(data.call(kAllRows), {whole, split});
    if (kernels.empty()) continue;
    const auto unsplit = data.result_of(kernels.at(whole), kAllRows);
    EXPECT_GT(differing_rows(unsplit, 0, data.result_of(kernels.at(split), kAllRows)), RandomRows::kM / 2)
        << split;
  }
}

TEST_F(GpuConstraints, ABatchInvariantContextGivesARowTheSameBitsAtEveryTokenCount) {
  const RandomRows data(TILEHOUND_BF16, TILEHOUND_F32, TILEHOUND_LAYOUT_TN, false);
  std::vector<std::unique_ptr<Call>> calls;
  for (int m = 1; m <= RandomRows::kM; ++m)
    calls.emplace_back(std::make_unique<gemm::GemmCall>(data.call({0, m})))->batch_invariant = true;
  compile_ahead(calls);
  const Context context = open_with(kInvariant);
  const auto result = [&](RandomRows::Window window) {
    return data.result(window, [&] { context.gemm(data.args(window)); });
  };
  const std::vector<std::string> all = result(kAllRows);
  for (int m = 1; m < RandomRows::kM; ++m) {
    const RandomRows::Window window{m * 37 % (RandomRows::kM - m), m};
    ASSERT_EQ(differing_rows(all, window.first, result(window)), 0)
        << m << " rows from " << window.first << " with " << context.choice(data.args(window)).config;
  }
}

TEST_F(GpuConstraints, ACallStaysWithinTheSmLimitOrIsRefused) {
  if (gpu::query_device(0).compute != 90) GTEST_SKIP() << "only the Hopper family is persistent";
  const Context limited = open_with({.sms = 13});
  for (const Case& spec : {Case{1500, 1024, 128}, Case{16, 128, 8192}}) {
    const Product product(spec, size_t{32} << 20, arena, stream.get());
    EXPECT_GT(blocks_launched(open_with({}), product.args()), 13U) << describe(spec);
    EXPECT_LE(blocks_launched(limited, product.args()), 13U) << describe(spec);
    EXPECT_TRUE(gives_right_result(limited, spec, arena, stream.get()));
  }
  const Product unaligned({1500, 1024, 33}, 0, arena, stream.get());
  EXPECT_EQ(tilehound_gemm(limited.get(), &unaligned.args(), stream.get()), TILEHOUND_NO_KERNEL);
  EXPECT_NE(std::string(tilehound_last_error()).find("at most 13 SMs"), std::string::npos);
}

// The launcher keeps the tensor maps of its latest calls, and gives them new addresses.
TEST_F(GpuConstraints, OneKernelTakesCallsWhosePointersSizesStridesAndLimitsChange) {
  const tilehound_gemm_args query = args_for_query({200, 136, 72});
  const auto kernels = load(call_of(query, Purpose::kQuery), {"hopper:store=1"});
  if (kernels.empty()) GTEST_SKIP() << "only the Hopper family has tensor maps";
  std::array<Product::Arena, 2> arenas;
  std::mt19937 random(1);
  const auto one_of = [&](int64_t first, int64_t second) { return random() % 2 == 0 ? first : second; };
  for (int turn = 0; turn < 150; ++turn) {
    const Case spec{.m = one_of(200, 5),
                    .n = 136,
                    .k = 72,
                    .a = {one_of(0, 8), one_of(0, 16)},
                    .b = {one_of(0, 64)},
                    .d = {one_of(0, 24), one_of(0, 8)}};
    const Product product(spec, 0, arenas.at(random() % 2), stream.get());
    const GemmParams call = call_of(product.args()).params;
    kernels.begin()->second.launch(call, stream.get(), static_cast<int>(one_of(0, 3)));
    ASSERT_TRUE(product.is_right()) << "turn " << turn << ": " << describe(spec);
  }
}

}  // namespace
}  // namespace tilehound::runtime
