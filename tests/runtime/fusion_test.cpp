// Epilogues, FP8 and groups through the C API. Inputs are small integers and scales are powers of two, so
// every result is exact in fp32.
#include <cmath>
#include <numeric>
#include <random>

#include "base/format.hpp"
#include "ops/gemm/vendor_solution.hpp"
#include "runtime/allocations.hpp"
#include "runtime/engine.hpp"
#include "runtime/product.hpp"

namespace tilehound::runtime {
namespace {

// What an epilogue sees of one element. In a gated pair, `acc` and `bias` are the gate's.
struct EpilogueTerms {
  float acc, bias, up, up_bias, residual, row_scale, column_scale;
};

struct TestEpilogue {
  const char* text = nullptr;
  float (*value)(const EpilogueTerms&) = [](const EpilogueTerms& terms) { return terms.acc; };

  bool names(std::string_view term) const {
    return text != nullptr && std::string_view(text).find(term) != std::string_view::npos;
  }
};

constexpr TestEpilogue kBiasReluResidual{
    "bias+relu+residual", [](const EpilogueTerms& t) { return std::max(t.acc + t.bias, 0.0F) + t.residual; }};
constexpr TestEpilogue kBiasReglu{
    "bias+reglu", [](const EpilogueTerms& t) { return std::max(t.acc + t.bias, 0.0F) * (t.up + t.up_bias); }};
constexpr TestEpilogue kScaledExpression{
    "Min(acc * row_scale, 4) - column_scale",
    [](const EpilogueTerms& t) { return std::min(t.acc * t.row_scale, 4.0F) - t.column_scale; }};

struct FusedCase {
  int64_t m, n, k;
  TestEpilogue epilogue;
  int32_t a_type = TILEHOUND_BF16;
  int32_t b_type = a_type;
  int32_t scaling = TILEHOUND_SCALING_NONE;
  std::vector<int32_t> rows;  // Of each group. Empty if there are no groups.
  int32_t layout = TILEHOUND_LAYOUT_TN;
  int64_t batch = 1;
};

// The operands on the host and on the GPU. D is f32, and has a row more than it should use.
class FusedProduct {
 public:
  FusedProduct(const FusedCase& spec, CUstream stream) : spec_(spec), stream_(stream) {
    const bool grouped = !spec.rows.empty();
    const int64_t weights = grouped ? std::ssize(spec.rows) : spec.batch;
    const int64_t columns = spec.epilogue.names("glu") ? spec.n / 2 : spec.n;
    const int64_t blocks = ceil_div<int64_t>(spec.k, 128);
    const int64_t all_rows = spec.m * spec.batch;
    a_ = draw(all_rows * spec.k);
    b_ = draw(weights * spec.n * spec.k);
    c_ = draw(all_rows * columns);
    bias_ = draw(weights * spec.n);
    scales_ = draw(4 * (all_rows + weights * spec.n) * (blocks + 1));
    for (float& scale : scales_) scale = std::exp2(std::round(scale / 3));
    const auto* scales = static_cast<const float*>(upload(scales_, TILEHOUND_F32));

    args_ = tilehound_default_gemm_args();
    std::tie(args_.a_type, args_.b_type, args_.d_type) = std::tuple(spec.a_type, spec.b_type, TILEHOUND_F32);
    std::tie(args_.layout, args_.m, args_.n, args_.k) = std::tie(spec.layout, spec.m, spec.n, spec.k);
    std::tie(args_.a, args_.lda, args_.stride_a) =
        std::tuple(upload(a_, spec.a_type), spec.k, spec.m * spec.k);
    std::tie(args_.b, args_.stride_b) = std::tuple(upload(b_, spec.b_type), spec.n * spec.k);
    args_.ldb = spec.layout == TILEHOUND_LAYOUT_TN ? spec.k : spec.n;
    args_.d = upload(std::vector<float>((all_rows + 1) * columns, kUntouched), TILEHOUND_F32);
    args_.c = upload(c_, TILEHOUND_F32);
    args_.ldc = args_.ldd = columns;
    args_.stride_c = args_.stride_d = spec.m * columns;
    args_.batch = weights;
    args_.alpha = 0.5;
    args_.epilogue = spec.epilogue.text;
    if (spec.epilogue.names("residual")) args_.beta = -2;
    if (spec.epilogue.names("bias")) args_.bias = upload(bias_, TILEHOUND_F32);
    if (spec.epilogue.names("_scale"))
      std::tie(args_.row_scale, args_.column_scale) = std::pair(scales, scales + 1);
    if (spec.scaling != TILEHOUND_SCALING_NONE) {
      args_.scaling = spec.scaling;
      args_.a_scales = {scales, blocks + 1, 1, spec.m * (blocks + 1)};
      args_.b_scales = {scales + 1, 2, 2 * spec.n + 1, (2 * spec.n + 1) * blocks};
    }
    if (grouped) {
      args_.group_ends = static_cast<const int32_t*>(upload(std::vector<float>(weights), TILEHOUND_F32));
      args_.stride_bias = spec.n;
      set_rows(spec.rows);
    }
  }

  const tilehound_gemm_args& args() const { return args_; }

  void set_rows(const std::vector<int32_t>& rows) {
    ends_ = rows;
    std::partial_sum(ends_.begin(), ends_.end(), ends_.begin());
    copy_to(args_.group_ends, ends_.data(), ends_.size() * sizeof(int32_t));
  }

  ::testing::AssertionResult is_right() const {
    std::vector<float> d((spec_.m * spec_.batch + 1) * args_.ldd);
    gpu::check(
        gpu::driver().cuMemcpyDtoHAsync(d.data(), gpu::address(args_.d), d.size() * sizeof(float), stream_),
        "downloading");
    gpu::check(gpu::driver().cuStreamSynchronize(stream_), "running the product");
    for (int64_t i = 0; i < std::ssize(d); ++i) {
      const float right = expected(i / args_.ldd, i % args_.ldd);
      if (d[i] == right) continue;
      return ::testing::AssertionFailure()
             << formatted("D[{}, {}] is {}, not {}", i / args_.ldd, i % args_.ldd, d[i], right);
    }
    return ::testing::AssertionSuccess();
  }

 private:
  static constexpr float kUntouched = 12345.5;

  std::vector<float> draw(int64_t count) {
    std::vector<float> values(count);
    for (float& value : values) value = static_cast<float>(random_() % 7) - 3;
    return values;
  }

  void copy_to(const void* place, const void* bytes, size_t size) const {
    gpu::check(gpu::driver().cuMemcpyHtoDAsync(gpu::address(place), bytes, size, stream_), "uploading");
    gpu::check(gpu::driver().cuStreamSynchronize(stream_), "uploading");
  }

  void* upload(const std::vector<float>& values, int32_t type) {
    constexpr std::array<int, 4> kE4m3 = {0, 0x38, 0x40, 0x44};  // 0, 1, 2 and 3.
    constexpr std::array<int, 4> kE5m2 = {0, 0x3C, 0x40, 0x42};
    const size_t size = type >= TILEHOUND_E4M3 ? 1 : type == TILEHOUND_F32 ? 4 : 2;
    std::vector<std::byte> bytes(values.size() * size);
    for (size_t i = 0; i < values.size(); ++i) {
      if (size > 1) {
        store_element(&bytes[i * size], type, values[i]);
      } else {
        const int magnitude = (type == TILEHOUND_E4M3 ? kE4m3 : kE5m2).at(std::lround(std::abs(values[i])));
        bytes[i] = static_cast<std::byte>(magnitude | (values[i] < 0 ? 0x80 : 0));
      }
    }
    void* place = memory_.emplace_back(gpu::allocate(bytes.size())).get();
    copy_to(place, bytes.data(), bytes.size());
    return place;
  }

  float scale_at(const tilehound_scales& scales, int64_t matrix, int64_t line, int64_t k) const {
    if (spec_.scaling == TILEHOUND_SCALING_NONE) return 1;
    if (spec_.scaling == TILEHOUND_SCALING_TENSOR) line = 0;
    const int64_t block = spec_.scaling == TILEHOUND_SCALING_BLOCK ? k / 128 : 0;
    return scales_[scales.data - args_.a_scales.data + matrix * scales.batch_stride +
                   line * scales.line_stride + block * scales.block_stride];
  }

  float sum(int64_t weight, int64_t row, int64_t column) const {
    const int64_t b_line = spec_.scaling == TILEHOUND_SCALING_BLOCK ? column / 128 : column;
    const bool k_major = spec_.layout == TILEHOUND_LAYOUT_TN;
    const float* b = &b_[weight * args_.stride_b + column * (k_major ? spec_.k : 1)];
    float total = 0;
    for (int64_t start = 0; start < spec_.k; start += 128) {
      float part = 0;
      for (int64_t k = start; k < std::min(start + 128, spec_.k); ++k)
        part += a_[row * spec_.k + k] * b[k * (k_major ? 1 : spec_.n)];
      total += part * scale_at(args_.a_scales, row / spec_.m, row % spec_.m, start) *
               scale_at(args_.b_scales, weight, b_line, start);
    }
    return args_.alpha * total;
  }

  // `row` counts through the whole batch.
  float expected(int64_t row, int64_t column) const {
    const int64_t weight =
        ends_.empty() ? row / spec_.m : std::ranges::upper_bound(ends_, row) - ends_.begin();
    if (weight == args_.batch) return kUntouched;
    const int64_t up = column + spec_.n - args_.ldd;
    const float* bias = &bias_[weight * args_.stride_bias];
    return spec_.epilogue.value(
        {sum(weight, row, column), bias[column], up == column ? 0 : sum(weight, row, up), bias[up],
         args_.beta * c_[row * args_.ldc + column], scales_[row], scales_[1 + column]});
  }

  FusedCase spec_;
  CUstream stream_;
  std::minstd_rand random_{7};
  std::vector<float> a_, b_, c_, bias_, scales_;
  std::vector<int32_t> ends_;
  std::vector<gpu::Memory> memory_;
  tilehound_gemm_args args_{};
};

class GpuFusedCalls : public OnGpu {
 protected:
  void expect_right(const std::vector<FusedCase>& cases) const {
    const Context context;
    for (const FusedCase& spec : cases) {
      const FusedProduct product(spec, stream.get());
      const std::string problem = call_of(product.args()).problem().label();
      try {
        context.gemm(product.args(), stream.get());
        EXPECT_TRUE(product.is_right()) << problem << " with " << context.choice(product.args()).config;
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
