#include "ops/guide.hpp"

#include "base/error.hpp"
#include "ops/family_set.hpp"
#include "ops/operation.hpp"

namespace tilehound {

void LadderBuilder::start(std::string name, std::string meaning, std::string_view config) {
  base_ = parse_config(config);
  steps_.push_back({std::move(name), std::move(meaning), base_, problem_.cannot_implement(target_, base_)});
}

void LadderBuilder::add(std::string name, std::string meaning, std::string_view knobs) {
  Config config = with_known_settings(base_, knobs);
  std::string obstacle = problem_.cannot_implement(target_, config);
  // While nothing runs yet, a later step may be what makes it run.
  if (obstacle.empty() || !problem_.cannot_implement(target_, base_).empty()) base_ = config;
  steps_.push_back({std::move(name), std::move(meaning), std::move(config), std::move(obstacle)});
}

void LadderBuilder::resume() {
  for (const LadderStep& step : steps_) {
    if (step.obstacle.empty()) base_ = step.config;
  }
}

const Guide& guide_of(const Problem& problem) {
  const Operation& operation = problem.operation();
  if (operation.guide == nullptr)
    fail(Cause::kUnavailable, "tilehound cannot explain the kernels of {}", operation.name);
  return operation.guide();
}

}  // namespace tilehound
