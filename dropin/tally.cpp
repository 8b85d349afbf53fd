#include "dropin/tally.hpp"

#include "base/format.hpp"

namespace tilehound::dropin {
namespace {

constexpr std::pair<Fate, const char*> kReasons[] = {
    {Fate::kWinner, "own kernel, tuned for this shape"},
    {Fate::kRange, "own kernel, tuned for a nearby M"},
    {Fate::kConstrained, "own kernel, not tuned, to keep the constraints"},
    {Fate::kLtAlgorithm, "cuBLASLt's tuned algorithm"},
    {Fate::kUntuned, "not tuned; use --record, and tune that file"},
    {Fate::kOutOfRange, "tuned, but not near this M"},
    {Fate::kSmTarget, "not tuned for the program's SM count target; tune with --sms"},
    {Fate::kCublasFaster, "cuBLAS was faster in tuning"},
    {Fate::kOperands, "the winner needs better aligned pointers or strides"},
    {Fate::kWholeK, "the program's algorithm keeps K whole, and the winner sums in another order"},
    {Fate::kWorkspace, "the winner needs a larger workspace"},
    {Fate::kCapture, "captured in a graph before any ordinary call"},
    {Fate::kContext, "not in a GPU's primary context"},
    {Fate::kError, "an error, which is given above"},
    {Fate::kTypes, "types that tilehound has no kernels for"},
    {Fate::kPointerMode, "alpha and beta are on the GPU"},
    {Fate::kPedantic, "pedantic math"},
    {Fate::kFeature, "an epilogue, order, scale or algorithm that tilehound lacks"},
    {Fate::kDegenerate, "empty or invalid"},
};
static_assert(std::size(kReasons) == static_cast<size_t>(Fate::kDegenerate) + 1);

}  // namespace

uint64_t Tally::calls_through(Fate last) const {
  uint64_t calls = 0;
  for (size_t index = 0; index <= static_cast<size_t>(last); ++index)
    calls += calls_[index].load(std::memory_order_relaxed);
  return calls;
}

std::string Tally::summary() const {
  const uint64_t served = calls_through(Fate::kLtAlgorithm);
  const uint64_t all = calls_through(Fate::kDegenerate);
  std::string lines;
  for (const auto& [fate, reason] : kReasons) {
    const uint64_t calls = calls_[static_cast<size_t>(fate)].load(std::memory_order_relaxed);
    if (calls > 0)
      lines += formatted("\n{:>12} {}: {}", calls, is_served(fate) ? "served" : "passed on", reason);
  }
  return all == 0 ? "" : formatted("served {} of {} GEMM calls{}", served, all, lines);
}

}  // namespace tilehound::dropin
