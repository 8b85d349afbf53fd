// The checks' inputs and bounds, against accumulators simulated on the CPU.
#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <random>
#include <set>

#include "ops/gemm/trial_checks.hpp"

namespace tilehound::gemm {
namespace {

using check::IntegerInputs;
using Products = std::vector<double>;

double round_to_bits(double value, int bits) {
  int exponent = 0;
  std::frexp(value, &exponent);
  return std::ldexp(std::nearbyint(std::ldexp(value, bits - exponent)), exponent - bits);
}

double round_to_f16(double value) {
  return std::abs(value) >= 65520 ? value * INFINITY : round_to_bits(value, 11);
}

double exact_sum(const Products& products) {
  double sum = 0;
  for (const double product : products) sum += product;
  return sum;
}

double rounding_sum(const Products& products, double (*round)(double)) {
  double sum = 0;
  for (const double product : products) sum = round(sum + product);
  return sum;
}

double round_to_f32(double value) { return static_cast<float>(value); }
double round_to_bf16(double value) { return round_to_bits(value, 8); }

// A tensor core adds `width` products and the accumulator at once. It aligns them to the largest, cuts each
// to `bits` bits, and cuts the sum to fp32.
double truncating_sum(const Products& products, size_t width, int bits) {
  const auto unit_of = [](double value, int kept) { return std::ldexp(1.0, std::ilogb(value) + 1 - kept); };
  double sum = 0;
  for (size_t begin = 0; begin < products.size(); begin += width) {
    const size_t end = std::min(begin + width, products.size());
    double largest = std::abs(sum);
    for (size_t i = begin; i < end; ++i) largest = std::max(largest, std::abs(products[i]));
    if (largest == 0) continue;
    const double unit = unit_of(largest, bits);
    double units = std::trunc(sum / unit);
    for (size_t i = begin; i < end; ++i) units += std::trunc(products[i] / unit);
    sum = units * unit;
    if (sum != 0) sum = std::trunc(sum / unit_of(sum, 24)) * unit_of(sum, 24);
  }
  return sum;
}

double hopper_sum(const Products& products) { return truncating_sum(products, 16, 26); }
double ampere_sum(const Products& products) { return truncating_sum(products, 8, 25); }

Products normal_products(int k, std::mt19937& random) {
  std::normal_distribution<double> normal;
  Products products(k);
  for (double& product : products) product = round_to_f16(normal(random)) * round_to_f16(normal(random));
  return products;
}

Products integer_products(const IntegerInputs& inputs, int row, int column) {
  Products products(inputs.k);
  for (int k = 0; k < inputs.k; ++k) {
    products[k] = inputs.element(IntegerInputs::kA, inputs.line(IntegerInputs::kA, row), k) *
                  inputs.element(IntegerInputs::kB, inputs.line(IntegerInputs::kB, column), k);
  }
  return products;
}

bool within_bound(double found, double expected, int k, Dtype out) {
  return std::abs(found - expected) <= check::ErrorBound{out, accumulation_bound(k)}.tolerance(expected, 0);
}

TEST(RandomCheck, Fp32AccumulationPassesWhetherItRoundsOrTruncates) {
  std::mt19937 random(1);
  for (const int k : {1, 3, 16, 100, 1000, 16'384, 500'000}) {
    for (int trial = 0; trial < std::clamp(300'000 / k, 2, 3000); ++trial) {
      Products products = normal_products(k, random);
      // Truncation loses most where the partial sums are large, so make this one a six-sigma element.
      if (trial == 0) {
        for (double& product : products) product += round_to_bits(6 / std::sqrt(k), 8);
      }
      const double exact = exact_sum(products);
      for (const double sum :
           {rounding_sum(products, round_to_f32), hopper_sum(products), ampere_sum(products)}) {
        ASSERT_TRUE(within_bound(sum, exact, k, Dtype::kF32)) << k << ": " << sum - exact;
        ASSERT_TRUE(within_bound(round_to_f16(sum), exact, k, Dtype::kF16)) << k;
        ASSERT_TRUE(within_bound(round_to_bf16(sum), exact, k, Dtype::kBf16)) << k;
      }
    }
  }
}

TEST(RandomCheck, Fp16AccumulationAndADroppedStepFailInMostElements) {
  std::mt19937 random(2);
  for (const int k : {64, 1000, 16'384}) {
    constexpr int kTrials = 30;
    int narrow_caught = 0;
    int dropped_caught = 0;
    for (int trial = 0; trial < kTrials; ++trial) {
      Products products = normal_products(k, random);
      const double exact = exact_sum(products);
      narrow_caught += within_bound(rounding_sum(products, round_to_f16), exact, k, Dtype::kF16) ? 0 : 1;
      products.resize(k - 16);
      dropped_caught += within_bound(round_to_bf16(hopper_sum(products)), exact, k, Dtype::kBf16) ? 0 : 1;
    }
    EXPECT_GT(narrow_caught, kTrials / 2) << k;
    EXPECT_GT(dropped_caught, kTrials / 2) << k;
  }
}

TEST(RandomCheck, TheSampleIsAffordableAndHasTheEdges) {
  EXPECT_EQ(reference_sample({2048, 2048, 4096}).rows, 2048);
  EXPECT_EQ(reference_sample({2048, 2048, 4096}).columns, 2048);
  for (const Shape& shape :
       {Shape{16384, 16384, 16384}, Shape{3, 500'000, 500'000}, Shape{5'326'464, 256, 48},
        Shape{9'000'000, 2, 4096}, Shape{1000, 1001, 999, 64}}) {
    const check::Sample sample = reference_sample(shape);
    const double products = 1.0 * sample.rows * sample.columns * shape.k * shape.batch;
    EXPECT_TRUE(products <= 0x1p34 && products >= 0x1p29) << shape.m << ": " << products;
    for (const auto& [count, extent] :
         {std::pair<int, int>{sample.rows, shape.m}, {sample.columns, shape.n}}) {
      EXPECT_EQ(sample.pick(0, count, extent), 0);
      EXPECT_EQ(sample.pick(count - 1, count, extent), extent - 1);
      for (int i = 1; i < count; ++i)
        ASSERT_LT(sample.pick(i - 1, count, extent), sample.pick(i, count, extent));
    }
  }
}

TEST(ExactCheck, CountingSignsGivesTheSameSumAsMultiplying) {
  for (const int k : {2, 3, 31, 32, 33, 34, 64, 65, 1000}) {
    for (const bool spikes : {false, true}) {
      const IntegerInputs inputs{.seed = 7U * k, .k = k, .spikes = spikes};
      const IntegerInputs::Line a = inputs.line(IntegerInputs::kA, 5);
      const IntegerInputs::Line b = inputs.line(IntegerInputs::kB, 9);
      EXPECT_EQ(a.scale * b.scale * inputs.dot(a.vector, b.vector), exact_sum(integer_products(inputs, 5, 9)))
          << k;
    }
  }
}

TEST(ExactCheck, EveryProductCountsAndRowsDiffer) {
  const IntegerInputs inputs{.seed = 3, .k = 64};
  std::set<Products> distinct;
  for (int row = 0; row < 128; ++row) {
    const Products products = integer_products(inputs, row, 0);
    EXPECT_EQ(std::ranges::count(products, 0), 0);
    distinct.insert(products);
  }
  EXPECT_GT(distinct.size(), 110U);
}

TEST(ExactCheck, ResultsStayWithinFp16AndExactInFp32) {
  for (const int k : {1, 4096, 500'000, 20'000'000, static_cast<int>(kMaxExtent)}) {
    const double eight_sigma = std::floor(8 * 9 * std::sqrt(k));
    const double largest = exact_alpha(k) * eight_sigma + 2 * 15 + 15;
    EXPECT_LT(largest, 65504) << k;
    EXPECT_EQ(largest, static_cast<float>(largest)) << k;
  }
  // The estimate above holds only if the vectors are as good as random.
  const IntegerInputs inputs{.seed = 4, .k = 500'000};
  double squares = 0;
  for (u32 i = 0; i < IntegerInputs::kVectors; ++i) squares += std::pow(inputs.dot(i, i * 7 % 256), 2);
  EXPECT_NEAR(squares / IntegerInputs::kVectors / inputs.k, 1, 0.3);
}

TEST(CancellationCheck, Fp32IsExactEvenIfSplitAndNarrowTypesAreNot) {
  for (const int k : {2, 3, 5, 16, 17, 200, 4096, 100'000}) {
    const IntegerInputs inputs{.seed = 5, .k = k, .spikes = true};
    int bf16_caught = 0;
    for (int row = 0; row < 10; ++row) {
      const Products products = integer_products(inputs, row, row);
      const double exact = exact_sum(products);
      EXPECT_EQ(hopper_sum(products), exact) << k;
      EXPECT_EQ(truncating_sum(products, 4, 24), exact) << k;
      const Products front(products.begin(), products.begin() + k / 2);
      const Products back(products.begin() + k / 2, products.end());
      EXPECT_EQ(round_to_f32(hopper_sum(front) + hopper_sum(back)), exact) << k;

      EXPECT_NE(rounding_sum(products, round_to_f16), exact) << k;
      EXPECT_NE(round_to_f16(hopper_sum(front)) + round_to_f16(hopper_sum(back)), exact) << k;
      bf16_caught += rounding_sum(products, round_to_bf16) != exact ? 1 : 0;
    }
    EXPECT_TRUE(k == 2 || bf16_caught > 0) << k;
  }
}

}  // namespace
}  // namespace tilehound::gemm
