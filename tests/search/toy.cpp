#include "toy.hpp"

#include <algorithm>
#include <cmath>

#include "base/error.hpp"
#include "ops/operation.hpp"
#include "ops/trial.hpp"

namespace tilehound::search {
namespace {

constexpr int kToyLimit = 7;

double toy_prediction(int x, int y) { return 20 + x + y + 0.01 * x; }

const Operation kToyOperation{.name = "toy"};

class ToyProblem final : public Problem {
 public:
  ToyProblem(std::string name, double bytes) : name_(std::move(name)), bytes_(bytes) {}

  const Operation& operation() const override { return kToyOperation; }
  std::string text() const override { return name_; }
  std::string label() const override { return name_; }
  std::vector<Value> fields() const override { return {{"op", "toy"}}; }
  double flops() const override { return 1; }
  double bytes() const override { return bytes_; }
  Signature signature() const override { return {.tokens = 1}; }
  ProblemPtr with_tokens(int64_t /*tokens*/) const override { throw std::logic_error("a toy has one size"); }
  std::unique_ptr<Trial> trial(Workbench& /*workbench*/) const override {
    throw std::logic_error("a toy does not run on a GPU");
  }

  std::vector<Candidate> propose(const Target& /*target*/, size_t count) const override {
    std::vector<Candidate> all;
    for (int x = 0; x < kToyLimit; ++x) {
      for (int y = 0; y <= kToyLimit; ++y) all.push_back({toy(x, y), toy_prediction(x, y)});
    }
    std::ranges::sort(all, {}, &Candidate::predicted_us);
    all.resize(std::min(count, all.size()));
    return all;
  }

  std::vector<Candidate> neighbours(const Target& /*target*/, const Config& config) const override {
    std::vector<Candidate> found;
    for (const int x : {config.values[0] + 1, config.values[0], config.values[0] - 1}) {
      for (const int y : {config.values[1] + 1, config.values[1], config.values[1] - 1}) {
        if (x < 0 || y < 0 || x >= kToyLimit || y > kToyLimit || toy(x, y) == config) continue;
        found.push_back({toy(x, y), toy_prediction(x, y)});
      }
    }
    return found;
  }

  jit::Program program(const gpu::Device& /*device*/, const Config& config) const override {
    return {to_string(config), config.family->headers, name_.starts_with('#') ? name_ : "sm_toy"};
  }
  Config general_config(const gpu::Device& /*device*/) const override { return toy(kToyLimit, kToyLimit); }

 private:
  const char* why_infeasible(const Target& /*target*/, const Config& config) const override {
    return config.values[0] == kToyLimit && config.values[1] != kToyLimit ? "x is too large" : nullptr;
  }

  std::string name_;
  double bytes_;
};

}  // namespace

void load_toy_family(std::string_view source) {
  const TempFolder folder;
  folder.write("toy.cuh", source);
  folder.write("family.json", R"({
    "format": 1, "name": "toy", "operation": "toy", "compute": [0, 999], "source": "toy.cuh",
    "knobs": [{"name": "x", "values": [0, 1, 2, 3, 4, 5, 6, 7], "meaning": "across"},
              {"name": "y", "values": [0, 1, 2, 3, 4, 5, 6, 7], "meaning": "down"}]})");
  load_family(folder.path());
}

Config toy(int x, int y) { return {&find_family("toy"), {x, y}}; }

std::string toy_text(int x, int y) { return formatted("toy:x={},y={}", x, y); }

sources::Entry toy_entry(const std::string& name, int64_t calls, double bytes) {
  return {std::make_shared<ToyProblem>(name, bytes), calls};
}

std::vector<Verdict> ToyReferee::time(const Problem& problem, const std::vector<jit::CubinPtr>& kernels,
                                      std::vector<Call>& log) {
  if (too_large.contains(problem.text())) fail(Cause::kOutOfMemory, "it does not fit");
  EXPECT_FALSE(busy_.exchange(true)) << "two calls of the referee at once";
  Call& call = log.emplace_back(Call{.problem = problem.text()});
  std::vector<Verdict> verdicts;
  for (const jit::CubinPtr& kernel : kernels) {
    call.kernels.push_back(kernel->image);
    const Config config = parse_config(kernel->image);
    const double us = 10 + std::abs(config.values[0] - fastest.values[0]) +
                      1.125 * std::abs(config.values[1] - fastest.values[1]);
    verdicts.push_back(faulting.contains(kernel->image) ? Verdict{Outcome::kFault, 0, "illegal address"}
                                                        : Verdict{Outcome::kTimed, slowdown * us});
  }
  during_call();
  busy_ = false;
  return verdicts;
}

std::vector<Verdict> ToyReferee::screen(const Problem& problem, const Objective& /*objective*/,
                                        const std::vector<jit::CubinPtr>& kernels) {
  steps += static_cast<int>(kernels.size());
  return time(problem, kernels, screens);
}

referee::Judgement ToyReferee::judge(const Problem& problem, const Objective& /*objective*/,
                                     const std::vector<jit::CubinPtr>& finalists) {
  steps += Pace::kJudgingSteps;
  referee::Judgement judgement{.verdicts = time(problem, finalists, judgings)};
  for (size_t i = 0; i < finalists.size(); ++i) {
    Verdict& verdict = judgement.verdicts[i];
    if (wrong.contains(finalists[i]->image)) verdict = verify(problem, finalists[i]);
    if (verdict.outcome == Outcome::kTimed && (!judgement.winner || verdict.us < judgement.comparison.us)) {
      judgement.winner = i;
      judgement.comparison = {.us = verdict.us, .noise = 0.01, .baselines = {{"library", 12}}};
    }
  }
  return judgement;
}

Verdict ToyReferee::verify(const Problem& /*problem*/, const jit::CubinPtr& kernel) {
  return wrong.contains(kernel->image) ? Verdict{Outcome::kWrong, 0, "row 3 differs"}
                                       : Verdict{Outcome::kTimed};
}

std::vector<std::string> ToyReferee::screened() const {
  std::vector<std::string> kernels;
  for (const Call& call : screens) kernels.insert(kernels.end(), call.kernels.begin(), call.kernels.end());
  return kernels;
}

ToyTest::ToyTest() {
  host.compile = [this](const jit::Program& program) {
    std::packaged_task<jit::CubinPtr()> compile([&] {
      if (uncompilable.contains(program.source)) fail(Cause::kCompile, "it spills");
      return jit::make_cubin(program.source);
    });
    compile();
    return compile.get_future().share();
  };
}

std::vector<Report> ToyTest::run_tune(const std::vector<sources::Entry>& entries) {
  referee.screens.clear();
  referee.judgings.clear();
  return tune(entries, options, referee, database, host);
}

db::Key ToyTest::key(const std::string& problem) const {
  return {problem, referee.device().name, to_string(options.objective)};
}

std::map<std::string, Outcome> ToyTest::stored_outcomes() const {
  std::map<std::string, Outcome> outcomes;
  for (const db::Measurement& stored : database.measurements(key(), referee.software)) {
    outcomes[stored.config] = stored.verdict.outcome;
  }
  return outcomes;
}

}  // namespace tilehound::search
