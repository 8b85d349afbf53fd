#include "stage.hpp"

#include <future>

#include "base/error.hpp"
#include "evolve/digest.hpp"
#include "evolve/held_out.hpp"
#include "evolve/notes.hpp"
#include "evolve/scoring.hpp"

namespace tilehound::evolve {
namespace {

constexpr const char* kStageManifest = R"({
  "format": 1, "name": "mine", "operation": "gemm", "source": "kernel.cuh", "compute": [80, 999],
  "knobs": [{"name": "side", "values": [16, 8], "meaning": ""}]
})";

// A cubin is the entry points' names and the config's source, a NUL, and the kernel's.
search::PendingCubin pretend_to_compile(const jit::Program& program) {
  const std::string& kernel = program.headers->files.at("kernel.cuh");
  std::promise<jit::CubinPtr> promise;
  if (kernel.find("does not compile") != std::string::npos) {
    promise.set_exception(std::make_exception_ptr(Error(Cause::kCompile, "the kernel did not compile")));
  } else {
    promise.set_value(
        jit::make_cubin("tilehound_kernel tilehound_launch\n" + program.source + '\0' + kernel));
  }
  return promise.get_future().share();
}

Verdict scripted_verdict(const Problem& problem, const jit::Cubin& cubin, bool checked) {
  const std::vector<std::string_view> halves = split(cubin.image, '\0');
  const std::string circumstances = problem.text() + std::string(halves[0]);
  Verdict verdict{.outcome = Outcome::kTimed};
  for (const std::string_view line : split(halves[1], '\n')) {
    const size_t condition = line.find(" if ");
    if (condition != std::string::npos && !has(circumstances, line.substr(condition + 4))) continue;
    if (line.starts_with("// takes ")) verdict.us = std::stod(std::string(line.substr(9)));
    if (line.starts_with("// faults")) return {.outcome = Outcome::kFault, .reason = "an illegal address"};
    if (line.starts_with("// is wrong") && checked)
      return {.outcome = Outcome::kWrong, .reason = "row 3 differs"};
  }
  return verdict;
}

}  // namespace

std::vector<Verdict> ScriptedReferee::screen(const Problem& problem, const Objective& /*objective*/,
                                             const std::vector<jit::CubinPtr>& kernels) {
  std::vector<Verdict> verdicts;
  for (const jit::CubinPtr& kernel : kernels) {
    verdicts.push_back(scripted_verdict(problem, *kernel, false));
    verdicts.back().us *= 1 + jitter * std::normal_distribution<>()(random_);
  }
  return verdicts;
}

referee::Judgement ScriptedReferee::judge(const Problem& problem, const Objective& /*objective*/,
                                          const std::vector<jit::CubinPtr>& finalists) {
  referee::Judgement judgement;
  for (const jit::CubinPtr& kernel : finalists) {
    const Verdict& verdict = judgement.verdicts.emplace_back(verify(problem, kernel));
    if (verdict.outcome != Outcome::kTimed || (judgement.winner && verdict.us >= judgement.comparison.us))
      continue;
    judgement.winner = judgement.verdicts.size() - 1;
    judgement.comparison = {.us = verdict.us, .baselines = {{"cublas", kBaselineUs}}};
  }
  return judgement;
}

Verdict ScriptedReferee::verify(const Problem& problem, const jit::CubinPtr& kernel) {
  return scripted_verdict(problem, *kernel, true);
}

Stage::Stage()
    : toolbox{.workspace = folder / "workspace",
              .machine = {.host = {.compile = pretend_to_compile},
                          .referee = [this]() -> referee::Referee& { return referee; }},
              .author = "a test"} {
  Task task{.name = "evolved", .origin = "mine", .objective = "mixed", .gpu = "h100", .candidates = 8};
  divide_problems({parse_problem("gemm:m=64,n=64,k=64"), parse_problem("gemm:m=128,n=64,k=64")}, {}, task);
  name_notes(task, {folder.write("papers/tiling.md", "Tiles should be square.\n").parent_path()});
  Workspace::create(toolbox.workspace, task, {{"family.json", kStageManifest}, {"kernel.cuh", kFirstLine}});
}

std::string Stage::use(std::string_view tool, const Json& arguments) const {
  const Answer answer = toolbox.call(tool, arguments);
  EXPECT_FALSE(answer.failed) << tool << ": " << answer.text;
  return answer.text;
}

std::string Stage::submit(const std::string& line) const {
  use("checkout");
  const std::string source = workspace().working_copy().at("kernel.cuh");
  use("write", {{"path", "kernel.cuh"}, {"text", source + line + "\n"}});
  return use("score", {{"note", line}});
}

Batch Stage::scored(Batch batch) {
  Machine elsewhere = toolbox.machine;
  elsewhere.referee = [this]() -> referee::Referee& { return referee; };
  write_record(folder / "batch.json", batch);
  batch = read_record<Batch>(folder / "batch.json");
  score_batch(batch, elsewhere, [&] { write_record(folder / "batch.json", batch); });
  return read_record<Batch>(folder / "batch.json");
}

void Stage::score_what_waits(const std::optional<Exam>& exam) {
  Workspace opened = workspace();
  opened.take_scores(scored(opened.batch(exam)));
}

std::vector<std::string> Stage::standings() const {
  std::vector<std::string> all;
  const Workspace opened = workspace();
  for (const Try& tried : opened.tries()) all.emplace_back(standing_of(tried, opened.task()));
  return all;
}

::testing::AssertionResult has(std::string_view text, std::string_view part) {
  if (text.find(part) != std::string::npos) return ::testing::AssertionSuccess() << "it is in: " << text;
  return ::testing::AssertionFailure() << "\"" << part << "\" is not in: " << text;
}

}  // namespace tilehound::evolve
