// What the GPU events of a profiler trace say of its operators.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <string_view>
#include <unordered_map>

#include "sources/json.hpp"

namespace tilehound::sources {

// When and where an event ran on the host.
struct HostSpan {
  std::string thread;
  double start_us = 0;
  double duration_us = 0;
  int64_t external_id = -1;
};

HostSpan host_span(const Json& event);

// In order of how much it says: an operator that ran several kernels gets the last that fits any.
enum class Execution { kOnCpu, kUnknown, kWithoutTf32, kWithTf32 };

class TracedKernels {
 public:
  // A look at the text, to spare most events the parser.
  static bool may_concern(std::string_view event);
  // Ignores all but kernels and their launches.
  void take(const Json& event);

  // After the last event.
  Execution execution_of(const HostSpan& call) const;

 private:
  std::map<std::string, std::map<double, int64_t>> launches_;  // Their correlations, by thread and time.
  std::unordered_map<int64_t, Execution> by_correlation_;
  std::unordered_map<int64_t, Execution> by_external_id_;
};

}  // namespace tilehound::sources
