// The arguments of the kernels that check attention. Host and device both include it.
#pragma once

#include "attention/launch.h"
#include "check/workbench.h"

namespace tilehound::check {

// The lengths of a batch's sequences. Ragged ones are from 0 to the longest, and often one of those two.
struct Lengths {
  bool ragged = false;
  u32 seed = 0;

  // The tokens before sequence `index`.
  constexpr int start(int index, int longest) const {
    if (!ragged || index == 0) return index * longest;
    const u32 slack = longest / 2;
    const u32 bits = hash(seed + longest, index);
    const u32 extra = bits % 4 == 0 ? 0 : bits % 4 == 1 ? slack : bits / 4 % (slack + 1);
    return static_cast<int>(index * (longest - slack) + extra);
  }
};

// Ordinary sinks take about half of the weight. Absent ones are minus infinity.
enum class Sinks { kOrdinary, kAbsent, kExtreme };

// A call, and how to find its sequences without trusting memory that the examinee could reach.
struct AttentionCase {
  AttentionKind kind;
  AttentionParams call;
  Lengths lengths;
  u32 seed = 0;
  Sinks sinks = Sinks::kOrdinary;
};

// In the check of edges, a key spells its token in base 16, and a query weighs the digits so that its score
// is plus or minus token * kEdgeUnit. At kEdgeScale all the weight then goes to the last or the first key
// that it sees, so every row of O is a known row of V. There is no cap and no sink. Keys that no query sees
// are NaN. Logits of longer sequences than kMaxEdgeKeys leave a float's precision.
constexpr int kEdgeDigits = 6;
constexpr float kEdgeUnit = 0x1p-10F;
constexpr float kEdgeScale = 11 / kEdgeUnit;
constexpr int kMaxEdgeKeys = 1 << 22;

// Findings::index of a wrong log-sum-exp has this bit set. Other indices are offsets into O.
constexpr u64 kLogSumExpBit = u64{1} << 62;

}  // namespace tilehound::check
