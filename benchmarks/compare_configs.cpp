// What each knob is worth: times variations of the cost model's first choice, and that choice and the fastest
// variation against the baselines. Each line of standard input is a problem and its variations:
//
//   attention:heads=16,q=4096,d=128 turns=0 tile_keys=176,q_registers=0
#include <iostream>
#include <sstream>
#include <thread>

#include "base/error.hpp"
#include "jit/pool.hpp"
#include "referee/referee.hpp"
#include "referee/statistics.hpp"
#include "search/run.hpp"

namespace tilehound {
namespace {

constexpr int kRepeats = 7;

struct Variation {
  std::string changes;
  std::shared_future<jit::CubinPtr> cubin;
  std::string failure;
  std::vector<double> ratios;  // Of the first choice's time to this one's.
};

struct Study {
  ProblemPtr problem;
  std::vector<Variation> variations;  // The first choice comes first.
};

Study prepare(const std::string& line, const gpu::Device& device, jit::CompilePool& pool) {
  std::istringstream words(line);
  std::string word;
  words >> word;
  Study study{parse_problem(word)};
  const Config first = study.problem->rank({device}, 1).front().config;
  study.variations.push_back({to_string(first), pool.submit(study.problem->program(device, first))});
  while (words >> word) {
    const Config config = with_settings(first, word);
    Variation variation{.changes = word, .failure = study.problem->cannot_implement({device}, config)};
    if (variation.failure.empty()) variation.cubin = pool.submit(study.problem->program(device, config));
    study.variations.push_back(variation);
  }
  return study;
}

void time_variations(Study& study, referee::Referee& referee) {
  for (int repeat = 0; repeat < kRepeats && study.variations.front().failure.empty(); ++repeat) {
    const std::vector<Verdict> verdicts =
        search::screen_pending(referee, *study.problem, {}, mapped(study.variations, &Variation::cubin));
    for (size_t i = 0; i < verdicts.size(); ++i) {
      Variation& variation = study.variations[i];
      if (verdicts[i].outcome == Outcome::kTimed) {
        variation.ratios.push_back(verdicts.front().us / verdicts[i].us);
      } else if (variation.failure.empty()) {
        variation = {.changes = variation.changes,
                     .failure = std::string(split(verdicts[i].reason, '\n')[0])};
      }
    }
  }
}

void judge(const Problem& problem, const Variation& variation, referee::Referee& referee) {
  const referee::Judgement judgement = referee.judge(problem, {}, {variation.cubin.get()});
  const double us = judgement.comparison.us;
  std::cout << (judgement.winner
                    ? formatted(
                          "  = {:.1f} us, {:.0f} TFLOP/s, {:.2f} TB/s, {:.3f} of the baseline's speed: {}\n",
                          us, problem.flops() / us / 1e6, problem.bytes() / us / 1e6,
                          speedup(judgement.comparison), variation.changes)
                    : formatted("  = {}: {}\n", judgement.verdicts.front().reason, variation.changes));
}

void run(Study& study, referee::Referee& referee) {
  time_variations(study, referee);
  std::cout << study.problem->label() << '\n';
  const Variation& first = study.variations.front();
  const Variation* fastest = &first;
  for (const Variation& variation : study.variations) {
    if (!variation.failure.empty())
      std::cout << formatted("  {}: {}\n", variation.changes, variation.failure);
    if (!first.failure.empty()) return;
    if (!variation.failure.empty()) continue;
    std::cout << formatted("  {:.3f} {}\n", referee::median(variation.ratios), variation.changes);
    if (referee::median(variation.ratios) > referee::median(fastest->ratios)) fastest = &variation;
  }
  judge(*study.problem, first, referee);
  if (fastest != &first) judge(*study.problem, *fastest, referee);
}

}  // namespace
}  // namespace tilehound

int main(int argc, char** argv) try {
  using namespace tilehound;
  const std::string command = argc > 1 ? argv[1] : "";
  if (command == jit::kCompileWorkerCommand) return jit::run_compile_worker();
  if (command == referee::kWorkerCommand) return referee::run_worker();

  const auto referee = referee::start_referee({});
  jit::CompilePool pool(static_cast<int>(std::thread::hardware_concurrency()));
  std::vector<Study> studies;
  for (std::string line; std::getline(std::cin, line);) {
    if (!line.empty() && !line.starts_with('#')) studies.push_back(prepare(line, referee->device(), pool));
  }
  std::cout << std::unitbuf << referee->device().name << '\n';
  for (Study& study : studies) run(study, *referee);
  return 0;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
