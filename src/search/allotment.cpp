#include "search/allotment.hpp"

#include <algorithm>
#include <queue>
#include <tuple>

namespace tilehound::search {

double possible_gain(const Reward& reward, const sources::Entry& entry, const gpu::Device& device,
                     double us) {
  // A time at the limit may still be a wrong prediction.
  constexpr double kLeastRoom = 0.02;
  const double limit = limit_us(*entry.problem, device);
  const double room = std::max(us - limit, kLeastRoom * us);
  const double weight = reward.weight_of(entry);
  if (reward.aggregate == Aggregate::kMean) return weight * room;
  return weight > 0 ? room / limit : 0;
}

// What a search still misses falls about as 1 / width, so the next candidate wins gain / (width (width + 1)).
std::vector<int> allot(const std::vector<double>& gains, int64_t candidates, int widest) {
  std::vector<int> widths(gains.size());
  std::priority_queue<std::tuple<bool, double, size_t>> offers;
  for (size_t i = 0; i < gains.size(); ++i) {
    if (gains[i] > 0) offers.emplace(true, gains[i], i);
  }
  for (; candidates > 0 && !offers.empty(); --candidates) {
    const size_t i = std::get<2>(offers.top());
    offers.pop();
    const int width = ++widths[i];
    if (width < widest) offers.emplace(false, gains[i] / (width * (width + 1.0)), i);
  }
  return widths;
}

}  // namespace tilehound::search
