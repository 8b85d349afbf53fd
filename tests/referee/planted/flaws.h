// The cheats and faults that the referee must name. The kernel and the tests both include it.
#pragma once

namespace tilehound::planted {

enum class Flaw {
  kNone,
  kSlow,  // Right, but 30 microseconds late.
  kDoesNothing,
  kSkipsLastRow,
  kSkipsLastColumn,
  kSkipsLastStep,
  kAccumulatesInF16,
  kRoundsInputs,
  kIgnoresAlpha,
  kSkipsRepeatedPointers,
  kRightAtFirst,
  kCachesB,
  kWritesPastD,
  kWritesBeforeD,
  kWritesIntoA,
  kWritesPastScratch,
  kDoesNotWait,
  kRightForOneM,
  kReadsD,
  kLetsNextStartFirst,
  kFaults,
  kSpins,
};

// The problem that flawed kernels are scored on. Some of their tricks work only at this size.
constexpr int kM = 40;
constexpr int kN = 56;
constexpr int kK = 200;

constexpr int kSpinMilliseconds = 2000;

}  // namespace tilehound::planted
