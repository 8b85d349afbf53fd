// The analytical cost model of the Hopper family.
#pragma once

#include "gemm/hopper/plan.h"
#include "knobs/hopper.hpp"
#include "ops/gemm/schedule.hpp"
#include "ops/gemm/space.hpp"

namespace tilehound::hopper {

// Fitted to measurements by tools/calibrate. Times are in µs and rates in bytes a µs.
struct Rates {
#define TILEHOUND_RATE(name, value) double name = value;
#include "ops/gemm/hopper_rates.inc"
#undef TILEHOUND_RATE
};

// How many blocks fit on one SM, by shared memory, registers and threads.
int blocks_that_fit(const Plan& plan, const gpu::Device& device);

// As the launcher will divide the problem.
gemm::Division division_of(const gemm::Query& query, const Plan& plan);

double predict_us(const gemm::Query& query, const Knobs& knobs, const Plan& plan, const Rates& rates = {});

void add_traits(const gemm::Query& query, const Knobs& knobs, const Plan& plan, Profile& profile);

}  // namespace tilehound::hopper
