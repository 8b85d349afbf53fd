// What became of a process's calls.
#pragma once

#include <array>
#include <atomic>
#include <cstdint>
#include <string>

namespace tilehound::dropin {

enum class Fate {
  // Served.
  kWinner,
  kRange,
  kConstrained,
  kLtAlgorithm,
  // Passed on, although tilehound understood the call.
  kUntuned,
  kOutOfRange,
  kSmTarget,
  kCublasFaster,
  kOperands,
  kWholeK,
  kWorkspace,
  kCapture,
  kContext,
  kError,
  // Passed on, and not recorded, since no tuning would change that.
  kTypes,
  kPointerMode,
  kPedantic,
  kFeature,
  kDegenerate,
};

constexpr bool is_served(Fate fate) { return fate <= Fate::kLtAlgorithm; }

// Thread-safe.
class Tally {
 public:
  void count(Fate fate) { calls_[static_cast<size_t>(fate)].fetch_add(1, std::memory_order_relaxed); }

  // Of the fates up to and including `last`.
  uint64_t calls_through(Fate last) const;

  // A line with the totals, and one for each fate that occurred. Empty if there was no call.
  std::string summary() const;

 private:
  std::array<std::atomic<uint64_t>, static_cast<size_t>(Fate::kDegenerate) + 1> calls_{};
};

}  // namespace tilehound::dropin
