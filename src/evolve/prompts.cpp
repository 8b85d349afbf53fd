#include "evolve/prompts.hpp"

#include <algorithm>

#include "base/format.hpp"
#include "evolve/digest.hpp"
#include "evolve/edits.hpp"

namespace tilehound::evolve {

const std::string_view kToolsPrompt =
    "You are a GPU engineer who makes a CUDA kernel faster, one change at a time, using only your tools. "
    "Read the source and the notes, form a hypothesis about what limits the kernel, edit, compile, and score "
    "with a note that says what you changed and why. Learn from each result and go on; you will be stopped "
    "when the budget is spent.";

const std::string_view kSingleReplyPrompt =
    "You are a GPU engineer who makes a CUDA kernel faster. Reply with one line that says what you change "
    "and why, and then with edits in exactly this form:\n\n"
    "kernel.cuh\n<<<<<<< SEARCH\nlines copied exactly from the file, which occur once\n=======\n"
    "the lines that replace them\n>>>>>>> REPLACE\n\n"
    "Or give the whole new source of the first file, in one block of code.";

namespace {

constexpr size_t kTriesBriefed = 12;
constexpr size_t kContrastedOfEachKind = 2;
constexpr size_t kSourceInExample = 256 << 10;

// Each with what it changed, so that a model can see what the faster ones have in common.
std::string contrast(const Workspace& workspace, size_t bytes) {
  std::vector<const Try*> timed;
  for (const Try& tried : workspace.tries()) {
    if (tried.id > 0 && tried.score && tried.score->refusal.empty()) timed.push_back(&tried);
  }
  std::ranges::stable_sort(timed, std::greater{}, [](const Try* tried) { return tried->score->gain; });
  if (timed.size() > 2 * kContrastedOfEachKind)
    timed.erase(timed.begin() + kContrastedOfEachKind, timed.end() - kContrastedOfEachKind);
  if (timed.empty()) return "";
  std::string text =
      "\nCompare these changes, from the fastest to the slowest, and work out what made the difference.\n";
  for (const Try* tried : timed) {
    text += try_headline(*tried, workspace.task()) +
            shortened(difference(workspace.files_or_first(tried->score->rival), tried->files),
                      bytes / timed.size());
  }
  return text;
}

}  // namespace

std::string briefing(const Workspace& workspace, size_t bytes) {
  std::string text =
      shortened(task_digest(workspace.task(), workspace.best()), bytes / 2) + "\n" +
      shortened(lineage_digest(workspace, std::clamp<size_t>(bytes / 1500, 2, kTriesBriefed)), bytes / 4);
  const Try& last = workspace.tries().back();
  if (!last.missing && last.score && !last.score->refusal.empty()) {
    text += formatted("\nWhy try {} was refused:\n{}\n", last.id, shortened(last.score->refusal, bytes / 8));
  }
  return text + contrast(workspace, bytes - std::min(bytes, text.size()));
}

std::string source_listing(const FamilyFiles& files, size_t bytes) {
  const Json manifest = parse_untrusted(files.at(std::string(kManifestName)));
  std::vector<std::pair<std::string, std::string>> ordered(files.begin(), files.end());
  std::ranges::stable_sort(ordered, {}, [&](const auto& file) {
    const bool is_source = manifest.is_object() && manifest.value("source", Json()) == file.first;
    return std::pair(!is_source, file.first.find('/') != std::string::npos);
  });
  std::string text;
  std::vector<std::string> left_out;
  for (const auto& [path, source] : ordered) {
    if (text.empty() || text.size() + source.size() <= bytes) {
      text += formatted("\n{}\n```\n{}```\n", path, shortened(source, bytes));
    } else {
      left_out.push_back(path);
    }
  }
  return left_out.empty() ? text : formatted("{}\nNot shown: {}\n", text, join(left_out, ", "));
}

std::string training_examples(const Workspace& workspace) {
  std::string lines;
  for (const Try& tried : workspace.tries()) {
    const Try& parent = workspace.tries()[tried.parent];
    if (tried.missing || parent.missing || !tried.score || tried.files == parent.files) continue;
    const std::string request =
        task_digest(workspace.task(), parent) + source_listing(parent.files, kSourceInExample);
    const std::string reply =
        formatted("{}\n\n{}", tried.note, to_string(edits_between(parent.files, tried.files)));
    lines +=
        json_text({{"format", 1},
                   {"prompt",
                    Json::array({chat_message("system", kSingleReplyPrompt), chat_message("user", request)})},
                   {"completion", Json::array({chat_message("assistant", reply)})},
                   {"label", is_gain(*tried.score, workspace.task())},
                   {"try", tried.id},
                   {"parent", tried.parent},
                   {"standing", standing_of(tried, workspace.task())},
                   {"gain", tried.score->gain},
                   {"total_gain", tried.score->total_gain},
                   {"reason", tried.score->refusal},
                   {"author", tried.author}}) +
        "\n";
  }
  return lines;
}

}  // namespace tilehound::evolve
