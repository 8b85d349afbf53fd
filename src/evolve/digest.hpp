// The task, the tries and their scores as text, for a model or a person.
#pragma once

#include <string>
#include <string_view>

#include "evolve/workspace.hpp"

namespace tilehound::evolve {

// "version", "outdone" (a gain, but another of its batch gained more), "tie", "slower", "refused",
// "waiting" or "missing".
std::string_view standing_of(const Try& tried, const Task& task);

// "+1.82% (noise 0.11%)"
std::string gain_text(const Score& score);
std::string percent_text(double gain);

// A line for each problem, and the remarks; or the refusal.
std::string score_details(const Score& score);

std::string try_headline(const Try& tried, const Task& task);
// The headline, the score and the profile.
std::string try_details(const Try& tried, const Task& task);

// The headlines of the versions, and of the latest `count` tries.
std::string lineage_digest(const Workspace& workspace, size_t count);

// What the agent is to do, and by which rules, with the times of `best`.
std::string task_digest(const Task& task, const Try& best);

// Cut to about `limit` bytes, with a word on what is missing.
std::string shortened(std::string_view text, size_t limit);

}  // namespace tilehound::evolve
