#include "ops/guide.hpp"

#include "base/error.hpp"
#include "ops/attention/guide.hpp"
#include "ops/family_set.hpp"
#include "ops/fields.hpp"
#include "ops/gemm/guide.hpp"

namespace tilehound {

void LadderBuilder::start(std::string name, std::string meaning, std::string_view config) {
  base_ = parse_config(config);
  steps_.push_back({std::move(name), std::move(meaning), base_, objection_to(base_, problem_, target_)});
}

void LadderBuilder::add(std::string name, std::string meaning, std::string_view knobs) {
  Config config = with_known_settings(base_, knobs);
  std::string objection = objection_to(config, problem_, target_);
  // While nothing runs yet, a later step may be what makes it run.
  if (objection.empty() || !objection_to(base_, problem_, target_).empty()) base_ = config;
  steps_.push_back({std::move(name), std::move(meaning), std::move(config), std::move(objection)});
}

void LadderBuilder::resume() {
  for (const LadderStep& step : steps_) {
    if (step.objection.empty()) base_ = step.config;
  }
}

const Guide& guide_of(const Problem& problem) {
  const std::string text = problem.text();
  const std::string_view operation = parse_record(text).name;
  if (operation == "gemm") return gemm::guide();
  if (operation == "attention") return attention::guide();
  fail(Cause::kUnavailable, "tilehound cannot explain the kernels of {}", operation);
}

}  // namespace tilehound
