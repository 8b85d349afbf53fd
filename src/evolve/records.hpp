// What a workspace keeps and a batch carries, and their JSON.
#pragma once

#include <cstdint>
#include <nlohmann/json.hpp>
#include <optional>
#include <string>
#include <vector>

#include "ops/family.hpp"

namespace tilehound::evolve {

using Json = nlohmann::ordered_json;

// Fixed when the workspace is made.
struct Task {
  std::string name;                   // Of the family.
  std::string origin;                 // Where the first version came from.
  std::string objective;              // to_string(Objective)
  std::string gpu;                    // To compile for where there is none.
  std::vector<std::string> problems;  // Problem::text()
  std::vector<std::string> held_out;  // No tool shows these.
  int candidates = 32;                // For each problem, when a version's knobs are tuned.
  double least_gain = 0.005;
  std::vector<std::string> notes;  // The user's folders. They alone may change.
};

// A gain is the other's time over this one's, from interleaved samples.
struct Timing {
  std::string problem;
  std::vector<std::string> settings;  // Of the fastest configs, the fastest first.
  double us = 0;
  double gain = 1;        // Over the best version.
  double total_gain = 1;  // Over the first version.
  double noise = 0;       // The standard error of `gain`.
  double speedup = 0;     // Over the best baseline; 0 without one.

  bool operator==(const Timing&) const = default;
};

struct Score {
  int rival = 0;        // The try that was the best version.
  std::string refusal;  // Why it earns nothing. If there is one, there are no timings.
  std::string gpu;
  std::string software;
  std::vector<Timing> timings;
  std::vector<std::string> remarks;
  // Over all problems, as in Timing. The means are geometric.
  double gain = 0;
  double total_gain = 0;
  double noise = 0;
  double speedup = 0;

  bool operator==(const Score&) const = default;
};

struct Try {
  int id = 0;      // The first version is try 0.
  int parent = 0;  // The try that it was edited from.
  std::string note;
  std::string author;
  int64_t time = 0;  // Seconds since 1970.
  FamilyFiles files;
  std::optional<Score> score;  // Nothing while it waits for a GPU.
  std::optional<int> version;
  std::optional<int> profiled_problem;
  std::string profile;  // Empty while that waits for a GPU.

  bool missing = false;  // Not stored. It holds the place of a try whose record is gone.
};

// A version against the first one, on the held-out problems.
struct Exam {
  std::optional<int> examinee;  // A try. Nothing stands for the best one of the batch.
  std::optional<Score> score;
};

// All that scoring needs. It returns as the same file, with the scores filled in.
struct Batch {
  Task task;
  int best = 0;
  std::vector<Try> tries;  // By id: the first version, the best, and those with something to measure.
  std::optional<Exam> exam;
};

// What the built-in agent's run has spent.
struct RunState {
  int first_try = 0;
  int64_t tokens = 0;
  double seconds = 0;
  std::string spent_budget;  // "tries", "tokens" or "time"; empty until the run has ended on one.
};

// Right, and faster than the best version beyond the noise.
bool is_gain(const Score& score, const Task& task);

// Of the tries that beat the batch's best version, the one that did so by most. Null if none did.
const Try* winner_of(const Batch& batch);

// For Task, Try, Score, Batch and RunState. Reading throws Cause::kBadInput, and names the file.
template <class Record>
void write_record(const std::filesystem::path& path, const Record& record);
template <class Record>
Record read_record(const std::filesystem::path& path);

// Discarded if it is not JSON, or is nested so deep that copying it could overflow the stack.
Json parse_untrusted(std::string_view text);

inline Json chat_message(const char* role, std::string_view content) {
  return {{"role", role}, {"content", content}};
}

// Bytes that are not UTF-8 are replaced.
std::string json_text(const Json& json, int indent = -1);

}  // namespace tilehound::evolve
