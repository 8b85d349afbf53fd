#include "dropin/tally.hpp"

#include "base/format.hpp"

namespace tilehound::dropin {
namespace {

std::string_view describe(Fate fate) {
  switch (fate) {
    case Fate::kWinner:
      return "own kernel, tuned for this shape";
    case Fate::kRange:
      return "own kernel, tuned for a nearby M";
    case Fate::kConstrained:
      return "own kernel, not tuned, to keep the constraints";
    case Fate::kLtAlgorithm:
      return "cuBLASLt's tuned algorithm";
    case Fate::kUntuned:
      return "not tuned; use --record, and tune that file";
    case Fate::kOutOfRange:
      return "tuned, but not near this M";
    case Fate::kSmTarget:
      return "not tuned for the program's SM count target; tune with --sms";
    case Fate::kCublasFaster:
      return "cuBLAS was faster in tuning";
    case Fate::kOperands:
      return "the winner needs better aligned pointers or strides";
    case Fate::kWholeK:
      return "the program's algorithm keeps K whole, and the winner sums in another order";
    case Fate::kWorkspace:
      return "the winner needs a larger workspace";
    case Fate::kCapture:
      return "captured in a graph before any ordinary call";
    case Fate::kContext:
      return "not in a GPU's primary context";
    case Fate::kError:
      return "an error, which is given above";
    case Fate::kTypes:
      return "types that tilehound has no kernels for";
    case Fate::kPointerMode:
      return "alpha and beta are on the GPU";
    case Fate::kPedantic:
      return "pedantic math";
    case Fate::kFeature:
      return "an epilogue, order, scale or algorithm that tilehound lacks";
    case Fate::kDegenerate:
      break;
  }
  return "empty or invalid";
}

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
  for (size_t index = 0; index < calls_.size(); ++index) {
    const auto fate = static_cast<Fate>(index);
    const uint64_t calls = calls_[index].load(std::memory_order_relaxed);
    if (calls == 0) continue;
    lines += formatted("\n{:>12} {}: {}", calls, is_served(fate) ? "served" : "passed on", describe(fate));
  }
  return all == 0 ? "" : formatted("served {} of {} GEMM calls{}", served, all, lines);
}

}  // namespace tilehound::dropin
