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
    case Fate::kLtAlgorithm:
      return "cuBLASLt's tuned algorithm";
    case Fate::kUntuned:
      return "not tuned; use --record, and tune that file";
    case Fate::kOutOfRange:
      return "tuned, but not near this M";
    case Fate::kCublasFaster:
      return "cuBLAS was faster in tuning";
    case Fate::kOperands:
      return "the winner needs better aligned pointers or strides";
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
    case Fate::kSmTarget:
      return "an SM count target";
    case Fate::kFeature:
      return "an epilogue, order, scale or algorithm that tilehound lacks";
    case Fate::kDegenerate:
      break;
  }
  return "empty or invalid";
}

}  // namespace

std::string Tally::summary() const {
  uint64_t served = 0;
  uint64_t all = 0;
  std::string lines;
  for (size_t index = 0; index < calls_.size(); ++index) {
    const auto fate = static_cast<Fate>(index);
    const uint64_t calls = calls_[index].load(std::memory_order_relaxed);
    if (calls == 0) continue;
    all += calls;
    if (is_served(fate)) served += calls;
    lines += formatted("\n{:>12} {}: {}", calls, is_served(fate) ? "served" : "passed on", describe(fate));
  }
  return all == 0 ? "" : formatted("served {} of {} GEMM calls{}", served, all, lines);
}

}  // namespace tilehound::dropin
