#include "attention/paged_schedule.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <map>
#include <numeric>
#include <utility>

#include "attention/shapes.hpp"
#include "ops/attention/kernel.hpp"
#include "ops/attention/schedule.hpp"

namespace tilehound::attention {
namespace {

// One thread in the place of all lanes.
struct LoopedWarp {
  template <class Holds>
  static int first(int from, int end, Holds holds) {
    while (from < end && !holds(from)) ++from;
    return from;
  }

  static bool any(bool flag) { return flag; }

  struct Sums {
    template <class Value>
    explicit Sums(Value value) {
      for (int lane = 0; lane < kLanes; ++lane) before[lane + 1] = before[lane] + value(lane);
    }

    u32 total() const { return before.back(); }

    int find(u32 position, u32& start) const {
      const int lane = first(0, kLanes, [&](int i) { return before[i + 1] > position; });
      start = before[lane];
      return lane;
    }

    std::array<u32, kLanes + 1> before{};
  };
};

constexpr AttentionLaunch kPagedTiling{.tile_tokens = 32,
                                       .tile_heads = 4,
                                       .tile_keys = 128,
                                       .max_parts = 128,
                                       .part_floats = 17408,
                                       .features = {.paged = true}};
using PagedJobs =
    PagedScheduler<kPagedTiling.tile_tokens, kPagedTiling.tile_heads, kPagedTiling.tile_keys, LoopedWarp>;

struct PagedBatch {
  // Each is a number of sequences, with their queries and keys.
  explicit PagedBatch(const std::vector<std::array<int, 3>>& groups) {
    for (const auto [count, queries, keys] : groups) {
      for (int i = 0; i < count; ++i) {
        starts.push_back(starts.back() + queries);
        lengths.push_back(keys);
      }
    }
    shape.batch = std::ssize(lengths);
  }

  AttentionParams call(int clusters = 132, size_t scratch_bytes = kMaxScratchBytes) const {
    AttentionParams made = dense_call(shape);
    made.query_starts = starts.data();
    made.cache.lengths = lengths.data();
    schedule_call(made, kPagedTiling, clusters, scratch_bytes);
    return made;
  }

  Shape shape{1, 32, 8, 4096, 1 << 17, {}, make_mask(true, 0, true), true, {.paged = true}, 16};
  std::vector<int> starts{0};
  std::vector<int> lengths;
};

using Tiles = std::map<std::tuple<int, int, int>, std::vector<Job>>;

// Checks that every job stays inside the tensors and scratch, and that every part is joined once, with its
// tile.
Tiles checked_jobs(const AttentionParams& call) {
  Tiles tiles;
  std::map<int, Job> parts;
  for (u32 cluster = 0; cluster < call.schedule.clusters; ++cluster) {
    PagedJobs::for_each_job(call, cluster, [&](const Job& job) {
      tiles[{job.sequence, job.head, job.token}].push_back(job);
      EXPECT_TRUE(job.query_start >= 0 && job.token < job.queries &&
                  job.query_start + job.queries <= call.total_queries && job.head < call.heads);
      EXPECT_TRUE(job.first_key >= 0 && job.key_end <= call.total_keys);
      const int box = call.paged_schedule.box_tokens;
      EXPECT_TRUE(job.first_key % box == 0 || job.first_key / box >= job.keys / box)
          << "a box spans two pages";
      EXPECT_EQ(job.steps, std::max(ceil_div(job.key_end - job.first_key, kPagedTiling.tile_keys), 1));
      EXPECT_TRUE(job.slot < 0 ||
                  (job.slot < int(call.schedule.units) && parts.emplace(job.slot, job).second));
    });
  }
  for (u32 cluster = 0; cluster < call.schedule.clusters; ++cluster) {
    Job tile;
    const u32 count = PagedJobs::tile_to_join(call, cluster, tile);
    if (count == 0) continue;
    EXPECT_NE(cluster, 0U) << "the first block of the second kernel only waits";
    const std::vector<Job>& jobs = tiles[{tile.sequence, tile.head, tile.token}];
    EXPECT_EQ(jobs.size(), count);
    for (const Job& job : jobs) EXPECT_TRUE(u32(job.slot - tile.slot) < count && parts.erase(job.slot) == 1);
  }
  EXPECT_TRUE(parts.empty());
  return tiles;
}

TEST(PagedSchedule, EveryTileGetsEachOfItsKeysOnce) {
  RandomShapes random(9);
  for (int round = 0; round < 300 && !HasFailure(); ++round) {
    SCOPED_TRACE(round);
    std::vector<std::array<int, 3>> groups(random.one_of({1, 3, 20}));
    for (auto& [count, queries, keys] : groups) {
      queries = random.one_of({0, 1, 1, 1, random.between(2, 70), random.between(2, 1200)});
      count = queries > 1 ? 1 : random.one_of({1, 1, 9});
      keys = random.one_of({0, queries, random.between(1, 300), random.between(1, 30000)});
    }
    PagedBatch batch(groups);
    Shape& shape = batch.shape;
    shape.kv_heads = random.one_of({1, 2, 7, 8, round % 10 == 0 ? 140 : 12});
    shape.heads = shape.kv_heads * kPagedTiling.tile_heads;
    shape.page_size = random.one_of({16, 48, 64, 512});
    shape.mask = make_mask(random.between(0, 3) > 0, random.one_of({0, 0, 3, 100, 2000}), true);
    const AttentionParams call =
        batch.call(random.one_of({1, 7, 66, 132, 132}), random.one_of({0, 4 << 20, 32 << 20, 32 << 20}));

    Tiles tiles = checked_jobs(call);
    for (int sequence = 0; sequence < call.batch; ++sequence) {
      const int queries = batch.starts[sequence + 1] - batch.starts[sequence];
      const int keys = batch.lengths[sequence];
      for (int token = 0; token < queries && keys > 0; token += kPagedTiling.tile_tokens) {
        const int last = std::min(token + kPagedTiling.tile_tokens, queries) - 1;
        const int first_key = std::max(token + keys - queries - call.mask.before, 0);
        const int key_end = std::min(last + keys - queries + call.mask.after + 1, keys);
        for (int head = 0; head < call.heads; head += kPagedTiling.tile_heads) {
          const auto tile = tiles.extract({sequence, head, token});
          ASSERT_FALSE(tile.empty());
          std::vector<Job>& jobs = tile.mapped();
          ASSERT_TRUE(jobs.size() == 1 || jobs[0].slot >= 0);
          std::ranges::sort(jobs, {}, &Job::first_key);
          const int box = call.paged_schedule.box_tokens;
          int next = first_key / box == keys / box ? first_key : first_key - first_key % box;
          for (const Job& job : jobs) {
            if (job.key_end > job.first_key) {
              ASSERT_EQ(std::exchange(next, job.key_end), job.first_key);
            }
          }
          ASSERT_EQ(next, std::max(key_end, 0));
        }
      }
    }
    EXPECT_TRUE(tiles.empty());
  }
}

TEST(PagedSchedule, NoClusterHasMuchMoreWorkThanTheAverage) {
  for (const std::vector<std::array<int, 3>>& groups :
       std::vector<std::vector<std::array<int, 3>>>{{{1, 1, 65536}},
                                                    {{17, 1, 8192}},
                                                    {{128, 1, 2048}},
                                                    {{1, 1, 100000}, {99, 4, 1000}},
                                                    {{200, 1, 0}, {3, 1, 30000}, {200, 0, 500}, {1, 1, 9000}},
                                                    {{1, 2048, 16384}},
                                                    {{4, 2048, 2048}},
                                                    {{60, 1, 3000}, {1, 64, 100000}, {1, 1924, 1924}}}) {
    const PagedBatch batch(groups);
    const AttentionParams call = batch.call();
    std::vector<int> steps(132);  // The start of a job counts as one.
    for (u32 cluster = 0; cluster < steps.size(); ++cluster)
      PagedJobs::for_each_job(call, cluster, [&](const Job& job) { steps[cluster] += job.steps + 1; });
    EXPECT_LE(std::ranges::max(steps), 1.07 * std::reduce(steps.begin(), steps.end()) / 132)
        << testing::PrintToString(groups);
  }
}

TEST(PagedSchedule, TilesThatShareOutEvenlyAreNotCut) {
  const PagedBatch batch({{16, 1, 8192}, {16, 1, 0}});
  const Tiles tiles = checked_jobs(batch.call());
  EXPECT_EQ(tiles.size(), 16 * 8);
  for (const auto& [tile, jobs] : tiles) EXPECT_LT(jobs.at(0).slot, 0);
}

TEST(PagedSchedule, DamagedTablesNeverLeadOutsideTheTensors) {
  RandomShapes random(10);
  for (int round = 0; round < 20 && !HasFailure(); ++round) {
    PagedBatch batch({{random.one_of({2, 70, 300}), 1, 1}});
    batch.shape.queries = 3;
    batch.shape.keys = random.one_of({1000, kMaxLength});
    for (std::vector<int>* table : {&batch.starts, &batch.lengths}) {
      for (int& entry : *table) entry = random.one_of({random.between(-50, 2500), INT32_MAX, INT32_MIN, 0});
    }
    checked_jobs(batch.call());
  }
}

}  // namespace
}  // namespace tilehound::attention
