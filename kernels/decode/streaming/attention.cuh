// Attention of one token, transposed so that its few heads are the tensor instruction's columns:
// S^T = K @ Q^T, and O^T += V^T @ P^T. Each warp has an online softmax of its own, over the keys that it
// takes. The warps' results are joined through shared memory, and those of blocks that share a head through
// scratch.
#pragma once

#include "decode/streaming/input.cuh"
#include "decode/streaming/new_token.cuh"
#include "ptx/math.cuh"
#include "ptx/mma.cuh"

namespace tilehound::streaming {

// The row max of no keys. It is finite, so that it can be taken from itself.
constexpr float kLowestLogit = -0x1.fffffep127F;

// Logits may pass the row max by this much before it is raised, which is then rare.
constexpr float kLogitSlack = 4;

// Those of a stage that hold one of a unit's keys.
struct Rows {
  int first;
  int end;

  __device__ bool has(int row) const { return (!kPaged || row >= first) && row < end; }
  __device__ bool are_all() const { return has(0) && has(kTileRows - 1); }
};

// A unit is 16 keys: the same one of each row of a stage. If a block has few units, teams of warps take
// the blocks in turn.
class WarpAttention {
  static constexpr int kGroups = kHeadSize / 16;
  static constexpr int kUnits = ceil_div(kPlan.row_keys, kConsumerWarps);  // Of a warp in a block, at most.
  static constexpr int kTeams = kPlan.row_keys >= kConsumerWarps ? 1 : kPaged && kPlan.row_keys <= 2 ? 4 : 2;
  static constexpr int kSkipped = (kTeams - 1) * kBlockStages;
  static constexpr int kTeamWarps = kConsumerWarps / kTeams;
  // A team that skips a block finds its next stage's previous lap complete, since the producers waited for
  // that.
  static_assert(kSkipped + 1 + ceil_div(kPlan.rows_in_flight, kTileRows) <= Config::stages);

 public:
  __device__ __forceinline__ WarpAttention() {
    const u32* query =
        reinterpret_cast<const u32*>(shared().queries[lane_group() % kPlan.pack]) + lane_in_group();
#pragma unroll
    for (int i = 0; i < 2 * kGroups; ++i) q_[i] = query[4 * i];
  }

  __device__ __forceinline__ void add_keys(const DecodeParams& params, const AttentionJob& job, Ring& ring) {
    const int keys = job.end_key - job.first_key;
    const int team = warp_index() / kTeamWarps;
    Ring own = ring;
    own.skip(kBlockStages * team);
#pragma unroll 1
    for (int left = keys - team * kBlockKeys; left > 0; left -= kTeams * kBlockKeys) {
      add_block(params, own, left == keys ? job.hidden_keys : 0, min(left, kBlockKeys));
#pragma unroll
      for (int i = 0; i < kSkipped; ++i) own.advance();
    }
    ring.skip(kBlockStages * ceil_div(max(keys, 0), kBlockKeys));
  }

  // Each head as a part.
  __device__ __forceinline__ void store(float* parts) const {
#pragma unroll
    for (int j = 0; j < 2; ++j) {
      const float sum = sum_across_lanes<4>(sum_[j]);
      const int head = 2 * lane_in_group() + j;
      if (head >= kPlan.pack) continue;
      float* part = parts + head * kPlan.part_floats;
#pragma unroll
      for (int i = 0; i < 2 * kGroups; ++i) part[8 * i + lane_group()] = o_[i / 2][i % 2 * 2 + j];
      if (lane_group() == 0) *reinterpret_cast<float2*>(part + kHeadSize) = {max_[j], sum};
    }
  }

 private:
  static __device__ u32 address(int stage, int unit) {
    return common::shared_address(stage * kStageBytes + unit * 2 * kKind.key_stride());
  }

  // The block's keys from `first` up to `end` are the job's. Its stages hold arbitrary bytes in the place of
  // the rest.
  __device__ __forceinline__ void add_block(const DecodeParams& params, Ring& ring, int first, int end) {
    const auto unit = [&](int i) { return first_unit_ + i * kConsumerWarps; };
    const auto rows = [&](int i) {
      return Rows{ceil_div(first - unit(i), kPlan.row_keys), ceil_div(end - unit(i), kPlan.row_keys)};
    };
    const bool takes_part = first_unit_ < min(kPlan.row_keys, end);
    u32 p[kUnits][2] = {};

    const int key_stage = ring.take();
    if (takes_part) {
      float logits[kUnits][4];
#pragma unroll
      for (int i = 0; i < kUnits; ++i) find_logits(logits[i], params, address(key_stage, unit(i)), rows(i));
      rescale(logits);
#pragma unroll
      for (int i = 0; i < 2 * kUnits; ++i) p[i / 2][i % 2] = exponentiate(&logits[i / 2][i % 2 * 2]);
    }
    u32 loaded = p[0][0] ^ p[kUnits - 1][1];
    if constexpr (!kPaged) release_stage(key_stage, loaded, kTeams);

    const int value_stage = kPaged ? key_stage : ring.take();
    if (takes_part) {
#pragma unroll
      for (int i = 0; i < kUnits; ++i)
        loaded ^= add_values(p[i], address(value_stage, unit(i)) + (kPaged ? 2 * kHeadSize : 0), rows(i));
    }
    release_stage(value_stage, loaded, kTeams);
  }

  // A lane gets those of two heads, for two keys.
  __device__ __forceinline__ void find_logits(float (&logits)[4], const DecodeParams& params, u32 keys,
                                              Rows rows) const {
    float scores[2][4] = {};
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
      u32 k[4];
      ptx::load_matrices<false>(
          k, keys + lane_index() % 16 * kPlan.key_pitch + lane_index() / 16 * 16 + 32 * group);
      ptx::mma<kType>(scores[group % 2], k, q_[2 * group], q_[2 * group + 1]);
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) logits[i] = scores[0][i] + scores[1][i];
    to_logits(logits, params);
#pragma unroll
    for (int i = 0; i < 4; ++i)
      logits[i] = rows.has(lane_group() + i / 2 * 8) ? logits[i] : __uint_as_float(0xff800000);
  }

  __device__ __forceinline__ void rescale(const float (&logits)[kUnits][4]) {
    float largest[2] = {max_[0], max_[1]};
#pragma unroll
    for (int i = 0; i < 4 * kUnits; ++i) largest[i % 2] = fmaxf(largest[i % 2], logits[i / 4][i % 4]);
    if (!__any_sync(~0U, largest[0] > max_[0] + kLogitSlack || largest[1] > max_[1] + kLogitSlack)) return;
#pragma unroll
    for (int j = 0; j < 2; ++j) {
      const float next = max_across_lanes<4>(largest[j]);
      const float factor = ptx::exp2(max_[j] - next);
      max_[j] = next;
      sum_[j] *= factor;
#pragma unroll
      for (int i = 0; i < 2 * kGroups; ++i) o_[i / 2][i % 2 * 2 + j] *= factor;
    }
  }

  // From a key's two logits to a head's two probabilities.
  __device__ __forceinline__ u32 exponentiate(const float* logits) {
    const float first = ptx::exp2(logits[0] - max_[0]);
    const float second = ptx::exp2(logits[1] - max_[1]);
    sum_[0] += first;
    sum_[1] += second;
    return ptx::transpose_matrix(ptx::narrow_pair<kType>(first, second));
  }

  // Returns something that depends on all that it loaded.
  __device__ __forceinline__ u32 add_values(const u32 (&p)[2], u32 values, Rows rows) {
    const int row = lane_index() % 8 + lane_index() / 16 * 8;
    u32 v[kGroups][4];
    u32 loaded = 0;
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
      ptx::load_matrices<true>(v[group],
                               values + row * kPlan.key_pitch + lane_index() / 8 % 2 * 16 + 32 * group);
      loaded ^= v[group][0];
    }
    // A NaN would survive a probability of 0.
    if (!rows.are_all()) {
      const auto mask = [&](int row) {
        return (rows.has(row) ? 0xffffU : 0) | (rows.has(row + 1) ? 0xffff0000U : 0);
      };
#pragma unroll
      for (int i = 0; i < 4 * kGroups; ++i) v[i / 4][i % 4] &= mask(2 * lane_in_group() + i % 4 / 2 * 8);
    }
#pragma unroll
    for (int group = 0; group < kGroups; ++group) ptx::mma<kType>(o_[group], v[group], p[0], p[1]);
    return loaded;
  }

  int first_unit_ = warp_index() % kTeamWarps;
  u32 q_[2 * kGroups];
  float o_[kGroups][4] = {};
  float max_[2] = {kLowestLogit, kLowestLogit};
  float sum_[2] = {};
};

// Two columns of a part.
struct PartPair {
  float2 values{};
  float2 stats{kLowestLogit, 0};  // The row max and the row sum.
};

// In a fixed order, so that results repeat.
template <int kCount>
__device__ __forceinline__ PartPair join(const PartPair (&parts)[kCount]) {
  PartPair all;
#pragma unroll
  for (int i = 0; i < kCount; ++i) all.stats.x = fmaxf(all.stats.x, parts[i].stats.x);
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    const auto& [values, stats] = parts[i];
    const float factor = ptx::exp2(stats.x - all.stats.x);
    all.values = {fmaf(values.x, factor, all.values.x), fmaf(values.y, factor, all.values.y)};
    all.stats.y = fmaf(stats.y, factor, all.stats.y);
  }
  return all;
}

__device__ __forceinline__ void send_attended(const DecodeParams& params, int layer, int token, int element,
                                              float2 pair, float row_sum) {
  const float factor = ptx::reciprocal(row_sum);
  u16* const place = in_area<u16>(params, layer, kPlan.attended_offset) + input_index(token, element);
  ptx::store_relaxed(reinterpret_cast<u32*>(place),
                     ptx::narrow_pair<kType>(pair.x * factor, pair.y * factor));
}

__device__ __forceinline__ float* part_of(const DecodeParams& params, int layer, int part, int head) {
  return in_area<float>(params, layer, kPlan.parts_offset) + (part * kPlan.pack + head) * kPlan.part_floats;
}

__device__ __forceinline__ void attend(const DecodeParams& params, int layer, Ring& ring) {
  constexpr int kWarpFloats = kPlan.pack * kPlan.part_floats;
  float* const of_warps = in_shared<float>(kPlan.reduction_offset);
#pragma unroll 1
  for (int index = blockIdx.x; index < shared().jobs; index = next_job(index)) {
    const AttentionJob job = attention_job(index, params.layers[layer]);
    prepare_token(params, layer, job);
    sync_consumers();
    WarpAttention attention;
    attention.add_keys(params, job, ring);
    attention.store(of_warps + thread_index() / 32 * kWarpFloats);
    sync_consumers();

#pragma unroll 1
    for (int element = 2 * thread_index(); element < kPlan.pack * kHeadSize;
         element += 2 * kConsumerThreads) {
      const int head = element / kHeadSize;
      const int column = element % kHeadSize;
      PartPair parts[kConsumerWarps + 1];
#pragma unroll
      for (int warp = 0; warp < kConsumerWarps; ++warp) {
        const float* part = of_warps + warp * kWarpFloats + head * kPlan.part_floats;
        parts[warp] = {*reinterpret_cast<const float2*>(part + column),
                       *reinterpret_cast<const float2*>(part + kHeadSize)};
      }
      if (job.has_new_key)
        parts[kConsumerWarps] = {*reinterpret_cast<const float2*>(shared().new_value + column),
                                 {shared().new_logit[head], 1}};
      const PartPair joined = join(parts);
      if (job.part < 0) {
        send_attended(params, layer, job.token, job.head * kHeadSize + element, joined.values,
                      joined.stats.y);
      } else {
        float* part = part_of(params, layer, job.part, head);
        send(part + column, joined.values.x);
        send(part + column + 1, joined.values.y);
        if (column < 4) send(part + kHeadSize + column / 2, column == 0 ? joined.stats.x : joined.stats.y);
      }
    }
    if (next_job(index) < shared().jobs) sync_consumers();
  }
}

// Neighbouring lanes take the same four elements of one part each, so a try at reading them is short. Warps
// take their turns first one in each block.
__device__ __forceinline__ void join_splits(const DecodeParams& params, int layer) {
  const int lane_bits = 32 - __clz(shared().most_splits - 1);
  const int split = lane_index() & ((1 << lane_bits) - 1);
  const int elements = shared().split_token_count * kQueryWidth;
#pragma unroll 1
  for (int first = 32 * (thread_index() / 32 * gridDim.x + blockIdx.x); 4 * (first >> lane_bits) < elements;
       first += kConsumerThreads * gridDim.x) {
    const int index = 4 * ((first + lane_index()) >> lane_bits);
    const TokenSplits splits = shared().splits[min(index, elements - 1) / kQueryWidth];
    const int head = index % kQueryWidth / kHeadSize;
    float4 values{};
    float2 stats{kLowestLogit, 0};
    if (index < elements && split < splits.count) {
      const float* part = part_of(params, layer, splits.first_job + head / kPlan.pack * splits.count + split,
                                  head % kPlan.pack);
      receive([&](Receiver& receiver) {
        values = receiver.four(part + index % kHeadSize);
        stats = receiver.two(part + kHeadSize);
      });
    }
    float row_max = stats.x;
#pragma unroll 1
    for (int bit = 0; bit < lane_bits; ++bit)
      row_max = fmaxf(row_max, __shfl_xor_sync(~0U, row_max, 1 << bit));
    const float factor = ptx::exp2(stats.x - row_max);
    float sums[5] = {values.x * factor, values.y * factor, values.z * factor, values.w * factor,
                     stats.y * factor};
#pragma unroll 1
    for (int bit = 0; bit < lane_bits; ++bit) {
#pragma unroll
      for (float& sum : sums) sum += __shfl_xor_sync(~0U, sum, 1 << bit);
    }
    if (index < elements && split < 2)
      send_attended(params, layer, splits.token, index % kQueryWidth + 2 * split,
                    split == 0 ? float2{sums[0], sums[1]} : float2{sums[2], sums[3]}, sums[4]);
  }
}

}  // namespace tilehound::streaming
