#include "referee/race.hpp"

#include <algorithm>
#include <numeric>

#include "referee/statistics.hpp"

namespace tilehound::referee {
namespace {

std::vector<size_t> everyone(const Stopwatch& stopwatch) {
  std::vector<size_t> all(stopwatch.contenders());
  std::iota(all.begin(), all.end(), 0);
  return all;
}

}  // namespace

int calls_per_sample(const Problem& problem, const Target& target, SampleLength length) {
  if (target.objective.mode == Mode::kServer) return 1;
  return static_cast<int>(
      std::clamp<double>(length.us / limit_us(problem, target.device), 1, length.max_calls));
}

double least_possible_us(const Problem& problem, const gpu::Device& device, int calls, bool warm) {
  // Boost clocks can exceed the datasheet's.
  constexpr double kBoost = 1.15;
  // The last of the output may still be in L2 when the clock stops, and warm operands all the time.
  const double bytes = problem.bytes() - static_cast<double>(device.l2_bytes) / (warm ? 1 : calls);
  const double peak_flops = device.peak_flops * problem.relative_rate(device);
  const double arithmetic = peak_flops > 0 ? problem.flops() / peak_flops : 0;
  const double traffic = device.peak_bandwidth > 0 ? bytes / device.peak_bandwidth : 0;
  return 1e6 * std::max(arithmetic, traffic) / kBoost;
}

// The host's clock, after idling, is several times noisier than the device's.
std::vector<Heat> screening_heats(Mode mode) {
  if (mode == Mode::kServer) return {{1, 0.40, 6}, {2}};
  return {{1, 0.08, 6}, {2}};
}

std::vector<Heat> final_heats(Mode mode) {
  if (mode == Mode::kServer) return {{3, 0.20, 4}, {4}};
  return {{1, 0.08, 5}, {2, 0.015, 3}, {2}};
}

std::vector<RaceTime> race(Stopwatch& stopwatch, const std::vector<Heat>& heats, double floor_us) {
  std::vector<RaceTime> times(stopwatch.contenders());
  std::vector<double> ratios(times.size(), 1);
  std::vector<size_t> running = everyone(stopwatch);
  double leader_us = 0;

  for (const Heat& heat : heats) {
    stopwatch.sample(running, heat.rounds);
    for (const size_t i : running) {
      times[i].us = median(stopwatch.samples(i));
      times[i].possible = times[i].us + stopwatch.deducted_us() >= floor_us;
    }
    std::erase_if(running, [&](size_t i) { return !times[i].possible; });
    if (running.empty()) break;

    std::sort(running.begin(), running.end(), [&](size_t a, size_t b) { return times[a].us < times[b].us; });
    leader_us = times[running.front()].us;
    for (const size_t i : running) ratios[i] = times[i].us / leader_us;
    running.resize(std::min(running.size(), heat.places));
    std::erase_if(running, [&](size_t i) { return ratios[i] > 1 + heat.margin; });
    if (running.size() < 2) break;
  }

  for (size_t i = 0; i < times.size(); ++i) {
    if (times[i].possible) times[i].us = ratios[i] * leader_us;
  }
  return times;
}

Precision comparison_precision(Mode mode) {
  if (mode == Mode::kServer) return {.min_rounds = 15, .max_rounds = 61, .error = 0.01, .budget_us = 750'000};
  return {.min_rounds = 5, .max_rounds = 15, .error = 0.005, .budget_us = 150'000};
}

void sample_evenly(Stopwatch& stopwatch, const Precision& precision) {
  constexpr int kMoreRounds = 2;
  const std::vector<size_t> all = everyone(stopwatch);
  const auto precise = [&](size_t i) { return relative_error(stopwatch.samples(i)) <= precision.error; };

  stopwatch.sample(all, precision.min_rounds);
  for (int rounds = precision.min_rounds; rounds + kMoreRounds <= precision.max_rounds;
       rounds += kMoreRounds) {
    if (stopwatch.spent_us() >= precision.budget_us || std::all_of(all.begin(), all.end(), precise)) return;
    stopwatch.sample(all, kMoreRounds);
  }
}

}  // namespace tilehound::referee
