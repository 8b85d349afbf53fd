#include <random>
#include <set>
#include <thread>

#include "runtime/options.hpp"
#include "runtime/product.hpp"
#include "support/environment.hpp"
#include "support/gpu.hpp"
#include "support/temp_folder.hpp"

namespace tilehound::runtime {
namespace {

using Args = tilehound_gemm_args;

Args valid_args() { return args_for_query({.m = 4, .n = 8, .k = 16, .batch = 2, .beta = 1, .bias = true}); }

void* odd_pointer(uintptr_t address = 4097) { return reinterpret_cast<void*>(address); }

void make_fp8(Args& args) {
  args.a_type = args.b_type = TILEHOUND_E4M3;
  args.scaling = TILEHOUND_SCALING_ROW;
  args.a_scales = args.b_scales = {&args.alpha, 1};
}

bool last_error_has(std::string_view text) {
  return std::string_view(tilehound_last_error()).find(text) != std::string_view::npos;
}

// Arguments are checked before the context is, so this needs no GPU.
TEST(Arguments, EachFaultIsNamed) {
  struct Fault {
    void (*plant)(Args&);
    const char* message;
    tilehound_status status = TILEHOUND_BAD_ARGUMENT;
  };
  const std::vector<Fault> faults = {
      {[](Args&) {}, "the context pointer is null"},
      {[](Args& args) { args.struct_size = 0; }, "struct_size is 0"},
      {[](Args& args) { args.struct_size = 1 << 20; }, "sizeof(tilehound_gemm_args)"},
      {[](Args& args) { args.a_type = 0; }, "a_type is 0"},
      {[](Args& args) { args.d_type = 99; }, "d_type is 99"},
      {[](Args& args) { args.layout = -1; }, "layout is -1"},
      {[](Args& args) { args.b_type = TILEHOUND_BF16; }, "of one type", TILEHOUND_UNSUPPORTED},
      {[](Args& args) { args.d_type = TILEHOUND_BF16; }, "not bf16", TILEHOUND_UNSUPPORTED},
      {[](Args& args) { args.a_type = args.b_type = TILEHOUND_F32; }, "give f32 output",
       TILEHOUND_UNSUPPORTED},
      {[](Args& args) { args.k = -1; }, "k is -1"},
      {[](Args& args) { args.batch = -2; }, "batch is -2"},
      {[](Args& args) { args.m = gemm::kMaxExtent + 1; }, "the limit is", TILEHOUND_UNSUPPORTED},
      {[](Args& args) { args.a = nullptr; }, "a is null"},
      {[](Args& args) { args.b = nullptr; }, "b is null"},
      {[](Args& args) { args.c = nullptr; }, "c is null"},
      {[](Args& args) { args.d = nullptr; }, "d is null"},
      {[](Args& args) { args.b = odd_pointer(); }, "b is 0x1001, which is not aligned to 2"},
      {[](Args& args) { args.bias = odd_pointer(); }, "bias is 0x1001"},
      {[](Args& args) { args.d_type = TILEHOUND_F32, args.d = odd_pointer(2); }, "not aligned to 4"},
      {[](Args& args) { args.lda = 15; }, "lda is 15"},
      {[](Args& args) { args.layout = TILEHOUND_LAYOUT_NN, args.ldb = 7; }, "at least 8"},
      {[](Args& args) { args.layout = TILEHOUND_LAYOUT_TT, args.lda = 3; }, "at least 4"},
      {[](Args& args) { args.ldc = 0; }, "ldc is 0"},
      {[](Args& args) { args.ldd = INT64_MAX; }, "1 TiB"},
      {[](Args& args) { args.stride_b = -128; }, "stride_b is -128"},
      {[](Args& args) { args.stride_d = 0; }, "land on each other"},
      {[](Args& args) { args.c = args.d, args.ldc = 9; }, "c is d"},
      {[](Args& args) { args.a = args.d; }, "the same memory as a"},
      {[](Args& args) { args.epilogue = "silu(acc + bias"; }, "ends at position 16"},
      {[](Args& args) { args.epilogue = "relu+residual"; }, "bias is set, but no epilogue uses a bias"},
      {[](Args& args) { args.epilogue = "bias+relu"; }, "beta is set"},
      {[](Args& args) { args.epilogue = "bias+residual", args.bias = nullptr; }, "but bias is null"},
      {[](Args& args) { args.epilogue = "bias+residual", args.beta = 0; }, "but beta is 0"},
      {[](Args& args) { args.epilogue = "row_scale+bias+residual"; }, "but row_scale is null"},
      {[](Args& args) { args.column_scale = &args.alpha; }, "column_scale is set"},
      {[](Args& args) { args.epilogue = "bias+swiglu+residual", args.ldd = 3; }, "at least 4"},
      {[](Args& args) { args.epilogue = "bias+swiglu+residual", args.n = 7; }, "N is 7",
       TILEHOUND_UNSUPPORTED},
      {[](Args& args) { args.scaling = 5; }, "scaling is 5"},
      {[](Args& args) { args.fast_accumulation = 1; }, "for FP8 inputs", TILEHOUND_UNSUPPORTED},
      {[](Args& args) { args.a_scales.data = &args.alpha; }, "for FP8 inputs"},
      {[](Args& args) { make_fp8(args), args.b_type = TILEHOUND_E5M2; }, "the context pointer is null"},
      {[](Args& args) { make_fp8(args), args.scaling = 0; }, "need tensor, row", TILEHOUND_UNSUPPORTED},
      {[](Args& args) { make_fp8(args), args.k = 8; }, "K is 8", TILEHOUND_UNSUPPORTED},
      {[](Args& args) { make_fp8(args), args.alpha = 0; }, "alpha is 0", TILEHOUND_UNSUPPORTED},
      {[](Args& args) { make_fp8(args), args.ldb = 24; }, "of b to be multiples", TILEHOUND_UNSUPPORTED},
      {[](Args& args) { make_fp8(args), args.b_scales.data = nullptr; }, "b_scales is null"},
      {[](Args& args) { make_fp8(args), args.a_scales.line_stride = -1; }, "a_scales.line_stride is -1"},
      {[](Args& args) { args.stride_bias = 8; }, "only groups"},
      {[](Args& args) { args.group_ends = &args.layout, args.stride_d = 0; }, "the context pointer is null"},
      {[](Args& args) { args.group_ends = &args.layout, args.batch = 513; }, "513 groups",
       TILEHOUND_UNSUPPORTED},
      {[](Args& args) { args.scratch_bytes = 16; }, "scratch is null"},
      {[](Args& args) { args.scratch_bytes = 16, args.scratch = odd_pointer(8); }, "not aligned to 16"},
  };
  for (const Fault& fault : faults) {
    Args args = valid_args();
    fault.plant(args);
    EXPECT_EQ(tilehound_gemm(nullptr, &args, nullptr), fault.status) << fault.message;
    EXPECT_TRUE(last_error_has(fault.message)) << fault.message << " is not in: " << tilehound_last_error();
  }
}

TEST(Arguments, NullPointersAreRefused) {
  const Args args = valid_args();
  EXPECT_EQ(tilehound_gemm(nullptr, nullptr, nullptr), TILEHOUND_BAD_ARGUMENT);
  EXPECT_EQ(tilehound_create(nullptr, nullptr), TILEHOUND_BAD_ARGUMENT);
  EXPECT_EQ(tilehound_gemm_scratch_bytes(nullptr, &args, nullptr), TILEHOUND_BAD_ARGUMENT);
  EXPECT_EQ(tilehound_gemm_choice(nullptr, &args, nullptr), TILEHOUND_BAD_ARGUMENT);
  EXPECT_EQ(tilehound_get_stats(nullptr, nullptr), TILEHOUND_BAD_ARGUMENT);
  tilehound_destroy(nullptr);
}

TEST(Arguments, EachThreadHasItsOwnLastError) {
  tilehound_get_stats(nullptr, nullptr);
  std::jthread([] {
    EXPECT_STREQ(tilehound_last_error(), "");
    tilehound_gemm(nullptr, nullptr, nullptr);
  }).join();
  EXPECT_STREQ(tilehound_last_error(), "the context pointer is null");
}

TEST(Arguments, WhatIsNotReadIsNotChecked) {
  Args args = valid_args();
  args.alpha = args.beta = 0;
  args.a = args.b = args.c = odd_pointer();
  args.lda = args.ldb = args.ldc = -1;
  const gemm::GemmCall call = call_of(args);
  EXPECT_EQ(call.params.k, 0);
  EXPECT_FALSE(call.kind().reads_c);
  EXPECT_TRUE(call.params.a == nullptr && call.params.b == nullptr && call.params.c == nullptr);

  args.d = nullptr;
  args.n = 0;
  EXPECT_TRUE(call_of(args).empty());
}

TEST(Arguments, TheStrideOfASingleRowDoesNotMatter) {
  Args args = args_for_query({1, 8, 16});
  args.lda = args.ldd = 1;
  EXPECT_EQ(call_of(args).params.lda, 16);
  EXPECT_EQ(call_of(args).params.ldd, 8);
}

TEST(Arguments, BatchesOfDAreRefusedExactlyWhenTheyShareAnElement) {
  std::mt19937 random(1);
  const auto up_to = [&](unsigned most) { return 1 + static_cast<int64_t>(random() % most); };
  for (int trial = 0; trial < 5000; ++trial) {
    Args args = args_for_query({up_to(6), up_to(4), 1, up_to(6)});
    args.ldd = args.n - 1 + up_to(20);
    args.stride_d = up_to(40) - 1;
    std::set<int64_t> places;
    for (int64_t i = 0; i < args.batch * args.m * args.n; ++i) {
      places.insert(i / args.n / args.m * args.stride_d + i / args.n % args.m * args.ldd + i % args.n);
    }
    tilehound_gemm(nullptr, &args, nullptr);
    ASSERT_EQ(last_error_has("land on each other"), std::ssize(places) < args.batch * args.m * args.n)
        << args.batch << " of " << args.m << "x" << args.n << ", ldd " << args.ldd << ", stride "
        << args.stride_d;
  }
}

TEST(StructSizes, AnOlderProgramGetsDefaults) {
  Args args = valid_args();
  args.alpha = 7;
  args.struct_size = offsetof(Args, alpha);
  const gemm::GemmCall call = call_of(args);
  EXPECT_EQ(call.params.alpha, 1);
  EXPECT_EQ(call.params.batch, 1);
  EXPECT_EQ(call.kind(), GemmKind{});

  const tilehound_options options{.struct_size = offsetof(tilehound_options, gpu), .path = "file", .gpu = -1};
  EXPECT_EQ(read_options(&options).path, "file");
}

TEST(StructSizes, ANewerProgramWorksUnlessItUsesNewFields) {
  struct {
    Args args = valid_args();
    int64_t activation = 0;
  } newer;
  newer.args.struct_size = sizeof newer;
  EXPECT_EQ(call_of(newer.args).params.m, 4);
  newer.activation = 1;
  EXPECT_EQ(tilehound_gemm(nullptr, &newer.args, nullptr), TILEHOUND_UNSUPPORTED);
}

TEST(StructSizes, OutputFillsExactlyTheCallersStruct) {
  using Words = std::array<size_t, 5>;
  const std::array<size_t, 3> known = {0, 1, 2};
  Words older = {16, 9, 9, 9, 9};
  Words newer = {32, 9, 9, 9, 9};
  write_struct(older.data(), known.data(), sizeof known, "older");
  write_struct(newer.data(), known.data(), sizeof known, "newer");
  EXPECT_EQ(older, (Words{16, 1, 9, 9, 9}));
  EXPECT_EQ(newer, (Words{32, 1, 2, 0, 9}));
}

// Programs that are already built depend on these. Padding would be bytes that a caller cannot be sure to
// zero.
static_assert(offsetof(Args, ldd) == 88 && offsetof(Args, scratch_bytes) == 176);
static_assert(offsetof(tilehound_options, user_data) == 40 &&
              offsetof(tilehound_choice, scratch_bytes) == 24);
static_assert(offsetof(tilehound_stats, kernels_compiled) == 96);

tilehound_status status_of_creating(const tilehound_options& options) {
  try {
    const Context context(options);
    return TILEHOUND_OK;
  } catch (const Failure& failure) {
    return failure.status();
  }
}

TEST(Creation, ANamedFileMustExistButTheDefaultNeedNot) {
  const TempFolder folder;
  const ScopedVariable cache("XDG_CACHE_HOME", folder.path());
  tilehound_options options = tilehound_default_options();
  EXPECT_EQ(status_of_creating(options), gpu::gpu_present() ? TILEHOUND_OK : TILEHOUND_UNAVAILABLE);

  const ScopedVariable named("TILEHOUND_DB", folder / "missing.db");
  EXPECT_EQ(status_of_creating(options), TILEHOUND_STORAGE_ERROR);
  EXPECT_TRUE(last_error_has("missing.db does not exist"));

  const std::string path = folder.write("notes.txt", "not a pack");
  options.path = path.c_str();
  EXPECT_EQ(status_of_creating(options), TILEHOUND_STORAGE_ERROR);
  EXPECT_TRUE(last_error_has("notes.txt is not a tilehound"));
}

TEST(Creation, BadOptionsAreRefused) {
  constexpr size_t kSize = sizeof(tilehound_options);
  EXPECT_EQ(status_of_creating({.struct_size = kSize, .gpu = -1}), TILEHOUND_BAD_ARGUMENT);
  EXPECT_EQ(status_of_creating({.struct_size = kSize, .mode = 3}), TILEHOUND_BAD_ARGUMENT);
  EXPECT_EQ(status_of_creating({.struct_size = kSize, .compile = 4}), TILEHOUND_BAD_ARGUMENT);
  EXPECT_EQ(status_of_creating({.struct_size = kSize, .cublaslt = -1}), TILEHOUND_BAD_ARGUMENT);
  EXPECT_EQ(status_of_creating({.struct_size = kSize, .gpu = 9999}), TILEHOUND_UNAVAILABLE);
}

}  // namespace
}  // namespace tilehound::runtime
