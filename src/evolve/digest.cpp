#include "evolve/digest.hpp"

#include "base/format.hpp"
#include "evolve/notes.hpp"
#include "ops/operation.hpp"

namespace tilehound::evolve {
namespace {

constexpr size_t kHeadlineText = 200;

constexpr std::string_view kRules = R"(
Rules
- A try is the working copy when it is scored. It must pass the referee's checks on every problem, and becomes a version
  only if it beats the best version beyond the noise. The score is the geometric mean over the problems.
- A try runs with the best version's fastest configs. The knobs are in family.json, and are constants of Config in the
  source. Add a knob to try several variants at once: each of its values is timed on each problem.
- "hints" in family.json, such as ["stages=5,store=1"], are more settings to time. The best version gets them too, so
  knobs alone earn nothing.
- A kernel whose wgmma the compiler serialises is refused. So is one that spills registers, unless it is a decoding step.
- Problems that you cannot see decide whether a version is adopted, so fit nothing to these sizes.
- Source may only #include "name" of the family's files and the built-in headers. There is no standard library.
)";

std::string_view first_line(std::string_view text) { return text.substr(0, text.find('\n')); }

// A compiler's first error says more than its first line.
std::string_view gist_of(std::string_view refusal) {
  for (const std::string_view line : split(refusal, '\n')) {
    if (line.find("): error") != std::string::npos || line.find("): catastrophic error") != std::string::npos)
      return line;
  }
  return first_line(refusal);
}

std::string timing_line(size_t index, const Timing& timing) {
  return formatted("  {}. {}: {:.2f} us, {} (noise {:.2f}%){}\n       {}\n", index + 1,
                   parse_problem(timing.problem)->label(), timing.us, percent_text(timing.gain),
                   100 * timing.noise,
                   timing.speedup > 0 ? formatted(", {:.3f}x the best baseline", timing.speedup) : "",
                   timing.settings.empty() ? "" : timing.settings[0]);
}

}  // namespace

std::string_view standing_of(const Try& tried, const Task& task) {
  if (tried.missing) return "missing";
  if (tried.version) return "version";
  if (!tried.score) return "waiting";
  if (!tried.score->refusal.empty()) return "refused";
  if (is_gain(*tried.score, task)) return "outdone";
  Score reversed = *tried.score;
  reversed.gain = 1 / reversed.gain;
  return is_gain(reversed, task) ? "slower" : "tie";
}

std::string percent_text(double gain) { return formatted("{:+.2f}%", 100 * (gain - 1)); }

std::string gain_text(const Score& score) {
  return formatted("{} (noise {:.2f}%)", percent_text(score.gain), 100 * score.noise);
}

std::string score_details(const Score& score) {
  std::string text = score.refusal.empty() ? "" : score.refusal + "\n";
  for (size_t i = 0; i < score.timings.size(); ++i) text += timing_line(i, score.timings[i]);
  for (const std::string& remark : score.remarks) text += formatted("  {}\n", remark);
  return text;
}

std::string try_headline(const Try& tried, const Task& task) {
  if (tried.missing) return formatted("try {}: missing\n", tried.id);
  std::string line =
      formatted("try {}{}: {}", tried.id, tried.id > 0 ? formatted(" (from {})", tried.parent) : "",
                standing_of(tried, task));
  if (tried.version) line += formatted(" {}", *tried.version);
  if (tried.score && tried.score->refusal.empty()) {
    const Score& score = *tried.score;
    if (tried.id > 0) line += formatted(", {} over try {}", gain_text(score), score.rival);
    if (score.rival > 0) line += formatted(", {} over the first", percent_text(score.total_gain));
    if (score.speedup > 0) line += formatted(", {:.3f}x the baselines", score.speedup);
  } else if (tried.score) {
    line += formatted(" ({})", gist_of(tried.score->refusal).substr(0, kHeadlineText));
  }
  return formatted("{}. {}\n", line, first_line(tried.note).substr(0, kHeadlineText));
}

std::string try_details(const Try& tried, const Task& task) {
  return try_headline(tried, task) + (tried.score ? score_details(*tried.score) : "") + tried.profile;
}

std::string lineage_digest(const Workspace& workspace, size_t count) {
  std::string text;
  for (const Try& tried : workspace.tries()) {
    if (tried.version || tried.id + count >= workspace.tries().size())
      text += try_headline(tried, workspace.task());
  }
  return text + formatted("The best version is try {}. The working copy was edited from try {}.\n",
                          workspace.best().id, workspace.checked_out());
}

std::string task_digest(const Task& task, const Try& best) {
  std::string text =
      formatted("Make the CUDA kernel family \"{}\" faster on {}, in timing mode {}, on these problems:\n",
                task.name, task.gpu, task.objective);
  const std::vector<ProblemPtr> problems = mapped(task.problems, parse_problem);
  if (best.score && best.score->refusal.empty()) {
    text += score_details(*best.score);
  } else {
    for (size_t i = 0; i < problems.size(); ++i) text += formatted("  {}. {}\n", i + 1, problems[i]->label());
  }
  if (const gpu::Device* device = gpu::find_named_device(task.gpu)) {
    const auto limit = [&](const ProblemPtr& problem) {
      return formatted("{:.2f}", limit_us(*problem, *device));
    };
    text += formatted("At the hardware's limit they would take {} us.\n", join(problems, ", ", limit));
  }
  const std::string_view operation = problems.at(0)->operation().name;
  std::vector<std::string> notes = notes_on(operation);
  if (std::ranges::count(notes, "notes/hopper.md") == 0) notes.emplace_back("notes/hopper.md");
  return text +
         formatted(
             "The contract with the launcher, which names the kernels, is {}/launch.h. Read also {}.\n{}",
             operation, join(notes, ", "), kRules);
}

std::string shortened(std::string_view text, size_t limit) {
  if (text.size() <= limit) return std::string(text);
  return formatted("{}\n[{} more bytes are left out]\n", text.substr(0, limit), text.size() - limit);
}

}  // namespace tilehound::evolve
