// Summaries of timing samples, and the order in which contenders take them.
#pragma once

#include <cstddef>
#include <vector>

namespace tilehound::referee {

// `samples` must not be empty.
double median(std::vector<double> samples);

// The standard error of the median, as a share of it. A few wild samples do not move it.
double relative_error(const std::vector<double>& samples);

// A permutation of 0 to count - 1. In any 2 * count consecutive rounds, each takes every place, and directly
// follows every other, equally often: a GPU's power state carries over from one kernel to the next.
std::vector<size_t> balanced_order(size_t count, size_t round);

}  // namespace tilehound::referee
