// Seeded pairs of a problem and a config that can run it.
#pragma once

#include <optional>
#include <random>

#include "ops/gemm/problem.hpp"

namespace tilehound {

struct Case {
  ProblemPtr problem;
  Config config;
};

class RandomCases {
 public:
  explicit RandomCases(unsigned seed) : random_(seed) {}

  int64_t between(int64_t low, int64_t high) {
    return std::uniform_int_distribution<int64_t>(low, high)(random_);
  }

  GemmKind kind() {
    const Dtype in = between(0, 1) == 0 ? Dtype::kF16 : Dtype::kBf16;
    return {.in = in,
            .out = between(0, 4) == 0 ? Dtype::kF32 : in,
            .a_k_major = between(0, 2) > 0,
            .b_k_major = between(0, 1) > 0,
            .bias = between(0, 3) == 0,
            .reads_c = between(0, 3) == 0};
  }

  // Ragged in every dimension, and from less than a tile to several waves.
  gemm::Shape shape() {
    const auto extent = [&](int64_t largest) {
      const int64_t size = between(1, between(0, 2) == 0 ? 100 : largest);
      return between(0, 3) == 0 ? size : ceil_div<int64_t>(size, 8) * 8;
    };
    return {extent(3000), extent(3000), extent(2500), between(0, 4) == 0 ? between(2, 4) : 1, kind()};
  }

  gemm::Shape grouped_shape() {
    gemm::Shape grouped = shape();
    grouped.kind.a_k_major = grouped.kind.grouped = true;
    grouped.batch = between(1, 20);
    return grouped;
  }

  gemm::Shape fp8_shape() {
    gemm::Shape fp8 = shape();
    fp8.k = ceil_div<int64_t>(fp8.k, 16) * 16;
    fp8.kind = {.in = Dtype::kE4m3, .out = Dtype::kBf16, .scaling = Scaling::kBlock};
    return fp8;
  }

  // Knobs lean to their defaults, since few combinations of rare values are feasible.
  Config config(const Family& family) {
    Config config{.family = &family};
    for (const Knob& each : family.knobs) {
      const auto last = static_cast<int64_t>(each.values.size()) - 1;
      config.values.push_back(each.values[between(0, 3) == 0 ? 0 : between(0, last)]);
    }
    return config;
  }

  std::optional<Case> with_value(const Family& family, size_t knob, int value, const gpu::Device& device) {
    for (int attempt = 0; attempt < 400'000; ++attempt) {
      Config config = this->config(family);
      config.values[knob] = value;
      const ProblemPtr problem = gemm::make_problem(attempt < 200'000  ? shape()
                                                    : attempt % 2 == 0 ? grouped_shape()
                                                                       : fp8_shape());
      if (problem->cannot_implement({device}, config).empty()) return Case{problem, config};
    }
    return std::nullopt;
  }

 private:
  std::mt19937_64 random_;
};

}  // namespace tilehound
