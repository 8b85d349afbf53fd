#include "attention/schedule.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <map>
#include <numeric>
#include <set>

#include "attention/shapes.hpp"
#include "ops/attention/kernel.hpp"
#include "ops/attention/problem.hpp"
#include "ops/attention/schedule.hpp"

namespace tilehound::attention {
namespace {

constexpr AttentionLaunch kTiling{.tile_tokens = 96,
                                  .tile_heads = 2,
                                  .tile_keys = 80,
                                  .sorted_rounds = 4,
                                  .max_parts = 128,
                                  .part_floats = 1024};
using Jobs = Scheduler<kTiling.tile_tokens, kTiling.tile_heads, kTiling.tile_keys>;

std::vector<int> random_starts(RandomShapes& random, int batch, int longest) {
  std::vector<int> starts{0};
  for (int i = 0; i < batch; ++i)
    starts.push_back(starts.back() + random.one_of({0, longest, random.between(0, longest)}));
  return starts;
}

// Each query must meet each key that it sees in exactly one job of `jobs`, which are those of one tile.
void expect_tile_covered(const std::vector<Job>& jobs, const AttentionMask& mask, int first, int queries,
                         int keys, int first_key = 0) {
  const int last = std::min(first + kTiling.tile_tokens, queries) - 1;
  std::vector<int> visits(keys);
  for (const Job& job : jobs) {
    ASSERT_EQ(std::pair(job.queries, job.keys), std::pair(queries, keys));
    ASSERT_LE(job.key_end, std::min(keys, job.first_key + job.steps * kTiling.tile_keys));
    for (int key = job.first_key; key < job.key_end; ++key) ++visits[key];
  }
  // What the tile's queries see together is one range, which begins with the first's and ends with the
  // last's.
  for (int key = 0; key < keys; ++key) {
    const bool seen = sees({mask.before, kMaxLength, mask.bottom_right}, first, queries, key, keys) &&
                      sees({kMaxLength, mask.after, mask.bottom_right}, last, queries, key, keys);
    ASSERT_EQ(visits[key], seen && key >= first_key ? 1 : 0) << "key " << key << " of the tile at " << first;
  }
}

TEST(AttentionSchedule, EveryTileGetsEachOfItsKeysOnce) {
  RandomShapes random(2);
  std::set<std::string> sections;
  for (int i = 0; i < 200; ++i) {
    const Shape shape = random.next({}, kTiling.tile_heads);
    SCOPED_TRACE(make_problem(shape)->text());
    AttentionParams call = dense_call(shape);
    const std::vector<int> query_starts = random_starts(random, call.batch, call.queries);
    const std::vector<int> key_starts = random_starts(random, call.batch, call.keys);
    if (shape.variable_lengths) {
      call.query_starts = query_starts.data();
      call.key_starts = key_starts.data();
    }
    call.schedule = make_schedule(kTiling, call, random.one_of({1, 7, 132}), kMaxScratchBytes);
    if (call.schedule.paired_units > 0) sections.insert("paired");
    if (call.schedule.whole_units < call.schedule.units)
      sections.insert(shape.variable_lengths ? "ragged" : "cut");

    std::map<std::tuple<int, int, int>, std::vector<Job>> tiles;
    std::set<int> slots;
    for (u32 cluster = 0; cluster < call.schedule.clusters; ++cluster) {
      Jobs::for_each_job(call, cluster, [&](const Job& job) {
        tiles[{job.sequence, job.head, job.token}].push_back(job);
        EXPECT_TRUE(job.slot < 0 || slots.insert(job.slot).second);
      });
    }
    for (int sequence = 0; sequence < call.batch; ++sequence) {
      const int queries =
          shape.variable_lengths ? query_starts[sequence + 1] - query_starts[sequence] : call.queries;
      const int keys = shape.variable_lengths ? key_starts[sequence + 1] - key_starts[sequence] : call.keys;
      for (int head = 0; head < call.heads; head += kTiling.tile_heads) {
        for (int token = 0; token < queries; token += kTiling.tile_tokens) {
          const auto tile = tiles.extract({sequence, head, token});
          ASSERT_FALSE(tile.empty());
          ASSERT_EQ(tile.mapped().size(), tile.mapped().front().slot < 0 ? 1 : call.schedule.parts.value);
          if (head < 8) expect_tile_covered(tile.mapped(), call.mask, token, queries, keys);
        }
      }
    }
    EXPECT_TRUE(tiles.empty());
  }
  EXPECT_EQ(sections.size(), 3);
}

TEST(AttentionSchedule, AKeyRangeBoundsEveryJobAndEndsABottomRightMask) {
  using RangedJobs = Scheduler<kTiling.tile_tokens, kTiling.tile_heads, kTiling.tile_keys, true>;
  RandomShapes random(7);
  for (int i = 0; i < 300; ++i) {
    Shape shape = random.next({}, kTiling.tile_heads);
    shape.batch = shape.kv_heads = 1;
    shape.heads = kTiling.tile_heads;
    shape.variable_lengths = false;
    AttentionParams call = dense_call(shape);
    const auto any_key = [&] {
      return random.one_of(
          {INT32_MIN, INT32_MAX, random.between(0, call.keys), random.between(0, call.keys)});
    };
    const int range[] = {any_key(), any_key()};
    call.key_ranges = range;
    call.schedule = make_schedule(kTiling, call, 132, kMaxScratchBytes);
    const int first = std::clamp(range[0], 0, call.keys);
    const int end = std::clamp(range[1], first, call.keys);
    std::map<int, std::vector<Job>> tiles;
    for (u32 cluster = 0; cluster < call.schedule.clusters; ++cluster)
      RangedJobs::for_each_job(call, cluster, [&](const Job& job) { tiles[job.token].push_back(job); });
    for (int token = 0; token < call.queries; token += kTiling.tile_tokens)
      expect_tile_covered(tiles.at(token), call.mask, token, call.queries, end, first);
  }
}

TEST(AttentionSchedule, NoClusterHasMuchMoreWorkThanTheAverage) {
  for (const char* fields : {"batch=32,heads=16,q=1024,causal", "batch=1,heads=16,q=32768,causal",
                             "batch=2,heads=16,q=16384", "batch=9,heads=16,kv_heads=8,q=1,kv=32768"}) {
    AttentionParams call = dense_call(*shape_of(*parse_problem(formatted("attention:{},d=128", fields))));
    call.schedule = make_schedule(kTiling, call, 132, kMaxScratchBytes);
    std::vector<int> steps(132);
    for (u32 cluster = 0; cluster < call.schedule.clusters; ++cluster) {
      Jobs::for_each_job(call, cluster, [&](const Job& job) { steps[cluster] += job.steps; });
    }
    EXPECT_LE(std::ranges::max(steps), 1.03 * std::reduce(steps.begin(), steps.end()) / 132) << fields;
  }
}

TEST(AttentionSchedule, WithoutScratchNoTileIsCut) {
  const AttentionParams call =
      dense_call(*shape_of(*parse_problem("attention:heads=2,kv_heads=1,q=1,kv=32768,d=128")));
  EXPECT_GT(make_schedule(kTiling, call, 132, kMaxScratchBytes).units, 100);
  EXPECT_EQ(make_schedule(kTiling, call, 132, 0).units, 1);
}

TEST(AttentionSchedule, DamagedStartsNeverLeadOutsideTheTensors) {
  RandomShapes random(3);
  AttentionParams call = dense_call(*shape_of(*parse_problem("attention:batch=6,heads=2,q=300,d=64,varlen")));
  for (int i = 0; i < 200; ++i) {
    std::vector<int> starts(call.batch + 1);
    for (int& start : starts) start = random.one_of({random.between(-50, 2500), INT32_MAX, INT32_MIN, 0});
    call.query_starts = call.key_starts = starts.data();
    call.schedule = make_schedule(kTiling, call, 1, 0);
    Jobs::for_each_job(call, 0, [&](const Job& job) {
      EXPECT_TRUE(job.query_start >= 0 && job.query_start + job.queries <= call.total_queries);
      EXPECT_TRUE(job.key_start >= 0 && job.key_start + job.keys <= call.total_keys);
      EXPECT_LE(std::max(job.queries, job.keys), 300);
    });
  }
}

}  // namespace
}  // namespace tilehound::attention
