#include "evolve/records.hpp"

#include <algorithm>

#include "base/error.hpp"
#include "base/files.hpp"

namespace tilehound::evolve {
namespace {

constexpr int kRecordFormat = 1;
constexpr double kStandardErrors = 3;

// Each record names its fields once, for both directions.
#define TILEHOUND_FIELD(name) visit(#name, record.name);
#define TILEHOUND_RECORD(Type, ...)                                         \
  template <class Visit>                                                    \
  void for_each_field(Type& record, const Visit& visit) {                   \
    NLOHMANN_JSON_EXPAND(NLOHMANN_JSON_PASTE(TILEHOUND_FIELD, __VA_ARGS__)) \
  }
TILEHOUND_RECORD(Task, name, origin, objective, gpu, problems, held_out, candidates, least_gain, notes)
TILEHOUND_RECORD(Timing, problem, settings, us, gain, total_gain, noise, speedup)
TILEHOUND_RECORD(Score, rival, refusal, gpu, software, gain, total_gain, noise, speedup, timings, remarks)
TILEHOUND_RECORD(Try, id, parent, note, author, time, version, score, profiled_problem, profile, files)
TILEHOUND_RECORD(Exam, examinee, score)
TILEHOUND_RECORD(Batch, task, best, exam, tries)
TILEHOUND_RECORD(RunState, first_try, tokens, seconds, spent_budget)
#undef TILEHOUND_RECORD
#undef TILEHOUND_FIELD

template <class Value>
constexpr bool kIsRecord = requires(Value value) {
  for_each_field(value, 0);
};

template <class Value>
Json encode(Value& value) {
  if constexpr (kIsRecord<Value>) {
    Json object;
    for_each_field(value, [&](const char* name, auto& field) { object[name] = encode(field); });
    return object;
  } else if constexpr (requires { value.has_value(); }) {
    return value ? encode(*value) : Json();
  } else if constexpr (requires { value.emplace_back(); }) {
    Json array = Json::array();
    for (auto& element : value) array.push_back(encode(element));
    return array;
  } else {
    return value;
  }
}

template <class Value>
void decode(const Json& json, Value& value) {
  if constexpr (kIsRecord<Value>) {
    for_each_field(value, [&](const char* name, auto& field) { decode(json.at(name), field); });
  } else if constexpr (requires { value.has_value(); }) {
    if (!json.is_null()) decode(json, value.emplace());
  } else if constexpr (requires { value.emplace_back(); }) {
    for (const Json& element : json) decode(element, value.emplace_back());
  } else {
    json.get_to(value);
  }
}

}  // namespace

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
  Record copy = record;
  Json json{{"format", kRecordFormat}};
  json.update(encode(copy));
  write_file_atomically(path, json_text(json, 1) + "\n");
}

template <class Record>
Record read_record(const std::filesystem::path& path) try {
  const Json json = Json::parse(read_file(path));
  if (json.at("format") != kRecordFormat) {
    fail(Cause::kBadInput, "{} has format {}; this version of tilehound reads {}", path.string(),
         json["format"].dump(), kRecordFormat);
  }
  Record record;
  decode(json, record);
  return record;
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
