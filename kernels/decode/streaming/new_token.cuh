// From the sums of q, k and v to what attention takes: the bias, the heads' norms, the rotation, and the
// cache write. A warp does one head of a job, and a lane every 32nd element.
#pragma once

#include "decode/streaming/work.cuh"

namespace tilehound::streaming {

constexpr int kLaneElements = kHeadSize / 32;
constexpr float kLog2E = 1.44269504F;

// Logits are in base 2.
__device__ __forceinline__ float logit_of(float score, const DecodeParams& params) {
  const float scaled = score * params.scale;
  return kLog2E * (params.softcap > 0 ? params.softcap * tanhf(__fdividef(scaled, params.softcap)) : scaled);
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

  __device__ __forceinline__ void read_sums(Receiver& receiver, const float* sums, const Rotation& rotation) {
#pragma unroll
    for (int i = 0; i < kLaneElements; ++i) {
      own_[i] = own_bias_[i] + receiver.one(sums + 32 * i + lane_index());
      partner_[i] = partner_bias_[i] + receiver.one(sums + rotation.partner[i]);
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

// Leaves the job's queries in shared memory, and the token's own logits and value.
__device__ __forceinline__ void prepare_token(const DecodeParams& params, int number,
                                              const AttentionJob& job) {
  const DecodeLayer& layer = params.layers[number];
  const DecodeCursor& cursor = shared().cursors[job.token];
  const int warp = warp_index();
  if (warp >= kPlan.pack) return;
  const int head = job.head + warp;
  const Rotation rotation(params, number, cursor.position);
  RotatedHead query(params, rotation, layer.q_bias, layer.q_norm, head);
  RotatedHead key(params, rotation, layer.k_bias, layer.k_norm, job.kv_head());
  float value_bias[kLaneElements];
#pragma unroll
  for (int i = 0; i < kLaneElements; ++i)
    value_bias[i] = element_or(layer.v_bias, job.kv_head() * kHeadSize + 32 * i + lane_index(), 0);

  const float* sums = in_area<float>(params, number, kPlan.qkv_offset) + job.token * kQkvWidth;
  const float* key_sums = sums + kQueryWidth + job.kv_head() * kHeadSize;
  float value[kLaneElements];
  receive([&](Receiver& receiver) {
    query.read_sums(receiver, sums + head * kHeadSize, rotation);
    key.read_sums(receiver, key_sums, rotation);
#pragma unroll
    for (int i = 0; i < kLaneElements; ++i)
      value[i] = value_bias[i] + receiver.one(key_sums + kKeyWidth + 32 * i + lane_index());
  });
  u16 q[kLaneElements];
  u16 k[kLaneElements];
  query.finish(params, q);
  key.finish(params, k);

  const bool writes = job.has_new_key && cursor.slot >= 0 && head % (kKind.heads / kKind.kv_heads) == 0;
  float score = 0;
#pragma unroll
  for (int i = 0; i < kLaneElements; ++i) {
    const int element = 32 * i + lane_index();
    const u16 v = ptx::narrow<kType>(value[i]);
    shared().queries[warp][element] = q[i];
    if (warp == 0) shared().new_value[element] = ptx::widen<kType>(v);
    if (writes) {
      job.cached(params, params.k_cache, number, cursor.slot)[element] = k[i];
      job.cached(params, params.v_cache, number, cursor.slot)[element] = v;
    }
    score = fmaf(ptx::widen<kType>(q[i]), ptx::widen<kType>(k[i]), score);
  }
  if (!job.has_new_key) return;
  score = sum_across_lanes(score);
  if (lane_index() == 0) shared().new_logit[warp] = logit_of(score, params);
}

}  // namespace tilehound::streaming
