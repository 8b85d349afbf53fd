// What the referee reports and the database keeps.
#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace tilehound {

enum class Outcome {
  kTimed,       // It ran, and passed whatever checks were asked for.
  kUnfit,       // It did not compile, or cannot take this problem.
  kWrong,       // It failed a check.
  kImpossible,  // Its time beats the datasheet.
  kFault,       // It crashed the worker.
  kTimeout,
};

std::string_view to_string(Outcome outcome);
Outcome parse_outcome(std::string_view text);

struct Verdict {
  Outcome outcome = Outcome::kUnfit;
  double us = 0;       // Only with Outcome::kTimed.
  std::string reason;  // Only without.
};

struct Baseline {
  std::string name;  // For GEMM "cublas", "lt_heuristic" and "lt_tuned". JSON keys add "_us".
  double us = 0;
  std::string recipe;  // Text from which the runtime can make the same vendor call; empty if it cannot.
};

// One own kernel and the baselines, measured together and afresh.
struct Comparison {
  double us = 0;
  double noise = 0;                 // The relative difference between two timings of the own kernel.
  std::vector<Baseline> baselines;  // Empty if the vendor's libraries are missing.
};

// Null without baselines.
const Baseline* best_baseline(const Comparison& comparison);

// The best baseline's time over the own kernel's; 0 without baselines.
double speedup(const Comparison& comparison);

// The software that a result was measured with.
struct Versions {
  std::string driver;
  std::string compiler;
  std::string vendor;  // "cuBLAS 13.1.0"; empty if missing.

  bool operator==(const Versions&) const = default;
};

}  // namespace tilehound
