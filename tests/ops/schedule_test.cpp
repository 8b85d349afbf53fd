#include "ops/gemm/schedule.hpp"

#include <gtest/gtest.h>

#include "ops/random_cases.hpp"

namespace tilehound::gemm {
namespace {

constexpr int64_t kSms = 132;

GemmLaunch persistent(int max_parts) {
  return {.tile_m = 128, .tile_n = 256, .tile_k = 64, .blocks_per_sm = 1, .max_parts = max_parts};
}

TEST(Divisor, AgreesWithDivisionBelowTwoToThe31) {
  RandomCases random(1);
  constexpr u32 kLargest = (1U << 31) - 1;
  for (int i = 0; i < 20'000; ++i) {
    const auto value = static_cast<u32>(random.between(1, kLargest >> random.between(0, 30)));
    const Divisor divisor(value);
    const u32 last_multiple = kLargest / value * value;
    for (const u32 dividend : {0U, value - 1, value, last_multiple - 1, last_multiple, kLargest}) {
      ASSERT_EQ(divisor.quotient(dividend), dividend / value) << dividend << " / " << value;
    }
  }
}

TEST(Division, UsesTheFewestBlocksThatNeedNoFurtherWave) {
  const Division division = divide(persistent(1), 4096, 4096, 4096, 1, kSms);
  EXPECT_EQ(division.jobs, 512);
  EXPECT_EQ(division.clusters, 128);
}

TEST(Division, CutsOnlyTheTilesOfTheLastWave) {
  const Division division = divide(persistent(32), 128, int64_t{256} * 140, 4096, 1, kSms);
  EXPECT_EQ(division.cut_tiles, 8);
  EXPECT_EQ(division.parts, 16);
  EXPECT_EQ(division.jobs, 132 + 8 * 16);
}

TEST(Division, LeavesAWaveThatIsMoreThanHalfFull) {
  EXPECT_EQ(divide(persistent(32), 128, int64_t{256} * 67, 4096, 1, kSms).cut_tiles, 0);
}

TEST(Schedule, SlicesCoverKAndNoneIsEmpty) {
  RandomCases random(2);
  for (int i = 0; i < 5'000; ++i) {
    GemmLaunch launch = persistent(i % 2 == 0 ? 32 : 1);
    if (launch.max_parts == 1) launch.cluster_k = static_cast<int>(random.between(1, 8));
    const Shape shape = random.shape();
    const Division division = divide(launch, shape.m, shape.n, shape.k, shape.batch, random.between(1, kSms));
    const GemmSchedule schedule = make_schedule(launch, division);
    const u32 slices = schedule.parts.value * launch.cluster_k;
    ASSERT_GE(schedule.slice_steps, 1U);
    ASSERT_GE((slices * schedule.slice_steps + schedule.long_slices) * launch.tile_k, shape.k);
    ASSERT_LE(schedule.clusters, schedule.jobs);
  }
}

}  // namespace
}  // namespace tilehound::gemm
