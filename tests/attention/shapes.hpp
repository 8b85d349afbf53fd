// Seeded random attention problems, with lengths on and off every tile size.
#pragma once

#include <random>

#include "ops/attention/shape.hpp"

namespace tilehound::attention {

class RandomShapes {
 public:
  explicit RandomShapes(unsigned seed) : engine_(seed) {}

  int between(int least, int most) { return least + static_cast<int>(engine_() % (most - least + 1)); }
  int one_of(std::initializer_list<int> choices) { return choices.begin()[engine_() % choices.size()]; }

  // `pack` divides the heads that share their keys.
  Shape next(const AttentionKind& kind = {}, int pack = 1) {
    Shape shape{
        .batch = one_of({1, 2, 3, 7}), .kv_heads = one_of({1, 2, 5, 12}), .queries = length(), .kind = kind};
    shape.heads = shape.kv_heads * pack * one_of({1, 1, 3});
    shape.keys = between(0, 1) == 0 ? shape.queries : length();
    shape.mask = {.before = one_of({kMaxLength, kMaxLength, kMaxLength, 0, between(1, 500)}),
                  .after = one_of({kMaxLength, kMaxLength, 0, 0, 0, between(1, 300)}),
                  .bottom_right = between(0, 1) == 0};
    shape.variable_lengths = between(0, 3) == 0;
    return shape;
  }

 private:
  int length() {
    return one_of({1, between(2, 20), 128 * between(1, 8), between(100, 1500), between(100, 1500)});
  }

  std::mt19937 engine_;
};

// Whether a query sees a key, straight from the mask's definition.
inline bool sees(const AttentionMask& mask, int64_t query, int64_t queries, int64_t key, int64_t keys) {
  const int64_t distance = key - query - (mask.bottom_right ? keys - queries : 0);
  return distance >= -mask.before && distance <= mask.after;
}

}  // namespace tilehound::attention
