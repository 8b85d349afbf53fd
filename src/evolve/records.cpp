#include "evolve/records.hpp"

#include <algorithm>

#include "base/error.hpp"
#include "base/files.hpp"

template <class Value>
struct nlohmann::adl_serializer<std::optional<Value>> {
  static void to_json(ordered_json& json, const std::optional<Value>& value) {
    json = value ? ordered_json(*value) : ordered_json();
  }
  static void from_json(const ordered_json& json, std::optional<Value>& value) {
    if (!json.is_null()) value = json.get<Value>();
  }
};

namespace tilehound::evolve {
namespace {

constexpr int kRecordFormat = 1;
constexpr double kStandardErrors = 3;

}  // namespace

// As NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE, which does not take the ordered kind of JSON.
#define TILEHOUND_RECORD(Type, ...)                                            \
  void to_json(Json& nlohmann_json_j, const Type& nlohmann_json_t) {           \
    NLOHMANN_JSON_EXPAND(NLOHMANN_JSON_PASTE(NLOHMANN_JSON_TO, __VA_ARGS__))   \
  }                                                                            \
  void from_json(const Json& nlohmann_json_j, Type& nlohmann_json_t) {         \
    NLOHMANN_JSON_EXPAND(NLOHMANN_JSON_PASTE(NLOHMANN_JSON_FROM, __VA_ARGS__)) \
  }
TILEHOUND_RECORD(Task, name, origin, objective, gpu, problems, held_out, candidates, least_gain, notes)
TILEHOUND_RECORD(Timing, problem, settings, us, gain, total_gain, noise, speedup)
TILEHOUND_RECORD(Score, rival, refusal, gpu, software, gain, total_gain, noise, speedup, timings, remarks)
TILEHOUND_RECORD(Try, id, parent, note, author, time, version, score, profiled_problem, profile, files)
TILEHOUND_RECORD(Exam, examinee, score)
TILEHOUND_RECORD(Batch, task, best, exam, tries)
TILEHOUND_RECORD(RunState, first_try, tokens, seconds, spent_budget)
#undef TILEHOUND_RECORD

bool is_gain(const Score& score, const Task& task) {
  return score.refusal.empty() && score.gain > 1 + std::max(task.least_gain, kStandardErrors * score.noise);
}

const Try* winner_of(const Batch& batch) {
  const Try* winner = nullptr;
  for (const Try& tried : batch.tries) {
    if (tried.version || !tried.score || tried.score->rival != batch.best) continue;
    if (is_gain(*tried.score, batch.task) && (winner == nullptr || tried.score->gain > winner->score->gain)) {
      winner = &tried;
    }
  }
  return winner;
}

template <class Record>
void write_record(const std::filesystem::path& path, const Record& record) {
  Json json{{"format", kRecordFormat}};
  json.update(Json(record));
  write_file_atomically(path, json_text(json, 1) + "\n");
}

template <class Record>
Record read_record(const std::filesystem::path& path) try {
  const Json json = Json::parse(read_file(path));
  if (json.at("format") != kRecordFormat) {
    fail(Cause::kBadInput, "{} has format {}; this version of tilehound reads {}", path.string(),
         json["format"].dump(), kRecordFormat);
  }
  return json.get<Record>();
} catch (const Json::exception& error) {
  fail(Cause::kBadInput, "{} is damaged, or another kind of file: {}", path.string(), error.what());
}

template void write_record(const std::filesystem::path&, const Task&);
template void write_record(const std::filesystem::path&, const Try&);
template void write_record(const std::filesystem::path&, const Score&);
template void write_record(const std::filesystem::path&, const Batch&);
template void write_record(const std::filesystem::path&, const RunState&);
template RunState read_record(const std::filesystem::path&);
template Task read_record(const std::filesystem::path&);
template Try read_record(const std::filesystem::path&);
template Score read_record(const std::filesystem::path&);
template Batch read_record(const std::filesystem::path&);

Json parse_untrusted(std::string_view text) {
  constexpr int kDeepest = 64;
  bool too_deep = false;
  const auto keep = [&](int depth, Json::parse_event_t /*event*/, Json& /*value*/) {
    too_deep = too_deep || depth > kDeepest;
    return !too_deep;
  };
  Json parsed = Json::parse(text, keep, /*allow_exceptions=*/false);
  return too_deep ? Json(Json::value_t::discarded) : parsed;
}

std::string json_text(const Json& json, int indent) {
  return json.dump(indent, ' ', false, Json::error_handler_t::replace);
}

}  // namespace tilehound::evolve
