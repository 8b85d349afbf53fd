// Calls with epilogues, FP8 and groups, and what they should give. Inputs are small integers and scales are
// powers of two, so every sum is exact in fp32.
#pragma once

#include <cmath>
#include <numeric>
#include <random>

#include "base/format.hpp"
#include "runtime/product.hpp"

namespace tilehound::runtime {

// What an epilogue sees of one element. In a gated pair, `acc` and `bias` are the gate's.
struct EpilogueTerms {
  float acc, bias, up, up_bias, residual, row_scale, column_scale;
};

struct TestEpilogue {
  const char* text = nullptr;
  float (*value)(const EpilogueTerms&) = [](const EpilogueTerms& terms) { return terms.acc; };
  float (*error)(const EpilogueTerms&) = [](const EpilogueTerms&) { return 0.0F; };  // Before rounding.

  bool names(std::string_view term) const {
    return text != nullptr && std::string_view(text).find(term) != std::string_view::npos;
  }
};

struct FusedCase {
  int64_t m, n, k;
  TestEpilogue epilogue;
  int32_t a_type = TILEHOUND_BF16;
  int32_t b_type = a_type;
  int32_t scaling = TILEHOUND_SCALING_NONE;
  std::vector<int32_t> rows;  // Of each group. Empty if there are no groups.
  int32_t layout = TILEHOUND_LAYOUT_TN;
  int64_t batch = 1;
  int32_t d_type = TILEHOUND_F32;  // Or BF16.
  // The elements between a gated pair's halves, which are NaN. If negative, the up half comes first. 0 gives
  // the pair as one matrix.
  int64_t halves_gap = 0;
  const char* family = "";  // That a Hopper GPU is to run it with.
};

// The operands on the host and on the GPU. D has a row more than it should use.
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
    std::tie(args_.a_type, args_.b_type, args_.d_type) = std::tie(spec.a_type, spec.b_type, spec.d_type);
    std::tie(args_.layout, args_.m, args_.n, args_.k) = std::tie(spec.layout, spec.m, spec.n, spec.k);
    std::tie(args_.a, args_.lda, args_.stride_a) =
        std::tuple(upload(a_, spec.a_type), spec.k, spec.m * spec.k);
    std::tie(args_.b, args_.stride_b) = std::tuple(upload(b_, spec.b_type), spec.n * spec.k);
    args_.ldb = spec.layout == TILEHOUND_LAYOUT_TN ? spec.k : spec.n;
    args_.d = upload(std::vector<float>((all_rows + 1) * columns, kUntouched), spec.d_type);
    args_.c = upload(c_, spec.d_type);
    args_.ldc = args_.ldd = columns;
    args_.stride_c = args_.stride_d = spec.m * columns;
    args_.batch = weights;
    args_.alpha = 0.5;
    args_.epilogue = spec.epilogue.text;
    if (spec.epilogue.names("residual")) args_.beta = -2;
    if (spec.epilogue.names("bias")) args_.bias = upload(bias_, spec.d_type);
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
    if (spec.halves_gap != 0) separate_halves();
  }

  const tilehound_gemm_args& args() const { return args_; }

  void set_rows(const std::vector<int32_t>& rows) {
    ends_ = rows;
    std::partial_sum(ends_.begin(), ends_.end(), ends_.begin());
    copy_to(args_.group_ends, ends_.data(), ends_.size() * sizeof(int32_t));
  }

  ::testing::AssertionResult is_right() const {
    const int64_t elements = (spec_.m * spec_.batch + 1) * args_.ldd;
    std::vector<std::byte> d(elements * bytes_of(spec_.d_type));
    gpu::check(gpu::driver().cuMemcpyDtoHAsync(d.data(), gpu::address(args_.d), d.size(), stream_),
               "downloading");
    gpu::check(gpu::driver().cuStreamSynchronize(stream_), "running the product");
    for (int64_t i = 0; i < elements; ++i) {
      const float found = load_element(&d[i * bytes_of(spec_.d_type)], spec_.d_type);
      const auto [right, tolerance] = expected(i / args_.ldd, i % args_.ldd);
      if (std::abs(found - right) <= tolerance) continue;
      return ::testing::AssertionFailure()
             << formatted("D[{}, {}] is {}, not {}", i / args_.ldd, i % args_.ldd, found, right);
    }
    return ::testing::AssertionSuccess();
  }

 private:
  static constexpr float kUntouched = 0x1.8p-13F;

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
    const size_t size = type >= TILEHOUND_E4M3 ? 1 : bytes_of(type);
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

  // Runs of `length` elements belong to the gate and to the up projection in turn.
  std::pair<const void*, const void*> upload_apart(const std::vector<float>& values, int64_t length,
                                                   int32_t type) {
    const int64_t half = std::ssize(values) / 2;
    const int64_t second = half + std::abs(spec_.halves_gap);
    const std::array<int64_t, 2> starts{spec_.halves_gap > 0 ? 0 : second, spec_.halves_gap > 0 ? second : 0};
    std::vector<float> apart(second + half, std::nanf(""));
    for (int64_t i = 0; i < 2 * half; ++i)
      apart[starts.at(i / length % 2) + i / length / 2 * length + i % length] = values[i];
    const auto* memory = static_cast<const std::byte*>(upload(apart, type));
    return {memory + starts[0] * bytes_of(type), memory + starts[1] * bytes_of(type)};
  }

  void separate_halves() {
    const bool k_major = spec_.layout == TILEHOUND_LAYOUT_TN;
    const int64_t columns = spec_.n / 2;
    std::tie(args_.b, args_.b_up) = upload_apart(b_, k_major ? columns * spec_.k : columns, spec_.b_type);
    std::tie(args_.bias, args_.bias_up) = upload_apart(bias_, columns, spec_.d_type);
    if (!k_major) args_.ldb = columns;
    args_.stride_b /= 2;
    args_.stride_bias /= 2;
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
    const float* b = &b_[weight * spec_.n * spec_.k + column * (k_major ? spec_.k : 1)];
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

  // With how far it may be off. `row` counts through the whole batch.
  std::pair<float, float> expected(int64_t row, int64_t column) const {
    const int64_t weight =
        ends_.empty() ? row / spec_.m : std::ranges::upper_bound(ends_, row) - ends_.begin();
    if (weight == args_.batch) return {kUntouched, 0.0F};
    const int64_t up = column + spec_.n - args_.ldd;
    const float* bias = &bias_[ends_.empty() ? 0 : weight * spec_.n];
    const EpilogueTerms terms{sum(weight, row, column),
                              bias[column],
                              up == column ? 0 : sum(weight, row, up),
                              bias[up],
                              args_.beta * c_[row * args_.ldc + column],
                              scales_[row],
                              scales_[1 + column]};
    const float value = spec_.epilogue.value(terms);
    const float rounding = spec_.d_type == TILEHOUND_BF16 ? 0x1p-8F * std::abs(value) : 0;
    return {value, spec_.epilogue.error(terms) + rounding};
  }

  FusedCase spec_;
  CUstream stream_;
  std::minstd_rand random_{7};
  std::vector<float> a_, b_, c_, bias_, scales_;
  std::vector<int32_t> ends_;
  std::vector<gpu::Memory> memory_;
  tilehound_gemm_args args_{};
};

}  // namespace tilehound::runtime
