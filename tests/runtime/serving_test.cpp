// Winners, packs, policies, threads and graphs, through the C API.
#include <atomic>
#include <thread>

#include "base/files.hpp"
#include "base/subprocess.hpp"
#include "db/database.hpp"
#include "jit/compiler.hpp"
#include "ops/gemm/problem.hpp"
#include "ops/gemm/vendor_call.hpp"
#include "runtime/allocations.hpp"
#include "runtime/engine.hpp"
#include "runtime/product.hpp"
#include "support/child.hpp"
#include "support/stored.hpp"
#include "support/temp_folder.hpp"

namespace tilehound::runtime {
namespace {

const Case kTuned{64, 256, 512};
const gemm::Shape kTunedShape{64, 256, 512};

Case with_m(int64_t m) { return {m, kTuned.n, kTuned.k}; }

// Reports what went wrong in serving from a pack with the default options, in a process that does nothing
// else.
const ChildCommand kServePack("serve-pack", [](const std::vector<std::string>& arguments) {
  tilehound_options options = tilehound_default_options();
  options.path = arguments[0].c_str();
  const Context context(options);
  const gpu::Context gpu_context(0);
  gpu_context.make_current();
  Product::Arena arena;
  std::string faults;
  for (const Case& spec : {kTuned, Case{700, 128, 64}, Case{3, 105, 107}}) {
    faults += gives_right_result(context, spec, arena, nullptr).message();
  }
  const std::string maps = read_file("/proc/self/maps");
  if (maps.find("libcuda") == std::string::npos) faults += " libcuda is not among the maps;";
  for (const std::string library : {"libnvrtc", "libcublas"}) {
    if (maps.find(library) != std::string::npos) faults += library + " is loaded;";
  }
  send_to_parent(
      formatted("{} winner, {} stand-ins{}", context.stats().winner, context.stats().stand_in, faults));
  return 0;
});

class GpuServing : public OnGpu {
 protected:
  // Stores the cost model's first choice as a winner, with the baselines given.
  db::Winner store_winner(const gemm::Shape& shape, const std::vector<Baseline>& baselines = {},
                          const std::string& vendor = "") {
    const gpu::Device device = gpu::query_device(0);
    const Config config = gemm::rank({shape, {}, device, Mode::kMixed, false}, 1).front().config;
    return tilehound::store_winner(
        database, {gemm::make_problem(shape)->text(), to_string(config),
                   jit::compile(gemm::program(shape.kind, config, device)), baselines, vendor});
  }

  static Baseline faster_cublaslt(const gemm::Shape& shape) {
    const vendor::LtMatmul matmul(vendor::Lt(), gemm::vendor_matmul(shape.kind, gemm::dense_call(shape)));
    const auto algorithms = matmul.algorithms(TILEHOUND_MAX_SCRATCH_BYTES, vendor::Reduction::kFp32);
    return {"lt_tuned", 5, vendor::to_recipe(algorithms.at(0))};
  }

  std::string export_pack(const db::Winner& winner) const {
    const gpu::Device device = gpu::query_device(0);
    const Config general = gemm::general_config({}, device);
    db::Database(database, db::Database::Access::kRead)
        .export_pack(folder / "pack", {winner},
                     {{winner.key, to_string(general), jit::compile(gemm::program({}, general, device))}});
    return folder / "pack";
  }

  Context open(const std::string& path, int32_t compile = TILEHOUND_COMPILE_DEFAULT,
               int32_t cublaslt = TILEHOUND_CUBLASLT_DEFAULT) {
    const auto keep = [](const char* message, void* text) { *static_cast<std::string*>(text) += message; };
    return Context({.struct_size = sizeof(tilehound_options),
                    .path = path.c_str(),
                    .compile = compile,
                    .cublaslt = cublaslt,
                    .on_warning = keep,
                    .user_data = &warnings});
  }

  ::testing::AssertionResult is_served(const Context& context, const Case& spec) {
    return gives_right_result(context, spec, arena, stream.get());
  }

  // Captures the product's first call, and replays it twice.
  void expect_right_in_graph(const Context& context, const Case& spec) {
    const Product product(spec, size_t{32} << 20, arena, stream.get());
    const gpu::Graph graph = gpu::capture(stream.get(), [&] { context.gemm(product.args(), stream.get()); });
    for (int replay = 0; replay < 2; ++replay) {
      product.reset();
      gpu::check(gpu::driver().cuGraphLaunch(graph.get(), stream.get()), "replaying");
      EXPECT_TRUE(product.is_right()) << describe(spec) << " with " << context.choice(product.args()).config;
    }
  }

  TempFolder folder;
  std::string database = folder / "results.db";
  std::string warnings;
};

TEST_F(GpuServing, WinnersServeTheirRangeAndEachMissIsCounted) {
  const db::Winner winner = store_winner(kTunedShape);
  Case misaligned = kTuned;
  misaligned.a.offset = 1;
  const std::vector<Case> cases = {kTuned, with_m(33), with_m(0), with_m(65), {64, 128, 512}, misaligned};
  warm_cache(cases);
  const Context context = open(database);
  for (const Case& spec : cases) EXPECT_TRUE(is_served(context, spec));
  EXPECT_EQ(context.choice(args_for_query(with_m(33))).config, winner.config);
  const tilehound_stats stats = context.stats();
  EXPECT_EQ(stats.winner, 1U);
  EXPECT_EQ(stats.range, 1U);
  EXPECT_EQ(stats.empty, 1U);
  EXPECT_EQ(stats.first_choice, 3U);
  EXPECT_EQ(stats.miss_out_of_range, 1U);
  EXPECT_EQ(stats.miss_untuned, 1U);
  EXPECT_EQ(stats.miss_operands, 1U);
  EXPECT_EQ(warnings, "");
}

TEST_F(GpuServing, AnotherGpusWinnersAreNotUsed) {
  db::Winner winner = store_winner(kTunedShape);
  winner.key.gpu = "Another GPU";
  db::Database(folder / "other.db", db::Database::Access::kWrite)
      .set_winner(winner, *db::Database(database, db::Database::Access::kRead).cubin(winner));
  const Context context = open(folder / "other.db", TILEHOUND_COMPILE_OFF);
  EXPECT_NE(warnings.find("Another GPU"), std::string::npos) << warnings;
  const Product product(kTuned, 0, arena, stream.get());
  EXPECT_EQ(tilehound_gemm(context.get(), &product.args(), stream.get()), TILEHOUND_NO_KERNEL);
  EXPECT_NE(std::string(tilehound_last_error()).find("compiling is off"), std::string::npos);
  EXPECT_EQ(context.stats().no_kernel, 1U);
}

TEST_F(GpuServing, APackLoadsNeitherNvrtcNorCublas) {
  const std::string pack =
      export_pack(store_winner(kTunedShape, {faster_cublaslt(kTunedShape)}, vendor::cublas_version()));
  Subprocess child({"serve-pack", pack});
  EXPECT_EQ(child.receive(std::chrono::seconds(120)).text, "1 winner, 2 stand-ins");

  const Context asked = open(pack, TILEHOUND_COMPILE_SYNC, TILEHOUND_CUBLASLT_ON);
  EXPECT_TRUE(is_served(asked, kTuned));
  EXPECT_TRUE(is_served(asked, with_m(65)));
  EXPECT_EQ(asked.stats().cublaslt, 1U);
  EXPECT_EQ(asked.stats().first_choice, 1U);
}

TEST_F(GpuServing, CublasLtRunsOnlyTheCallOnWhichItWon) {
  const gemm::Shape fused{64, 256, 512, 1, {.bias = true, .reads_c = true}};
  for (const gemm::Shape& shape : {kTunedShape, fused})
    store_winner(shape, {faster_cublaslt(shape)}, vendor::cublas_version());
  const Context context = open(database);
  expect_right_in_graph(context, kTuned);
  EXPECT_TRUE(is_served(context, {.m = 64, .n = 256, .k = 512, .alpha = 0.5, .beta = 2, .bias = true}));
  EXPECT_EQ(context.stats().cublaslt, 2U) << warnings;

  EXPECT_TRUE(is_served(context, with_m(63)));
  EXPECT_TRUE(is_served(context, {.m = 64, .n = 256, .k = 512, .a = {.padding = 8}}));
  EXPECT_TRUE(is_served(context, {.m = 64, .n = 256, .k = 512, .d = {.offset = 8}}));
  EXPECT_EQ(context.stats().cublaslt, 2U);
  EXPECT_EQ(
      open(database, TILEHOUND_COMPILE_OFF, TILEHOUND_CUBLASLT_OFF).choice(args_for_query(kTuned)).source,
      TILEHOUND_SOURCE_WINNER);
}

TEST_F(GpuServing, AnotherCublasVersionsAlgorithmIsNotUsed) {
  store_winner(kTunedShape, {faster_cublaslt(kTunedShape)}, "cuBLAS 1.0.0");
  const Context context = open(database);
  EXPECT_TRUE(is_served(context, kTuned));
  EXPECT_EQ(context.stats().winner, 1U);
  EXPECT_NE(warnings.find("cuBLAS 1.0.0"), std::string::npos) << warnings;
}

TEST_F(GpuServing, BackgroundCompilingServesAStandInMeanwhile) {
  store_winner(kTunedShape);
  const Context context = open(database, TILEHOUND_COMPILE_BACKGROUND);
  const auto deadline = std::chrono::steady_clock::now() + std::chrono::minutes(1);
  while (context.stats().first_choice == 0 && std::chrono::steady_clock::now() < deadline) {
    ASSERT_TRUE(is_served(context, {500, 384, 128}));
  }
  EXPECT_EQ(context.stats().first_choice, 1U) << warnings;
}

TEST_F(GpuServing, ColdAndWarmCallsCanBeCaptured) {
  const std::vector<Case> cases = {kTuned, {64, 64, 16384}, {3, 105, 107}};
  warm_cache(cases);
  const Context context = open("");
  for (int pass = 0; pass < 2; ++pass) {
    for (const Case& spec : cases) expect_right_in_graph(context, spec);
  }
}

TEST_F(GpuServing, TooLittleScratchIsNotOverrun) {
  const Case deep{.m = 64, .n = 64, .k = 32768, .scratch = false};
  warm_cache({deep});
  const Context context = open("");
  const size_t wanted = context.scratch_bytes(args_for_query(deep));
  EXPECT_GT(wanted, 0U) << "so few tiles over so long a K should be cut into parts";
  for (const size_t bytes : {wanted, wanted / 2, size_t{0}}) {
    const Product product(deep, bytes, arena, stream.get());
    EXPECT_EQ(context.choice(product.args()).scratch_bytes, bytes == wanted ? wanted : 0);
    context.gemm(product.args(), stream.get());
    EXPECT_TRUE(product.is_right()) << bytes << " of " << wanted << " bytes";
  }
}

TEST_F(GpuServing, ThreadsWithNoCudaContextShareOneColdKernel) {
  constexpr int kThreads = 8;
  std::vector<gpu::Stream> streams;
  std::vector<Product::Arena> arenas(kThreads);
  std::vector<Product> products;
  for (int i = 0; i < kThreads; ++i) {
    products.emplace_back(with_m(64 - i), 0, arenas[i], streams.emplace_back(gpu::make_stream()).get());
  }
  std::optional<Context> context;
  std::jthread([&] { EXPECT_NO_THROW(context = open("")); }).join();
  ASSERT_TRUE(context);
  {
    std::vector<std::jthread> threads;
    for (int i = 0; i < kThreads; ++i) {
      threads.emplace_back([&, i] {
        for (int call = 0; call < 100; ++call) {
          ASSERT_EQ(tilehound_gemm(context->get(), &products[i].args(), streams[i].get()), TILEHOUND_OK)
              << tilehound_last_error();
        }
        CUcontext current = nullptr;
        gpu::driver().cuCtxGetCurrent(&current);
        EXPECT_EQ(current, nullptr);
      });
    }
  }
  for (const Product& product : products) EXPECT_TRUE(product.is_right());
  EXPECT_EQ(context->stats().first_choice, 100U * kThreads);
  EXPECT_LE(context->stats().kernels_compiled,
            2U);  // The first choice, and perhaps one that needs no scratch.
  std::jthread([&] { context.reset(); }).join();
}

TEST_F(GpuServing, AWarmCallAllocatesNothing) {
  store_winner(kTunedShape);
  Engine engine({.path = database});
  for (const Case& spec : {kTuned, with_m(65)}) {
    const Product product(spec, 0, arena, stream.get());
    engine.launch(call_of(product.args()), stream.get());
    const size_t before = allocations_so_far();
    engine.launch(call_of(product.args()), stream.get());
    EXPECT_EQ(allocations_so_far(), before);
    EXPECT_TRUE(product.is_right());
  }
}

}  // namespace
}  // namespace tilehound::runtime
