#include "search/table.hpp"

#include <zlib.h>

#include <algorithm>
#include <fstream>
#include <map>
#include <nlohmann/json.hpp>

#include "base/error.hpp"
#include "base/files.hpp"
#include "db/database.hpp"
#include "ops/family_set.hpp"
#include "search/history.hpp"
#include "sources/input.hpp"

namespace tilehound::search {
namespace {

constexpr int kTableFormat = 1;

bool is_time(double us) { return us == 0 || (us >= 1e-4 && us <= 1e10); }

class TableBuilder {
 public:
  // Null if this program cannot describe it.
  Sheet* sheet(const db::Key& key) {
    const auto [place, is_new] = places_.try_emplace({key.problem, key.gpu, key.objective});
    const auto device = is_new ? gpu::device_called(key.gpu) : std::nullopt;
    if (is_new && !device) {
      note_skip(
          db::is_replay(key.gpu)
              ? "they are replayed, not measured"
              : formatted("the GPU \"{}\" is neither this machine's nor one that --gpu knows", key.gpu));
    }
    if (device) {
      try {
        table_.sheets.push_back({parse_problem(key.problem), {*device, parse_objective(key.objective)}});
        place->second = table_.sheets.size() - 1;
      } catch (const Error& error) {  // It may be of a newer tilehound.
        note_skip(formatted("{}: {}", key.problem, error.what()));
      }
    }
    return place->second ? &table_.sheets[*place->second] : nullptr;
  }

  const std::optional<Config>& config(const std::string& text) {
    const auto [place, is_new] = configs_.try_emplace(text);
    if (is_new) place->second = known_config(text);
    return place->second;
  }

  // A later timing of a config replaces an earlier one.
  void add(Sheet* sheet, const std::string& text, Timing timing) {
    if (!is_time(timing.us) || !is_time(timing.fresh_us))
      fail(Cause::kBadInput, "{} has an absurd time", text);
    const std::optional<Config>& known = config(text);
    if (sheet == nullptr || !known || !sheet->problem->cannot_implement(sheet->target, *known).empty()) {
      note_skip(formatted("{} is no config that this tilehound has for its problem", text));
      ++table_.skipped;
      return;
    }
    timing.config = *known;
    const auto earlier = std::ranges::find(sheet->timings, timing.config, &Timing::config);
    (earlier == sheet->timings.end() ? sheet->timings.emplace_back() : *earlier) = std::move(timing);
  }

  Table finish() { return std::move(table_); }

 private:
  void note_skip(std::string reason) {
    if (table_.why_skipped.empty()) table_.why_skipped = std::move(reason);
  }

  Table table_;
  std::map<std::tuple<std::string, std::string, std::string>, std::optional<size_t>> places_;
  std::map<std::string, std::optional<Config>> configs_;
};

void read_database(const std::filesystem::path& path, TableBuilder& builder) {
  const db::Database database(path, db::Database::Access::kRead);
  for (const auto& [key, versions] : database.measured_keys()) {
    for (const db::Measurement& stored : database.measurements(key, versions)) {
      builder.add(builder.sheet(key), stored.config, {.us = stored.verdict.us});
    }
  }
}

db::Key key_of(const nlohmann::json& object) {
  return {object.at("problem"), object.at("gpu"), object.at("objective")};
}

void read_listing(const nlohmann::json& rows, TableBuilder& builder) {
  for (const auto& row : rows) {
    const double us = row.at("outcome") == "timed" ? row.at("us").get<double>() : 0;
    builder.add(builder.sheet(key_of(row)), row.at("config"), {.us = us});
  }
}

void read_sheets(const nlohmann::json& stored, TableBuilder& builder) {
  if (const int format = stored.at("format"); format != kTableFormat) {
    fail(Cause::kBadInput, "its format is {}, and this tilehound reads {}", format, kTableFormat);
  }
  const std::vector<std::string> configs = stored.at("configs");
  const auto config_at = [&](size_t place) -> const std::string& {
    if (place >= configs.size())
      fail(Cause::kBadInput, "it names config {}, and has {}", place, configs.size());
    return configs[place];
  };
  for (const auto& each : stored.at("sheets")) {
    Sheet* sheet = builder.sheet(key_of(each));
    for (const auto& timing : each.at("timings")) {
      const auto origin = static_cast<Origin>(timing.at(3).get<std::string>().at(0));
      builder.add(sheet, config_at(timing.at(0)),
                  {.us = timing.at(1), .fresh_us = timing.at(2), .origin = origin});
    }
    if (sheet == nullptr) continue;
    sheet->stock_us = each.value("stock_us", 0.0);
    if (!is_time(sheet->stock_us))
      fail(Cause::kBadInput, "{} has an absurd stock_us", sheet->problem->text());
    if (!each.contains("winner")) continue;
    const std::optional<Config>& winner = builder.config(config_at(each.at("winner")));
    if (winner && sheet->find(*winner) != nullptr) sheet->winner = winner;
  }
}

bool is_database(const std::filesystem::path& path) {
  std::string start(6, ' ');
  std::ifstream(path).read(start.data(), std::ssize(start));
  return start == "SQLite";
}

std::string gzipped(std::string text) {
  constexpr int kGzipWindow = 16 + MAX_WBITS;
  z_stream stream{};
  if (deflateInit2(&stream, Z_DEFAULT_COMPRESSION, Z_DEFLATED, kGzipWindow, MAX_MEM_LEVEL,
                   Z_DEFAULT_STRATEGY) != Z_OK) {
    fail(Cause::kStorage, "zlib has no memory to compress a table");
  }
  std::string bytes(deflateBound(&stream, text.size()), '\0');
  stream.next_in = reinterpret_cast<Bytef*>(text.data());
  stream.avail_in = text.size();
  stream.next_out = reinterpret_cast<Bytef*>(bytes.data());
  stream.avail_out = bytes.size();
  const int status = deflate(&stream, Z_FINISH);
  bytes.resize(stream.total_out);
  deflateEnd(&stream);
  if (status != Z_STREAM_END || bytes.size() < 2) fail(Cause::kStorage, "the table is too large to compress");
  return bytes;
}

std::string json_text(const std::string& text) { return nlohmann::json(text).dump(); }

}  // namespace

const Timing* Sheet::find(const Config& config) const {
  const auto found = std::ranges::find(timings, config, &Timing::config);
  return found == timings.end() ? nullptr : &*found;
}

bool Sheet::has_time_of(const Config& config) const {
  const Timing* timing = find(config);
  return timing != nullptr && timing->us > 0;
}

double Sheet::best_us() const {
  if (winner) return find(*winner)->truest_us();
  double best = 0;
  for (const Timing& timing : timings) {
    if (timing.us > 0 && (best == 0 || timing.us < best)) best = timing.us;
  }
  return best;
}

Table read_table(const std::filesystem::path& path) {
  TableBuilder builder;
  if (is_database(path)) {
    read_database(path, builder);
    return builder.finish();
  }
  try {
    const auto stored = nlohmann::json::parse(sources::read_text(path));
    (stored.is_array() ? read_listing : read_sheets)(stored, builder);
  } catch (const std::exception& error) {
    fail(Cause::kBadInput,
         "{}: {}; expected a database, a table, or what `db list --measurements --json` prints",
         path.string(), error.what());
  }
  return builder.finish();
}

void write_table(const std::filesystem::path& path, const Table& table) {
  std::map<std::pair<const Family*, std::vector<int>>, size_t> numbers;
  std::vector<std::string> configs;
  const auto number = [&](const Config& config) {
    const auto [place, is_new] = numbers.try_emplace({config.family, config.values}, configs.size());
    if (is_new) configs.push_back(json_text(to_string(config)));
    return place->second;
  };

  std::vector<std::string> sheets;
  for (const Sheet& sheet : table.sheets) {
    const std::string timings = join(sheet.timings, ",", [&](const Timing& each) {
      return formatted("[{},{:.5g},{:.5g},\"{}\"]", number(each.config), each.us, each.fresh_us,
                       static_cast<char>(each.origin));
    });
    sheets.push_back(formatted(
        R"({{"problem":{},"gpu":{},"objective":{},{}{}"timings":[{}]}})", json_text(sheet.problem->text()),
        json_text(sheet.target.device.name), json_text(to_string(sheet.target.objective)),
        sheet.winner ? formatted("\"winner\":{},", number(*sheet.winner)) : "",
        sheet.stock_us > 0 ? formatted("\"stock_us\":{:.5g},", sheet.stock_us) : "", timings));
  }
  write_file_atomically(path, gzipped(formatted("{{\"format\":{},\"configs\":[\n{}],\"sheets\":[\n{}]}}\n",
                                                kTableFormat, join(configs, ",\n"), join(sheets, ",\n"))));
}

}  // namespace tilehound::search
