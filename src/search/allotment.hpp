// Shares a budget among problems: those with most to gain get the widest search.
#pragma once

#include <vector>

#include "search/reward.hpp"

namespace tilehound::search {

// What a search might win for a problem that now takes `us`: the weighted time above the hardware limit, or
// under Aggregate::kWorst how many times the limit it is above it.
double possible_gain(const Reward& reward, const sources::Entry& entry, const gpu::Device& device, double us);

// Widths from 0 to `widest` that add up to `candidates`, if that many fit. A problem gets a second candidate
// only when all with a gain have one.
std::vector<int> allot(const std::vector<double>& gains, int64_t candidates, int widest);

}  // namespace tilehound::search
