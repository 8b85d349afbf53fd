// Checks a routing in FP64. Scores that differ by less than fp32 can tell may come in either order.
#pragma once

#include "check/elements.cuh"
#include "route/launch.h"

namespace tilehound::check {

class TokenScores {
 public:
  __device__ TokenScores(const RouteKind& kind, const RouteParams& call, i64 token)
      : kind_(kind), call_(call), first_(token * call.stride), group_size_(kind.experts / kind.groups) {
    for (int expert = 0; expert < kind.experts; ++expert) largest_ = fmax(largest_, logit(expert));
    for (int expert = 0; expert < kind.experts; ++expert) sum_ += exp(logit(expert) - largest_);
  }

  __device__ double score(int expert) const {
    return kind_.sigmoid ? 1 / (1 + exp(-logit(expert))) : exp(logit(expert) - largest_) / sum_;
  }

  __device__ bool beats(int expert, int other) const { return is_more(merit(expert), merit(other)); }

  // As bits: the groups that may be among the best, and those that must be.
  __device__ uint2 best_groups() const {
    double merits[kMaxRouteGroups];
    for (int group = 0; group < kind_.groups; ++group) merits[group] = group_merit(group);
    uint2 best{};
    for (int group = 0; group < kind_.groups; ++group) {
      int better = 0;
      int not_worse = 0;
      for (int other = 0; other < kind_.groups; ++other) {
        better += is_more(merits[other], merits[group]);
        not_worse += !is_more(merits[group], merits[other]);
      }
      best.x |= u32{better < call_.top_groups} << group;
      best.y |= u32{not_worse <= call_.top_groups} << group;
    }
    return best;
  }

  __device__ u32 group_bit(int expert) const { return 1U << expert / group_size_; }

 private:
  __device__ bool is_more(double a, double b) const {
    return a - b > 1e-5 * fabs(a) + (call_.bias != nullptr ? 1e-6 : 1e-37);
  }

  __device__ double logit(int expert) const { return load(kind_.type, call_.logits, first_ + expert); }
  __device__ double merit(int expert) const { return score(expert) + (call_.bias ? call_.bias[expert] : 0); }

  __device__ double group_merit(int group) const {
    double first = -1e300;
    double second = -1e300;
    for (int expert = group * group_size_; expert < (group + 1) * group_size_; ++expert) {
      second = fmax(second, fmin(first, merit(expert)));
      first = fmax(first, merit(expert));
    }
    return call_.group_top > 1 ? first + second : first;
  }

  const RouteKind& kind_;
  const RouteParams& call_;
  i64 first_;
  int group_size_;
  double largest_ = -1e300;
  double sum_ = 0;
};

// A thread takes a token.
extern "C" __global__ void compare_choices(RouteKind kind, RouteParams call, Findings* findings) {
  const double unit = call.weight_type == Dtype::kF32   ? 3e-5
                      : call.weight_type == Dtype::kF16 ? 0x1p-10
                                                        : 0x1p-7;
  Tally tally(call.weight_type, call.weights);
  for (i64 token = thread_index(); token < call.tokens; token += thread_count()) {
    const TokenScores scores(kind, call, token);
    const uint2 groups = scores.best_groups();
    const i64 first = token * call.top;
    const auto id_at = [&](int slot) {
      const i64 id = call.wide_ids ? static_cast<const i64*>(call.ids)[first + slot]
                                   : static_cast<const int*>(call.ids)[first + slot];
      return id >= 0 && id < kind.experts ? static_cast<int>(id) : -1;
    };
    double sum = 1e-20;
    for (int slot = 0; slot < call.top; ++slot) sum += scores.score(max(id_at(slot), 0));
    bool taken[kMaxRoutedExperts] = {};
    u32 used_groups = 0;
    for (int slot = 0; slot < call.top; ++slot) {
      const int id = max(id_at(slot), 0);
      used_groups |= scores.group_bit(id);
      bool right = id_at(slot) >= 0 && !taken[id] && (used_groups & ~groups.x) == 0 &&
                   __popc(used_groups) <= call.top_groups;
      taken[id] = true;
      for (int other = 0; other < kind.experts; ++other)
        right &= taken[other] || (scores.group_bit(other) & groups.y) == 0 || !scores.beats(other, id);
      const double expected = call.scale * scores.score(id) / (call.renormalise ? sum : 1);
      const double tolerance = unit * expected + 1e-7;
      if (!right || !(fabs(load(call.weight_type, call.weights, first + slot) - expected) <= tolerance))
        tally.add(first + slot, expected, tolerance);
    }
  }
  tally.report(findings);
}

}  // namespace tilehound::check
