#include "referee/statistics.hpp"

#include <algorithm>
#include <cmath>

namespace tilehound::referee {

double median(std::vector<double> samples) {
  std::sort(samples.begin(), samples.end());
  return (samples[(samples.size() - 1) / 2] + samples[samples.size() / 2]) / 2;
}

double relative_error(const std::vector<double>& samples) {
  // For a normal distribution: its sigma over its median deviation, and the median's error over the mean's.
  constexpr double kSigmaPerDeviation = 1.4826;
  constexpr double kMedianInefficiency = 1.2533;
  const double centre = median(samples);
  std::vector<double> deviations = samples;
  for (double& value : deviations) value = std::abs(value - centre);
  const double sigma = kSigmaPerDeviation * median(deviations);
  return kMedianInefficiency * sigma / std::sqrt(static_cast<double>(samples.size())) / centre;
}

// A Williams design: 0, 1, -1, 2, -2 and so on, shifted by the round. An odd count needs its mirror image
// too.
std::vector<size_t> balanced_order(size_t count, size_t round) {
  std::vector<size_t> order(count);
  for (size_t place = 0; place < count; ++place) {
    order[place] = (round + (place % 2 == 1 ? (place + 1) / 2 : count - place / 2)) % count;
  }
  if (count % 2 == 1 && round % 2 == 1) std::reverse(order.begin(), order.end());
  return order;
}

}  // namespace tilehound::referee
