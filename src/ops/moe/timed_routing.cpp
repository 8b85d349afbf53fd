#include "ops/moe/timed_routing.hpp"

#include <algorithm>
#include <cmath>

#include "check/workbench.h"

namespace tilehound::moe {

namespace {

double popularity(int expert) {
  constexpr double kGoldenSection = 0.6180339887;  // Its multiples spread evenly, however few they are.
  return std::exp(2 * std::fmod((expert + 1) * kGoldenSection, 1.0));
}

}  // namespace

std::vector<int> timed_ids(const Shape& shape) {
  std::vector<double> ends;
  double total = 0;
  for (int expert = 0; expert < shape.experts; ++expert) ends.push_back(total += popularity(expert));
  std::vector<int> ids(shape.pairs(), -1);
  std::vector<int> last_token(shape.experts, -1);
  u64 draws = 0;
  for (int token = 0; token < shape.tokens; ++token) {
    // This rank gets its share exactly, so that even one token has work for it.
    const int first = token * shape.top;
    const int own = ceil_div(first + shape.top, shape.ranks) - ceil_div(first, shape.ranks);
    for (int slot = 0; slot < own;) {
      const double drawn = total * check::hash(1, draws++) * 0x1p-32;
      const auto expert = std::ranges::upper_bound(ends, drawn) - ends.begin();
      if (last_token[expert] == token && slot < shape.experts) continue;
      last_token[expert] = token;
      ids[first + slot++] = static_cast<int>(expert);
    }
  }
  return ids;
}

std::vector<int> timed_counts(const Shape& shape) {
  constexpr int kPairsThatReachAll = 32;
  const int pairs = ceil_div(shape.pairs(), shape.ranks);
  std::vector<int> counts(shape.experts);
  if (pairs < kPairsThatReachAll * shape.experts) {
    for (const int id : timed_ids(shape)) {
      if (id >= 0) ++counts[id];
    }
    return counts;
  }
  double total = 0;
  for (int expert = 0; expert < shape.experts; ++expert) total += popularity(expert);
  // A token with more ids than there are experts takes each once, and only the rest by their popularity.
  const int each = shape.top > shape.experts * shape.ranks ? shape.tokens : 0;
  for (int expert = 0; expert < shape.experts; ++expert)
    counts[expert] =
        each + static_cast<int>(std::ceil((pairs - each * shape.experts) * popularity(expert) / total));
  return counts;
}

Load timed_load(const Shape& shape) {
  return {1.0 * ceil_div(shape.pairs(), shape.ranks),
          static_cast<double>(shape.experts - std::ranges::count(timed_counts(shape), 0))};
}

}  // namespace tilehound::moe
