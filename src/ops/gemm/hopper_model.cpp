// The Hopper family's space: which configs are worth ranking, and what lies next to one.
#include <algorithm>

#include "ops/gemm/hopper_rules.hpp"
#include "ops/gemm/model.hpp"

namespace tilehound::hopper {
namespace {

using gemm::Query;

constexpr int kMostExactColumns = 128;  // With more, the SIMT family's square tiles are faster.

const Family& hopper_family() {
  static const Family& family = find_family("hopper");
  return family;
}

std::vector<int> sorted_values(std::string_view knob) {
  std::vector<int> values = std::ranges::find(hopper_family().knobs, knob, &Knob::name)->values;
  std::ranges::sort(values);
  return values;
}

// Steps that the busiest block takes, in all its jobs.
int64_t steps_of_a_block(const Knobs& knobs, const gemm::Division& work) {
  return ceil_div(work.jobs, work.clusters) * ceil_div(work.steps, work.parts * knobs.split_k);
}

// Sets `stages` to the most that are of use and leave room for `blocks` blocks on an SM, or to the least.
void fit_stages(const Query& query, Knobs& knobs, int blocks) {
  static const std::vector<int> depths = sorted_values("stages");
  knobs.stages = depths.back();
  const Plan plan(knobs, query.shape.kind);
  const int64_t useful = steps_of_a_block(knobs, division_of(query, plan));
  const int room = std::min(query.device.shared_per_block,
                            query.device.shared_per_sm / blocks - gpu::kReservedSharedBytes);
  for (size_t i = depths.size() - 1; i > 0; knobs.stages = depths[--i]) {
    if (depths[i - 1] >= useful || knobs.stages * plan.stage_bytes > room) continue;
    if (Plan(knobs, query.shape.kind).launch.shared_bytes <= room) return;
  }
}

// Sets the knobs that the cost model cannot judge.
void choose_details(const Query& query, Knobs& knobs) {
  const Plan plan(knobs, query.shape.kind);
  const gemm::Division work = division_of(query, plan);
  const bool several_rounds = work.jobs > work.clusters;
  const bool offline = query.mode == Mode::kOffline;
  knobs.pdl = offline || plan.has_prepass ? kNextAfterWait : kNextAfterExit;
  const bool foreseeable = !query.shape.kind.grouped;
  knobs.prefetch = offline && foreseeable ? 4 : 0;
  const bool streams_weights = query.shape.kind.grouped && work.rows <= 2;
  // The policy knows only 16-bit problems, and corrects this for them.
  const bool reuses_b = several_rounds && (work.rows > 2 || size_of(query.shape.kind.in) == 2);
  knobs.evict = streams_weights ? kEvictB : reuses_b ? kEvictD : kEvictA | kEvictB;
  // In one wave, the 16 blocks of a GPC should cover a square. In several, all blocks in flight should.
  knobs.band = several_rounds && (plan.partial_sums == 0 || knobs.tile_m < 256) ? 8 : 4;
  knobs.warm = !offline && foreseeable && knobs.tile_m + knobs.tile_n <= 96 && query.shape.k <= 256 ? 4 : 0;

  for (const int store : {kStoreBuffered, kStoreDeferred, kStoreStaged, kStoreDirect}) {
    knobs.store = store;
    const bool worthwhile = store >= kStoreDeferred
                                ? several_rounds
                                : knobs.tile_m * knobs.tile_n >= 64 * 32 && work.cut_tiles < work.tiles;
    Knobs smallest = knobs;
    smallest.stages = 2;
    if (worthwhile && find_obstacle(query, smallest, Plan(smallest, query.shape.kind)) == nullptr) return;
  }
}

struct Scored {
  Knobs knobs;
  double us = 0;
  int room = 1;
};

// Whether a knob that has a cost would do nothing.
bool is_idle(const Query& query, const Knobs& knobs, const gemm::Division& work) {
  return (knobs.parts > 1 && work.cut_tiles == 0) || (knobs.turns != 0 && work.jobs <= work.clusters) ||
         (knobs.blocks > 1 && work.jobs * knobs.cluster_m * knobs.cluster_n <= query.device.sms);
}

// With its details and stages, leaving room for `room` blocks on an SM. Its time is 0 if it is of no use.
Scored finished(const Query& query, Knobs knobs, int room) {
  choose_details(query, knobs);
  fit_stages(query, knobs, room);
  const Plan plan(knobs, query.shape.kind);
  // FP8's consumers look a stage ahead, so a short ring does better with shallow stages.
  if (plan.partial_sums > 0 && knobs.tile_k > kSlabK && knobs.stages < 4 && knobs.blocks == 1 &&
      steps_of_a_block(knobs, division_of(query, plan)) > knobs.stages)
    return {};
  // A tile of f32 takes twice as long to store.
  if (query.shape.kind.in == Dtype::kTf32 && knobs.store == kStoreStaged && knobs.consumers == 2 &&
      knobs.turns == 0 && knobs.stages > 3 && !plan.rows_in_registers && !plan.transposes)
    knobs.lag = 3;
  if (find_obstacle(query, knobs, plan) != nullptr) return {};
  if (is_idle(query, knobs, division_of(query, plan))) return {};
  return {knobs, predict_us(query, knobs, plan), room};
}

bool suits_tile_k(const Query& query, const Knobs& knobs, int tile_k) {
  const int64_t k_of_a_block =
      ceil_div<int64_t>(query.shape.k * size_of(query.shape.kind.in) / 2, knobs.split_k);
  const GemmKind& kind = query.shape.kind;
  if (size_of(kind.in) == 4 && !(knobs.swap != 0 ? kind.a_k_major : kind.b_k_major)) return tile_k == 64;
  return tile_k == 64 || (tile_k <= k_of_a_block && (knobs.tile_m + knobs.tile_n) * tile_k <= 192 * 128);
}

// Completes a choice of tile and split with the depth and blocks that the model likes best.
Scored complete(const Query& query, Knobs knobs) {
  Scored best;
  for (const int tile_k : {64, 128, 256}) {
    if (!suits_tile_k(query, knobs, tile_k)) break;
    knobs.tile_k = tile_k;
    // Blocks of this kernel on an SM, and blocks to leave room for, counting the next kernel's.
    for (const auto& [blocks, room] : {std::pair{1, 1}, {1, 2}, {2, 2}}) {
      if (room > blocks && query.mode != Mode::kOffline) continue;
      if (blocks > 1 && (knobs.split_k > 1 || knobs.turns != 0)) continue;
      knobs.blocks = blocks;
      const Scored next = finished(query, knobs, room);
      if (next.us > 0 && (best.us == 0 || next.us < best.us)) best = next;
    }
  }
  return best;
}

// A twentieth of the work of complete(), and near enough to say which choices are worth that.
Scored sketch(const Query& query, Knobs knobs) {
  constexpr int kBytesForStages = 200 * 1024;
  knobs.tile_k = suits_tile_k(query, knobs, 128) ? 128 : 64;
  knobs.stages = std::clamp(kBytesForStages / (2 * (knobs.tile_m + knobs.tile_n) * knobs.tile_k), 2, 12);
  const Dtype in = query.shape.kind.in;
  knobs.store = knobs.split_k > 1 || in == Dtype::kF32 ? kStoreDirect
                : is_fp8(in)                           ? kStoreBuffered
                                                       : kStoreDeferred;
  const Plan plan(knobs, query.shape.kind);
  if (knobs.parts + knobs.turns > 1 && is_idle(query, knobs, division_of(query, plan))) return {};
  return {knobs, predict_us(query, knobs, plan)};
}

// Of the tile sides that cover `extent` with equally many tiles, only the smallest is of use.
bool is_snug(int64_t extent, int side, int smaller_side) {
  return smaller_side == 0 || ceil_div<int64_t>(extent, side) < ceil_div<int64_t>(extent, smaller_side) ||
         (side % 64 == 0 && side < extent + 64);
}

std::vector<Knobs> tile_choices(const Query& query) {
  struct Team {
    int rows;
    int consumers;
    int turns;
  };
  constexpr Team kTeams[] = {{64, 1, 0}, {64, 2, 1}, {128, 2, 0}, {128, 2, 1}, {192, 3, 0}, {256, 2, 0}};
  static const std::vector<int> sides = sorted_values("tile_n");
  // Groups have any size, so each usual height is of use, up to that of the largest group that is likely.
  const GemmKind& kind = query.shape.kind;
  const bool grouped = kind.grouped;
  const int64_t m =
      grouped ? std::min(query.shape.m, 4 * query.shape.m / query.shape.batch + 8) : query.shape.m;
  std::vector<Knobs> choices;
  for (const int swap : {0, 1}) {
    const int64_t rows_extent = swap != 0 ? query.shape.n : m;
    const int64_t columns_extent = swap != 0 ? m : query.shape.n;
    if (kind.in == Dtype::kF32 && columns_extent > kMostExactColumns) continue;
    // Stores through TMA need whole boxes.
    const int usual = size_of(kind.out) == 4 ? kWideSpan : swap != 0 ? 8 : 16;
    for (const auto& [rows, consumers, turns] : kTeams) {
      if (rows >= rows_extent + 64) break;
      int smaller = 0;
      for (const int columns : sides) {
        Knobs knobs{.tile_m = swap != 0 ? columns : rows,
                    .tile_n = swap != 0 ? rows : columns,
                    .stages = 2,
                    .consumers = consumers,
                    .swap = swap,
                    .turns = turns};
        // Only a staged C leaves a large tile enough registers.
        const auto feasible_with = [&](int store) {
          knobs.store = store;
          return find_obstacle(query, knobs, Plan(knobs, query.shape.kind)) == nullptr;
        };
        if (!feasible_with(kStoreDirect) && !(query.shape.kind.reads_c && feasible_with(kStoreStaged)))
          continue;
        const bool mirrors_another =
            swap != 0 && rows == columns && (size_of(kind.in) != 4 || kind.a_k_major == kind.b_k_major);
        const bool useful = grouped && swap != 0 ? smaller < m && columns % (columns < 64 ? 8 : 16) == 0
                                                 : is_snug(columns_extent, columns, smaller);
        if (!mirrors_another && useful) choices.push_back(knobs);
        if (grouped && useful && columns % 32 == 0 && columns > 32) {
          knobs.trim = columns > 192 ? 32 : 16;
          if (feasible_with(knobs.store)) choices.push_back(knobs);
        }
        if (columns % usual == 0 || columns_extent <= columns) smaller = columns;
      }
    }
  }
  return choices;
}

int64_t tile_count(const gemm::Shape& shape, const Knobs& knobs) {
  return ceil_div<int64_t>(shape.m, knobs.tile_m) * ceil_div<int64_t>(shape.n, knobs.tile_n) * shape.batch;
}

// Every tile with every sensible split, the most promising first.
std::vector<Scored> sketches(const Query& query) {
  const int64_t k = query.shape.k;
  std::vector<Scored> found;
  for (Knobs knobs : tile_choices(query)) {
    const int64_t tiles = tile_count(query.shape, knobs);
    for (const auto& [split_k, parts] : {std::pair{1, 1}, {1, 32}, {2, 1}, {3, 1}, {4, 1}, {6, 1}, {8, 1}}) {
      if (split_k > 1 && (k < 128 * split_k || tiles * split_k > 2 * query.device.sms || knobs.turns != 0))
        continue;
      if (query.device.clusters.at(split_k) == 0 || (parts > 1 && (k < 1024 || !query.scratch))) continue;
      knobs.split_k = split_k;
      knobs.parts = parts;
      if (const Scored next = sketch(query, knobs); next.us > 0) found.push_back(next);
    }
  }
  std::ranges::stable_sort(found, {}, &Scored::us);
  return found;
}

// A completed choice in every sensible cluster, the best first.
std::vector<Scored> in_clusters(const Query& query, const Scored& alone) {
  std::vector<Scored> found{alone};
  Knobs knobs = alone.knobs;
  for (const auto& [cluster_m, cluster_n] : {std::pair{2, 1}, {1, 2}, {2, 2}, {4, 1}, {1, 4}}) {
    if (int64_t{cluster_m - 1} * knobs.tile_m >= query.shape.m ||
        int64_t{cluster_n - 1} * knobs.tile_n >= query.shape.n)
      continue;
    // Clusters of more than two leave SMs unused, which only a problem of a wave or so can afford.
    if (cluster_m * cluster_n > 2 && tile_count(query.shape, knobs) > 4 * query.device.sms) continue;
    const int size = cluster_m * cluster_n * knobs.split_k;
    if (size > kMaxCluster || query.device.clusters.at(size) == 0) continue;
    knobs.cluster_m = cluster_m;
    knobs.cluster_n = cluster_n;
    if (const Scored next = finished(query, knobs, alone.room); next.us > 0) found.push_back(next);
  }
  std::ranges::stable_sort(found, {}, &Scored::us);
  return found;
}

bool have_one_tile(const Knobs& left, const Knobs& right) {
  return left.tile_m == right.tile_m && left.tile_n == right.tile_n && left.swap == right.swap &&
         left.turns == right.turns && left.trim == right.trim;
}

// Changes to the knobs that the cost model cannot judge, in the order in which they have most often helped.
std::vector<Knobs> variations(const Query& query, const Knobs& knobs) {
  std::vector<Knobs> found;
  const Plan plan(knobs, query.shape.kind);
  if (find_obstacle(query, knobs, plan) != nullptr) return found;
  const auto vary = [&](int Knobs::*knob, std::initializer_list<int> values) {
    for (const int value : values) found.emplace_back(knobs).*knob = value;
  };
  const auto regroup = [&](int cluster_m, int cluster_n) {
    vary(&Knobs::cluster_m, {cluster_m});
    found.back().cluster_n = cluster_n;
  };

  const gemm::Division work = division_of(query, plan);
  const bool several_rounds = work.jobs > work.clusters;
  const bool laps = steps_of_a_block(knobs, work) > knobs.stages;
  const bool offline = query.mode == Mode::kOffline;
  regroup(1, 1);
  if (laps && work.rows > 1) regroup(2, 1);
  if (laps && work.columns > 1) regroup(1, 2);
  if (!offline && !laps) vary(&Knobs::warm, {knobs.warm == 0 ? 4 : 0});
  if (knobs.split_k == 1) vary(&Knobs::lag, {std::min(3, knobs.stages - 1), 0});
  if (plan.c_source == kCStaged && several_rounds) vary(&Knobs::lead, {12, 0});
  if (knobs.trim > 0) vary(&Knobs::persistent, {1 - knobs.persistent});
  if (knobs.trim > 0) vary(&Knobs::trim, {16});
  if (offline) vary(&Knobs::pdl, {kNextAfterLoads});
  if (work.rows > 1) vary(&Knobs::band, {2 * knobs.band, knobs.band / 2});
  if (knobs.split_k == 1) vary(&Knobs::store, {kStoreStaged, several_rounds ? kStoreDeferred : kStoreDirect});
  if (plan.partial_sums > 0 && several_rounds) vary(&Knobs::store, {kStoreBuffered});
  if (!offline) vary(&Knobs::pdl, {kNextAfterWait});
  if (offline) vary(&Knobs::prefetch, {several_rounds ? 0 : 16, 8});
  vary(&Knobs::evict, {query.shape.m < query.shape.n || query.shape.kind.grouped ? kEvictB : kEvictA, 0});
  if (several_rounds) vary(&Knobs::band, {1});
  // L2 does not merge loads of rows that begin within a sector.
  if (query.shape.k % 16 != 0 && !several_rounds) {
    if (work.rows * knobs.cluster_m > 2) regroup(4, 1);
    if (work.columns * knobs.cluster_n > 2) regroup(1, 4);
    if (work.rows > 1 && work.columns > 1) regroup(2, 2);
  }
  if (knobs.tile_k == 64 && knobs.stages >= 8) {
    vary(&Knobs::tile_k, {128});
    found.back().stages = knobs.stages / 2;
  }
  // Unused stages take up room, and so keep too many blocks of the next kernel off an SM.
  vary(&Knobs::stages, {2 * knobs.stages, knobs.stages + (knobs.stages < 8 ? 1 : 2),
                        knobs.stages - (knobs.stages > 8 ? 2 : 1)});
  if (offline) vary(&Knobs::pdl, {kNextAtOnce});
  return found;
}

class HopperModel final : public gemm::Model {
 public:
  const Family& family() const override { return hopper_family(); }

  const char* cannot_run(const Query& query, const Config& config) const override {
    const auto knobs = knobs_of<Knobs>(config);
    return find_obstacle(query, knobs, Plan(knobs, query.shape.kind));
  }

  double predict_us(const Query& query, const Config& config) const override {
    const auto knobs = knobs_of<Knobs>(config);
    return hopper::predict_us(query, knobs, Plan(knobs, query.shape.kind));
  }

  void add_traits(const Query& query, const Config& config, Profile& profile) const override {
    const auto knobs = knobs_of<Knobs>(config);
    hopper::add_traits(query, knobs, Plan(knobs, query.shape.kind), profile);
  }

  std::vector<Candidate> propose(const Query& query, size_t count) const override {
    // Arrangements of one tile are alike, and the model errs alike on them: a short list takes only a few.
    constexpr size_t kLeastForEachTile = 3;
    constexpr size_t kLeastCompleted = 24;
    const size_t for_each_tile = std::max(kLeastForEachTile, count / 16);
    std::vector<Scored> all;
    size_t completed = 0;
    for (const Scored& sketched : sketches(query)) {
      const Scored alone = complete(query, sketched.knobs);
      if (alone.us == 0) continue;
      const std::vector<Scored> clustered = in_clusters(query, alone);
      // Clusters make little difference, and are left to neighbours() unless the list is long.
      std::copy_n(clustered.begin(), for_each_tile == kLeastForEachTile ? 1 : clustered.size(),
                  std::back_inserter(all));
      if (++completed >= std::max(kLeastCompleted, count + count / 2)) break;
    }
    std::ranges::stable_sort(all, {}, &Scored::us);

    std::vector<Candidate> candidates;
    for (auto next = all.begin(); next != all.end() && candidates.size() < count; ++next) {
      const auto alike = [&](const Scored& other) { return have_one_tile(other.knobs, next->knobs); };
      if (static_cast<size_t>(std::count_if(all.begin(), next, alike)) >= for_each_tile) continue;
      candidates.push_back({config_of(family(), next->knobs), next->us});
    }
    return candidates;
  }

  std::vector<Config> neighbours(const Query& query, const Config& config) const override {
    std::vector<Config> configs;
    for (const Knobs& next : variations(query, knobs_of<Knobs>(config)))
      configs.push_back(config_of(family(), next));
    return configs;
  }
};

}  // namespace
}  // namespace tilehound::hopper

const tilehound::gemm::Model& tilehound::gemm::hopper_model() {
  static const hopper::HopperModel model;
  return model;
}
