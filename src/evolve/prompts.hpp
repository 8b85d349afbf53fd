// What a model is told, and the lineage as examples to train one on.
#pragma once

#include <string>
#include <string_view>

#include "evolve/workspace.hpp"

namespace tilehound::evolve {

extern const std::string_view kToolsPrompt;
extern const std::string_view kSingleReplyPrompt;

// The task, the lineage, and the changes of the fastest and the slowest tries beside their scores. About
// `bytes` long at most.
std::string briefing(const Workspace& workspace, size_t bytes);

// As many of the files as fit in `bytes`, the family's source first.
std::string source_listing(const FamilyFiles& files, size_t bytes);

// A line of JSON for each scored try, with the prompt and completion of the single-reply mode.
std::string training_examples(const Workspace& workspace);

}  // namespace tilehound::evolve
