#include "search/replay.hpp"

#include <algorithm>

#include "base/error.hpp"
#include "base/hash.hpp"
#include "db/database.hpp"

namespace tilehound::search {
namespace {

// It stands in the driver's place, so that a replay reuses only what came from the same times.
std::string table_version(const Table& table) {
  std::string text;
  for (const Sheet& sheet : table.sheets) {
    text += sheet.problem->text() + to_string(sheet.target.objective);
    for (const Timing& timing : sheet.timings) {
      text += formatted("{} {} {}\n", to_string(timing.config), timing.us, timing.fresh_us);
    }
  }
  return "table " + content_hash(text);
}

class ReplayReferee final : public referee::Referee {
 public:
  explicit ReplayReferee(Table table) : table_(std::move(table)), device_(table_.sheets.at(0).target.device) {
    device_.name.insert(0, db::kReplayPrefix);
  }

  const gpu::Device& device() const override { return device_; }
  const Versions& versions() const override { return versions_; }

  std::vector<Verdict> screen(const Problem& problem, const Objective& objective,
                              const std::vector<jit::CubinPtr>& kernels) override {
    return mapped(find(problem, objective, kernels), recorded_verdict);
  }

  referee::Judgement judge(const Problem& problem, const Objective& objective,
                           const std::vector<jit::CubinPtr>& finalists) override {
    referee::Judgement judgement;
    for (const Timing* timing : find(problem, objective, finalists)) {
      const Verdict& verdict = judgement.verdicts.emplace_back(recorded_verdict(timing));
      if (verdict.outcome != Outcome::kTimed) continue;
      if (judgement.winner && judgement.verdicts[*judgement.winner].us <= verdict.us) continue;
      judgement.winner = judgement.verdicts.size() - 1;
      judgement.comparison.us = timing->truest_us();
    }
    return judgement;
  }

  Verdict verify(const Problem& /*problem*/, const jit::CubinPtr& /*kernel*/) override {
    return {.reason = "a replay checks nothing"};
  }

 private:
  // Null for a kernel that the table lacks.
  std::vector<const Timing*> find(const Problem& problem, const Objective& objective,
                                  const std::vector<jit::CubinPtr>& kernels) const {
    const std::string text = problem.text();
    const auto sheet = std::ranges::find_if(table_.sheets, [&](const Sheet& each) {
      return each.target.objective == objective && each.problem->text() == text;
    });
    if (sheet == table_.sheets.end())
      fail(Cause::kUnavailable, "the table lacks it in mode {}", to_string(objective));
    std::vector<const Timing*> found(kernels.size());
    for (const Timing& timing : sheet->timings) {
      const std::string source = problem.program(device_, timing.config).source;
      for (size_t i = 0; i < kernels.size(); ++i) {
        if (kernels[i]->image == source) found[i] = &timing;
      }
    }
    return found;
  }

  Table table_;
  gpu::Device device_;
  Versions versions_{table_version(table_), "replay", ""};
};

}  // namespace

Verdict recorded_verdict(const Timing* timing) {
  if (timing != nullptr && timing->us > 0) return {.outcome = Outcome::kTimed, .us = timing->us};
  return {.reason = timing == nullptr ? "the table lacks it" : "it was refused when the table was recorded"};
}

std::unique_ptr<referee::Referee> replay_referee(Table table) {
  if (table.sheets.empty()) fail(Cause::kBadInput, "the table has no measurement to replay");
  const std::string gpu = table.sheets[0].target.device.name;
  for (const Sheet& sheet : table.sheets) {
    if (sheet.target.device.name == gpu) continue;
    fail(Cause::kBadInput, "the table is of {} and of {}; replay one GPU model's", gpu,
         sheet.target.device.name);
  }
  return std::make_unique<ReplayReferee>(std::move(table));
}

void skip_compiling(Host& host) {
  host.is_cached = [](const jit::Program&) { return true; };
  host.compile = [](const jit::Program& program) {
    return already_compiled(jit::make_cubin(program.source));
  };
}

}  // namespace tilehound::search
