// What a cost model knows of one config on one problem, as numbers that a policy can learn from.
#pragma once

#include <cmath>
#include <vector>

namespace tilehound {

struct Profile {
  struct Trait {
    const char* name;  // A literal. Trained weights find their input by it.
    float value;
  };

  double predicted_us = 0;    // 0 if no model covers the config.
  std::vector<Trait> traits;  // The same names, in the same order, for every config of a family.

  void add(const char* name, double value) { traits.push_back({name, static_cast<float>(value)}); }
  void add_flag(const char* name, bool value) { add(name, value ? 1 : 0); }
  // For sizes and times, whose ratios are what matters.
  template <class Number>
  void add_log(const char* name, Number value) {
    traits.push_back({name, std::log2(static_cast<float>(value))});
  }
};

}  // namespace tilehound
