#include <random>

#include "db/database.hpp"
#include "jit/compiler.hpp"
#include "ops/attention/call.hpp"
#include "runtime/allocations.hpp"
#include "runtime/attention_case.hpp"
#include "runtime/engine.hpp"
#include "runtime/product.hpp"
#include "support/stored.hpp"
#include "support/temp_folder.hpp"

namespace tilehound::runtime {
namespace {

constexpr int32_t kBottomRight = TILEHOUND_BOTTOM_RIGHT;

using attention::AttentionCall;

AttentionCall call_for_attention(const AttentionCase& spec) {
  const tilehound_attention_args args = args_for_query(spec);
  return {&args, Purpose::kQuery};
}

// Arguments are checked before the context is, so this needs no GPU.
TEST(AttentionArguments, EachFaultIsNamed) {
  using Fields = tilehound_attention_args;
  struct Fault {
    void (*plant)(Fields&);
    const char* message;
    tilehound_status status = TILEHOUND_BAD_ARGUMENT;
  };
  const std::vector<Fault> faults = {
      {[](Fields&) {}, "the context pointer is null"},
      {[](Fields& args) { args.struct_size = 8; }, "sizeof(tilehound_attention_args)"},
      {[](Fields& args) { args.type = 0; }, "type is 0"},
      {[](Fields& args) { args.type = TILEHOUND_F32; }, "f16 or bf16", TILEHOUND_UNSUPPORTED},
      {[](Fields& args) { args.head_size = 20; }, "head size is 20", TILEHOUND_UNSUPPORTED},
      {[](Fields& args) { args.queries = -1; }, "queries is -1"},
      {[](Fields& args) { args.keys = 0; }, "keys is 0", TILEHOUND_UNSUPPORTED},
      {[](Fields& args) { args.keys = int64_t{1} << 32; }, "the limit is", TILEHOUND_UNSUPPORTED},
      {[](Fields& args) { args.kv_heads = 3; }, "kv_heads is 3"},
      {[](Fields& args) { args.kv_heads = 0; }, "kv_heads is 0"},
      {[](Fields& args) { args.scale = -1; }, "scale is -1"},
      {[](Fields& args) { args.causal = 2; }, "causal is 2"},
      {[](Fields& args) { args.alignment = 2; }, "alignment is 2"},
      {[](Fields& args) { args.window = -1; }, "window is -1"},
      {[](Fields& args) { args.v = nullptr; }, "v is null"},
      {[](Fields& args) { args.k = reinterpret_cast<void*>(8); }, "aligned to 16", TILEHOUND_UNSUPPORTED},
      {[](Fields& args) { args.q_strides.token += 4; }, "aligned to 16", TILEHOUND_UNSUPPORTED},
      {[](Fields& args) { args.q_strides.head = -64; }, "q_strides has -64"},
      {[](Fields& args) { args.k_strides.batch = INT64_MAX - 7; }, "k spans 1 TiB"},
      {[](Fields& args) { args.q = args.o; }, "o is the same memory"},
      {[](Fields& args) { args.o_strides.head = 56; }, "o_strides"},
      {[](Fields& args) { args.lse_strides.batch = 0; }, "lse_strides"},
      {[](Fields& args) { args.key_starts = &args.type; }, "set both or neither"},
      {[](Fields& args) { args.key_starts = args.query_starts = &args.type; }, "total_queries is 0"},
      {[](Fields& args) { args.softcap = -2; }, "softcap is -2"},
      {[](Fields& args) { args.sinks = &args.type, args.sinks_type = TILEHOUND_F16; }, "sinks_type is 1"},
      {[](Fields& args) { args.scratch_bytes = 16; }, "scratch is null"},
  };
  for (const auto& [plant, message, status] : faults) {
    Fields args = args_for_query(AttentionCase{{5, 5}, {7, 7}});
    plant(args);
    EXPECT_EQ(tilehound_attention(nullptr, &args, nullptr), status) << message;
    EXPECT_NE(std::string(tilehound_last_error()).find(message), std::string::npos) << tilehound_last_error();
  }
}

TEST(AttentionArguments, WhatChangesNothingIsIgnored) {
  tilehound_attention_args args =
      args_for_query(AttentionCase{.keys = {9}, .causal = true, .alignment = kBottomRight});
  args.q_strides.batch = args.q_strides.token = args.o_strides.token = -3;
  const AttentionCall call(&args, Purpose::kLaunch);
  EXPECT_EQ(call.params.mask, AttentionMask{});
  EXPECT_EQ(call.params.scale, 0.125F);
  args.batch = 0;
  args.q = nullptr;
  EXPECT_TRUE(AttentionCall(&args, Purpose::kLaunch).empty());
}

TEST(AttentionArguments, StatedLengthsDoNotSimplifyTheMaskOfVariableOnes) {
  const AttentionCall call = call_for_attention({.queries = {150, 3},
                                                 .keys = {600, 40},
                                                 .causal = true,
                                                 .alignment = kBottomRight,
                                                 .window = 300,
                                                 .packed = true,
                                                 .stated_queries = 1,
                                                 .stated_keys = 1});
  EXPECT_EQ(call.params.mask, (AttentionMask{.before = 299, .after = 0, .bottom_right = true}));
}

jit::CubinPtr any_attention_kernel(const jit::Program& /*program*/) {
  static const jit::CubinPtr cubin = described_attention();
  return cubin;
}

class AttentionRouting : public ::testing::Test {
 protected:
  Choice choose(const AttentionCase& spec) {
    return router->choose(call_for_attention(spec), Scope::kAnyKernel);
  }

  void start(Builder* compiler) {
    catalog.emplace(snapshot, device, Catalog::Settings{}, sink);
    router.emplace(*catalog, compiler, device, Mode::kMixed);
  }

  gpu::Device device = gpu::named_device("h100");
  db::Snapshot snapshot;
  std::string warnings;
  Warnings sink{[](const char* message, void* text) { *static_cast<std::string*>(text) += message; },
                &warnings};
  std::optional<Catalog> catalog;
  std::optional<Router> router;
};

TEST_F(AttentionRouting, AWinnerServesItsMaskDownToHalfItsKeys) {
  const jit::CubinPtr cubin = any_attention_kernel({});
  snapshot.cubins[cubin->hash] = cubin;
  for (const std::string lengths : {"q=1,kv=4096", "q=1024,causal"}) {
    const db::Key key{"attention:heads=4,kv_heads=2,d=64,dtype=bf16," + lengths, device.name, "mixed"};
    snapshot.winners.push_back({.key = key, .config = lengths, .cubin_hash = cubin->hash});
    snapshot.general.push_back({key, "general", cubin});
  }
  start(nullptr);
  EXPECT_EQ(choose({{1}, {4096}}).source, Source::kWinner);
  EXPECT_EQ(choose({.keys = {2048}, .causal = true, .alignment = kBottomRight}).source, Source::kRange);
  EXPECT_EQ(choose({.queries = {600}, .keys = {600}, .causal = true}).source, Source::kRange);
  EXPECT_EQ(choose({{1}, {2047}}).miss, Miss::kOutOfRange);
  EXPECT_EQ(choose({{1}, {4097}}).miss, Miss::kOutOfRange);
  EXPECT_EQ(choose({{1024}, {1024}}).miss, Miss::kUntuned);
  EXPECT_EQ(choose({{1024}, {1024}}).binary->config(), "q=1024,causal");
  EXPECT_EQ(choose({{2, 2}, {9000, 9000}}).binary->config(), "q=1,kv=4096");
  EXPECT_EQ(choose({.head_size = 128}).binary, nullptr);

  EXPECT_EQ(router->choose(call_of(args_for_query(Case{64, 64, 64})), Scope::kAnyKernel).binary, nullptr);
  EXPECT_EQ(warnings, "");
}

TEST_F(AttentionRouting, GrowingLengthsCompileFewKernelsAndAWarmChoiceAllocatesNothing) {
  Builder builder(device, false, any_attention_kernel, sink);
  start(&builder);
  for (int keys = 1; keys <= 32768; keys += 7) {
    ASSERT_EQ(choose({{1}, {keys}}).source, Source::kFirstChoice);
    ASSERT_EQ(choose({.queries = {keys}, .keys = {keys}, .causal = true}).source, Source::kFirstChoice);
  }
  EXPECT_LE(builder.compiled(), 18 + 30);  // The rounded lengths from 64 up, and from 1 up.

  const tilehound_attention_args args = args_for_query(AttentionCase{{1}, {30001}});
  const size_t before = allocations_so_far();
  const AttentionCall call(&args, Purpose::kLaunch);
  router->choose(call, Scope::kAnyKernel);
  EXPECT_EQ(allocations_so_far(), before);
}

class GpuAttentionCalls : public OnGpu {
 protected:
  void SetUp() override {
    OnGpu::SetUp();
    if (IsSkipped() || HasFatalFailure()) return;
    if (gpu::architecture(gpu::query_device(0)) != "sm_90a") GTEST_SKIP() << "attention needs a Hopper GPU";
  }

  static Context open(const std::string& path = "") {
    return Context({.struct_size = sizeof(tilehound_options), .path = path.c_str()});
  }

  static void compile_for(const std::vector<AttentionCase>& cases) {
    std::vector<std::unique_ptr<Call>> calls;
    for (const AttentionCase& spec : cases) {
      calls.push_back(std::make_unique<AttentionCall>(call_for_attention(spec)));
      calls.back()->scratch.bytes = spec.scratch ? TILEHOUND_MAX_SCRATCH_BYTES : 0;
    }
    compile_ahead(calls);
  }

  void expect_all_right(const std::vector<AttentionCase>& cases) {
    compile_for(cases);
    const Context context = open();
    for (const AttentionCase& spec : cases) expect_right(context, spec);
    EXPECT_EQ(context.stats().first_choice, cases.size());
  }

  void expect_right(const Context& context, const AttentionCase& spec) {
    const AttentionOnGpu attention(spec);
    context.attention(attention.args(), stream.get());
    EXPECT_TRUE(attention.is_right(stream.get())) << call_for_attention(spec).problem().label() << " with "
                                                  << context.attention_choice(attention.args()).config;
  }
};

TEST_F(GpuAttentionCalls, InputsThatBrokeOtherLibrariesAreRight) {
  std::vector<AttentionCase> cases = {{},
                                      {.queries = {130}, .keys = {257}, .scale = 40},
                                      {.queries = {130}, .keys = {257}, .scale = 1e8},
                                      {.keys = {3000}, .scale = 1e8}};
  for (const int32_t alignment : {int32_t{TILEHOUND_TOP_LEFT}, kBottomRight}) {
    // Sequences without queries or keys, and queries that see no key.
    cases.push_back({.queries = {5, 0, 200, 7, 1},
                     .keys = {9, 40, 10, 0, 1},
                     .causal = true,
                     .alignment = alignment,
                     .packed = true});
    cases.push_back({.queries = {130}, .keys = {3}, .causal = true, .alignment = alignment, .window = 2});
    cases.push_back({.queries = {130}, .keys = {257}, .causal = true, .alignment = alignment});
  }
  expect_all_right(cases);
}

TEST_F(GpuAttentionCalls, NanInKeysThatNoQuerySeesHasNoEffect) {
  expect_all_right(
      {{.queries = {100, 100}, .keys = {512, 512}, .causal = true},
       {.queries = {100, 1, 130}, .keys = {512, 300, 131}, .causal = true, .packed = true},
       {.queries = {100, 1, 130}, .keys = {512, 300, 131}, .window = 20, .packed = true},
       {.queries = {100}, .keys = {512}, .causal = true, .alignment = kBottomRight, .window = 50}});
}

TEST_F(GpuAttentionCalls, LongestLengthsThatAreTooSmallChangeNoResult) {
  const AttentionCase prefill{.queries = {150, 3},
                              .keys = {600, 40},
                              .causal = true,
                              .alignment = kBottomRight,
                              .packed = true,
                              .stated_queries = 16,
                              .stated_keys = 256};
  const AttentionCase decode{.queries = {5, 1},
                             .keys = {6000, 10},
                             .causal = true,
                             .alignment = kBottomRight,
                             .packed = true,
                             .stated_queries = 1,
                             .stated_keys = 4096};
  std::vector<AttentionCase> cases;
  // The last window of each is longer than any sequence is said to be.
  for (const auto& [spec, window] :
       {std::pair{prefill, 0}, {prefill, 100}, {prefill, 300}, {decode, 0}, {decode, 5000}})
    cases.emplace_back(spec).window = window;
  expect_all_right(cases);
  EXPECT_GT(open().attention_scratch_bytes(args_for_query(decode)), 0U) << "its keys should be split";
}

TEST_F(GpuAttentionCalls, SeededRandomCallsAreRight) {
  std::vector<AttentionCase> cases;
  std::mt19937 random(1);
  const auto up_to = [&](int most) { return 1 + static_cast<int>(random() % most); };
  for (int round = 0; round < 12; ++round) {
    const int batch = up_to(3);
    AttentionCase spec{.queries = std::vector(batch, up_to(round % 2 == 0 ? 200 : 4)),
                       .keys = std::vector(batch, up_to(500)),
                       .heads = round % 3 == 0 ? 2 : 6,
                       .head_size = round < 9 ? 128 : 72,
                       .causal = up_to(2) == 1,
                       .alignment = up_to(2) - 1,
                       .window = up_to(3) == 1 ? up_to(150) : 0,
                       .packed = up_to(2) == 1};
    for (int& keys : spec.keys) keys = spec.packed ? up_to(500) : keys;
    cases.push_back(spec);
  }
  expect_all_right(cases);
}

TEST_F(GpuAttentionCalls, DecodingIsRightWithAndWithoutScratchAndInAGraph) {
  const Context context = open();
  const AttentionCase decode{.keys = {9001}, .heads = 8, .head_size = 128};
  AttentionCase without_scratch = decode;
  without_scratch.scratch = false;
  compile_for({decode, without_scratch});
  const AttentionOnGpu attention(decode);
  const gpu::Graph graph =
      gpu::capture(stream.get(), [&] { context.attention(attention.args(), stream.get()); });
  gpu::check(gpu::driver().cuGraphLaunch(graph.get(), stream.get()), "replaying");
  EXPECT_TRUE(attention.is_right(stream.get()));
  EXPECT_GT(context.attention_scratch_bytes(attention.args()), 0);
  expect_right(context, without_scratch);

  Engine engine({.path = ""});
  const auto attend = [&] {
    engine.launch(AttentionCall(&attention.args(), Purpose::kLaunch), stream.get());
  };
  attend();
  const size_t before = allocations_so_far();
  attend();
  EXPECT_EQ(allocations_so_far(), before);
  EXPECT_TRUE(attention.is_right(stream.get()));
}

TEST_F(GpuAttentionCalls, APackServesItsWinnerAndEveryOtherCallOfItsKind) {
  const AttentionCase tuned{{1}, {1000}};
  const gpu::Device device = gpu::query_device(0);
  const ProblemPtr problem = attention::make_problem(call_for_attention(tuned).shape());
  const Config config = problem->rank({device}, 1).front().config;
  const Config general = problem->general_config(device);
  const jit::CubinPtr cubin = jit::compile(problem->program(device, config));
  const db::Winner winner{{problem->text(), device.name, "mixed"}, to_string(config), "", cubin->hash, {10}};
  const TempFolder folder;
  db::Database database(folder / "results.db", db::Database::Access::kWrite);
  database.set_winner(winner, *cubin);
  database.export_pack(folder / "pack", {winner},
                       {{winner.key, to_string(general), jit::compile(problem->program(device, general))}});

  const Context context = open(folder / "pack");
  expect_right(context, tuned);
  expect_right(context, {{1}, {600}});
  expect_right(context, {.queries = {130}, .keys = {130}, .heads = 3, .kv_heads = 3, .scratch = false});
  const tilehound_attention_args other_kind = args_for_query(AttentionCase{.head_size = 128});
  EXPECT_EQ(tilehound_attention(context.get(), &other_kind, nullptr), TILEHOUND_NO_KERNEL);
  const tilehound_stats stats = context.stats();
  EXPECT_EQ((std::array{stats.winner, stats.range, stats.stand_in, stats.no_kernel, stats.kernels_compiled}),
            (std::array<uint64_t, 5>{1, 1, 1, 1, 0}));
}

}  // namespace
}  // namespace tilehound::runtime
