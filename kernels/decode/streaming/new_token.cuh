// From the sums of q, k and v to what attention takes: the bias, the heads' norms, the rotation, and the
// cache write. A warp does one head of a job, and a lane every 32nd element.
#pragma once

#include "decode/streaming/input.cuh"
#include "decode/streaming/jobs.cuh"

namespace tilehound::streaming {

constexpr int kLaneElements = kHeadSize / 32;
constexpr float kLog2E = 1.44269504F;

// From scores to logits, which are in base 2.
template <int kCount>
__device__ __forceinline__ void to_logits(float (&values)[kCount], const DecodeParams& params) {
  float factor = params.scale;
  if (params.softcap > 0) {
#pragma unroll
    for (float& value : values) value = tanhf(__fdividef(value * params.scale, params.softcap));
    factor = params.softcap;
  }
#pragma unroll
  for (float& value : values) value *= kLog2E * factor;
}

// An element becomes cosine * itself + sine * its partner.
struct Rotation {
  int partner[kLaneElements];
  float cosine[kLaneElements];
  float sine[kLaneElements];

  __device__ __forceinline__ Rotation(const DecodeParams& params, int layer, int position) {
    int half = params.rotary_size / 2;
    int lane = lane_index();
    // Or what follows from these would be computed once, and take up registers in every phase.
    asm volatile("" : "+r"(half), "+r"(lane));
#pragma unroll
    for (int i = 0; i < kLaneElements; ++i) {
      const int element = 32 * i + lane;
      const bool rotates = element < 2 * half;
      const bool second = params.interleaved ? element % 2 == 1 : element >= half;
      const int pair = params.interleaved ? element / 2 : element - (second ? half : 0);
      const int distance = !rotates ? 0 : params.interleaved ? 1 : half;
      partner[i] = element + (second ? -distance : distance);
      // The angle is rounded to fp32, as models compute it. Whole turns are taken off it exactly.
      const double turns =
          __fmul_rn(position, rotates ? params.frequencies[layer * half + pair] : 0) * 0.15915494309189535;
      __sincosf(6.28318531F * static_cast<float>(turns - rint(turns)), &sine[i], &cosine[i]);
      cosine[i] *= rotates ? params.rotary_scale : 1;
      sine[i] *= second ? params.rotary_scale : -params.rotary_scale;
    }
  }
};

__device__ __forceinline__ float element_or(const void* vector, int index, float otherwise) {
  return vector != nullptr ? ptx::load_element<kType>(vector, index) : otherwise;
}

// One head of q or k. All but its sums is known before the previous phase has ended.
class RotatedHead {
 public:
  __device__ __forceinline__ RotatedHead(const DecodeParams& params, const Rotation& rotation,
                                         const void* bias, const void* norm, int head)
      : normed_(norm != nullptr) {
    const float offset = normed_ ? params.norm_offset : 0;
#pragma unroll
    for (int i = 0; i < kLaneElements; ++i) {
      const int element = 32 * i + lane_index();
      own_bias_[i] = element_or(bias, head * kHeadSize + element, 0);
      partner_bias_[i] = element_or(bias, head * kHeadSize + rotation.partner[i], 0);
      own_factor_[i] = rotation.cosine[i] * (element_or(norm, element, 1) + offset);
      partner_factor_[i] = rotation.sine[i] * (element_or(norm, rotation.partner[i], 1) + offset);
    }
  }

  template <class SumOf>
  __device__ __forceinline__ void read_sums(const Rotation& rotation, SumOf sum_of) {
#pragma unroll
    for (int i = 0; i < kLaneElements; ++i) {
      own_[i] = own_bias_[i] + sum_of(32 * i + lane_index());
      partner_[i] = partner_bias_[i] + sum_of(rotation.partner[i]);
    }
  }

  __device__ __forceinline__ void finish(const DecodeParams& params, u16 (&rounded)[kLaneElements]) const {
    float squares = 0;
#pragma unroll
    for (int i = 0; i < kLaneElements; ++i) squares = fmaf(own_[i], own_[i], squares);
    const float factor = normed_ ? inverse_rms(sum_across_lanes(squares), kHeadSize, params) : 1;
#pragma unroll
    for (int i = 0; i < kLaneElements; ++i)
      rounded[i] =
          ptx::narrow<kType>(factor * fmaf(own_[i], own_factor_[i], partner_[i] * partner_factor_[i]));
  }

 private:
  bool normed_;
  float own_bias_[kLaneElements];
  float partner_bias_[kLaneElements];
  float own_[kLaneElements];
  float partner_[kLaneElements];
  float own_factor_[kLaneElements];
  float partner_factor_[kLaneElements];
};

// A warp adds up the splits of three heads, which begin at these columns, in shared memory of its own.
__device__ __forceinline__ const float* add_up_splits(const u16* splits, int token, const int (&firsts)[3]) {
  constexpr int kPieces = kHeadSize / 8;
  float* const sums = in_shared<float>(kPlan.reduction_offset) + warp_index() * 3 * kHeadSize;
  Piece pieces[3];
  if (lane_index() < kPieces) {
    receive([&](Receiver& receiver) {
#pragma unroll
      for (int i = 0; i < 3; ++i)
        receiver.add_splits<kPlan.qkv_splits>(
            pieces[i], splits + piece_index(token, firsts[i] / 8 + lane_index()), kQkvWidth);
    });
#pragma unroll
    for (int i = 0; i < 3 * 8; ++i)
      sums[i / 8 * kHeadSize + column_of(lane_index(), i % 8)] = pieces[i / 8][i % 8];
  }
  __syncwarp();
  return sums;
}

// Leaves the job's queries in shared memory, and the token's own logits and value.
__device__ __forceinline__ void prepare_token(const DecodeParams& params, int number,
                                              const AttentionJob& job) {
  const DecodeLayer& layer = params.layers[number];
  const DecodeCursor& cursor = shared().cursors[job.token];
  const int warp = warp_index();
  if (warp >= kPlan.pack) return;
  const int head = job.head + warp;
  const bool writes = job.has_new_key && cursor.slot >= 0 && head % (kKind.heads / kKind.kv_heads) == 0;
  const int page = writes ? job.page_of(params, cursor.slot) : 0;
  const Rotation rotation(params, number, cursor.position);
  RotatedHead query(params, rotation, layer.q_bias, layer.q_norm, head);
  RotatedHead key(params, rotation, layer.k_bias, layer.k_norm, job.kv_head());
  float value_bias[kLaneElements];
#pragma unroll
  for (int i = 0; i < kLaneElements; ++i)
    value_bias[i] = element_or(layer.v_bias, job.kv_head() * kHeadSize + 32 * i + lane_index(), 0);

  const int first_key = kQueryWidth + job.kv_head() * kHeadSize;
  const int firsts[] = {head * kHeadSize, first_key, first_key + kKeyWidth};
  float value[kLaneElements];
  const auto read = [&](auto sum_of) {
    query.read_sums(rotation, [&](int element) { return sum_of(0, element); });
    key.read_sums(rotation, [&](int element) { return sum_of(1, element); });
#pragma unroll
    for (int i = 0; i < kLaneElements; ++i) value[i] = value_bias[i] + sum_of(2, 32 * i + lane_index());
  };
  if constexpr (kWide) {
    const float* sums = add_up_splits(in_area<u16>(params, number, kPlan.qkv_offset), job.token, firsts);
    read([&](int which, int element) { return sums[which * kHeadSize + element]; });
  } else {
    const float* sums = in_area<float>(params, number, kPlan.qkv_offset) + job.token * kQkvWidth;
    receive([&](Receiver& receiver) {
      read([&](int which, int element) { return receiver.one(sums + firsts[which] + element); });
    });
  }
  u16 q[kLaneElements];
  u16 k[kLaneElements];
  query.finish(params, q);
  key.finish(params, k);

  float score = 0;
#pragma unroll
  for (int i = 0; i < kLaneElements; ++i) {
    const int element = 32 * i + lane_index();
    const u16 v = ptx::narrow<kType>(value[i]);
    shared().queries[warp][element] = q[i];
    if (warp == 0) shared().new_value[element] = ptx::widen<kType>(v);
    if (writes) {
      job.cached(params, number, page, cursor.slot, false)[element] = k[i];
      job.cached(params, number, page, cursor.slot, true)[element] = v;
    }
    score = fmaf(ptx::widen<kType>(q[i]), ptx::widen<kType>(k[i]), score);
  }
  if (!job.has_new_key) return;
  float logit[] = {sum_across_lanes(score)};
  to_logits(logit, params);
  if (lane_index() == 0) shared().new_logit[warp] = logit[0];
}

}  // namespace tilehound::streaming
