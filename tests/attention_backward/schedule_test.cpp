#include "attention_backward/schedule.h"

#include <gtest/gtest.h>

#include <map>
#include <random>
#include <set>

#include "ops/attention_backward/schedule.hpp"

namespace tilehound::attention_backward {
namespace {

constexpr int kKeys = 8;
constexpr int kQueries = 4;
using Jobs = Scheduler<kKeys, kQueries>;

// A small random call, with the tables that it points to.
class RandomCall {
 public:
  explicit RandomCall(std::mt19937& random) {
    const auto up_to = [&](int most) { return static_cast<int>(random() % (most + 1)); };
    const auto reach = [&] { return std::array{0, up_to(20), kMaxLength}[up_to(2)]; };
    AttentionParams& call = params.forward;
    call = {.batch = 1 + up_to(3), .kv_heads = 1 + up_to(1), .queries = 1 + up_to(40), .keys = 1 + up_to(40)};
    call.heads = call.kv_heads * (1 + up_to(3));
    call.mask = {reach(), reach(), up_to(1) == 1};
    const int form = up_to(2);
    for (int i = 0; i < call.batch; ++i) {
      query_starts_.push_back(query_starts_.back() + (form == 1 ? up_to(40) : call.queries));
      key_starts_.push_back(key_starts_.back() + (form == 1 ? up_to(40) : call.keys));
      const int end = form == 2 ? up_to(call.keys) : key_starts_[i + 1] - key_starts_[i];
      ranges_.insert(ranges_.end(), {form == 2 ? up_to(end) : 0, end});
    }
    if (form == 1) {
      std::tie(call.query_starts, call.key_starts) = std::pair(query_starts_.data(), key_starts_.data());
      call.total_queries = query_starts_.back() + 1 + up_to(9);
      call.total_keys = key_starts_.back() + 1 + up_to(9);
    }
    if (form == 2) call.key_ranges = ranges_.data();
    const BackwardLaunch launch{
        .tile_keys = kKeys, .tile_queries = kQueries, .spacing = 15, .most_steps = 1 + up_to(30)};
    params.schedule = make_timetable(launch, call, 1 + up_to(60)).schedule;
    if (form == 1) std::tie(call.queries, call.keys) = std::pair(call.total_queries, call.total_keys);
  }

  int queries(int sequence) const { return query_starts_[sequence + 1] - query_starts_[sequence]; }

  // As launch.h has it, for queries past the end too.
  bool sees(int sequence, int query, int key) const {
    const AttentionMask& mask = params.forward.mask;
    const int first = ranges_[size_t{2} * sequence];
    const int end = ranges_[size_t{2} * sequence + 1];
    const int diagonal = query + (mask.bottom_right ? end - queries(sequence) : 0);
    return key >= first && key < end && key >= diagonal - mask.before && key <= diagonal + mask.after;
  }

  size_t visible_pairs() const {
    size_t pairs = 0;
    for (int sequence = 0; sequence < params.forward.batch; ++sequence) {
      for (int query = 0; query < queries(sequence); ++query) {
        for (int key = 0; key <= 40; ++key) pairs += sees(sequence, query, key) ? params.forward.heads : 0;
      }
    }
    return pairs;
  }

  std::vector<Job> jobs() const {
    std::vector<Job> found;
    for (u32 unit = 0; unit < params.schedule.units; ++unit) {
      Job job;
      Jobs::find_job(params, unit, job);
      if (job.steps > 0) found.push_back(job);
    }
    return found;
  }

  BackwardParams params;

 private:
  std::vector<int> query_starts_{0};
  std::vector<int> key_starts_{0};
  std::vector<int> ranges_;
};

TEST(BackwardSchedule, EachVisiblePairIsInOneStepAndClearStepsHideNothing) {
  std::mt19937 random(1);
  for (int i = 0; i < 400; ++i) {
    const RandomCall call(random);
    std::set<std::array<int, 4>> pairs;
    for (const Job& job : call.jobs()) {
      for (int step = 0; step < job.steps; ++step) {
        const int head = Jobs::query_head(job, step);
        ASSERT_EQ(job.kv_head, head / (call.params.forward.heads / call.params.forward.kv_heads));
        for (int at = 0; at < kKeys * kQueries; ++at) {
          const int sequence = job.sequence.index;
          const int query = Jobs::query_tile(call.params.schedule, job, step) * kQueries + at % kQueries;
          const int key = job.key + at / kQueries;
          if (!call.sees(sequence, query, key)) {
            ASSERT_GE(static_cast<u32>(step % job.pass_steps - job.first_clear_step), job.clear_steps)
                << "call " << i;
          } else if (query < call.queries(sequence)) {
            ASSERT_TRUE(step < job.whole_steps || key < job.key + kKeys / 2) << "call " << i;
            ASSERT_TRUE(pairs.insert({sequence, head, query, key}).second) << "call " << i;
          }
        }
      }
    }
    ASSERT_EQ(pairs.size(), call.visible_pairs()) << "call " << i;
  }
}

// If so, no block waits for a job that has yet to be taken.
TEST(BackwardSchedule, TurnsAtEverySumComeInTheOrderOfTheUnits) {
  constexpr int kFinished = -1;
  std::mt19937 random(2);
  int reuses = 0;
  for (int i = 0; i < 1000; ++i) {
    const RandomCall call(random);
    const BackwardSchedule& schedule = call.params.schedule;
    std::map<std::pair<u32, int>, int> query_turns;  // By index and 0.
    std::map<std::pair<u32, int>, int> key_turns;
    for (const Job& job : call.jobs()) {
      ASSERT_LT(job.key_slot, schedule.key_slots);
      int& key_turn = key_turns[{job.key_slot, job.kv_head}];
      ASSERT_EQ(key_turn, job.part) << "call " << i;
      key_turn = job.part + 1 == job.parts ? kFinished : job.part + 1;
      for (int step = 0; step < job.steps; ++step) {
        const int tile = Jobs::query_tile(schedule, job, step);
        const u32 index = job.first_index + Jobs::query_head(job, step) * schedule.head_tiles + tile;
        ASSERT_LT(index, schedule.query_slots * call.params.forward.heads);
        if (index >= schedule.query_sums.value) {
          ASSERT_EQ((query_turns[{index - schedule.query_sums.value, 0}]), kFinished) << "call " << i;
          ++reuses;
        }
        int& turn = query_turns[{index, 0}];
        ASSERT_EQ(turn, tile >= job.begins_from ? 0 : job.key_tile) << "call " << i;
        turn = tile < job.finishes_below ? kFinished : job.key_tile + 1;
      }
    }
    for (const auto& turns : {query_turns, key_turns}) {
      for (const auto& [sum, turn] : turns) ASSERT_EQ(turn, kFinished) << "call " << i;
    }
  }
  EXPECT_GT(reuses, 1000);
}

TEST(BackwardSchedule, FewKeyTilesAreSpreadOverTheGpuAndManyAreLeftWhole) {
  const BackwardLaunch launch{.tile_keys = 128, .tile_queries = 64, .spacing = 15, .most_steps = 1600};
  const auto schedule_of = [&](const AttentionParams& call) {
    return make_timetable(launch, call, 132).schedule;
  };
  EXPECT_GE(schedule_of({.heads = 12, .kv_heads = 12, .queries = 32760, .keys = 512}).units, 132U);
  EXPECT_GE(schedule_of({.heads = 32, .kv_heads = 1, .queries = 2048, .keys = 2048}).units, 132U);
  EXPECT_EQ(
      schedule_of({.batch = 32, .heads = 32, .kv_heads = 8, .queries = 1024, .keys = 1024}).job_heads.value,
      4U);
}

}  // namespace
}  // namespace tilehound::attention_backward
