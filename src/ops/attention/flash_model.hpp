// What the host knows about the flash family: which configs are feasible, and how fast they should be.
#pragma once

#include "knobs/flash.hpp"
#include "ops/attention/space.hpp"

namespace tilehound::attention {

// Null if the config compiles without spills, and accepts the query's call.
const char* flash_cannot_run(const Query& query, const flash::Knobs& knobs);

// Only for feasible configs.
double flash_us(const Query& query, const flash::Knobs& knobs);

// That time, its terms, and how the config's tiles fit the problem and the GPU.
Profile flash_profile(const Query& query, const flash::Knobs& knobs);

// Every geometry, with sound values for the knobs that the model cannot judge. Some are infeasible.
std::vector<flash::Knobs> flash_proposals(const Query& query);

// Worth trying if `knobs` is fast, the most promising first. Some are infeasible.
std::vector<flash::Knobs> flash_neighbours(const Query& query, const flash::Knobs& knobs);

}  // namespace tilehound::attention
