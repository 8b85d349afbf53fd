#include "db/database.hpp"

#include <algorithm>
#include <chrono>
#include <cstdlib>
#include <set>
#include <tuple>

#include "base/error.hpp"
#include "base/files.hpp"
#include "ops/family.hpp"
#include "ops/fields.hpp"

namespace tilehound::db {
namespace {

// Times order the measurements, also after a merge. So each is later than the last, whatever the clock does.
constexpr double kTick = 1e-6;

double seconds_now() {
  return std::chrono::duration<double>(std::chrono::system_clock::now().time_since_epoch()).count();
}

// The id of the row with these values, which is added if there is none.
template <class... Values>
int64_t intern(Connection& sql, const char* select, const char* insert, const Values&... values) {
  if (const int64_t id = sql.integer(select, values...)) return id;
  sql.run(insert, values...);
  return sql.last_row_id();
}

constexpr const char* kSelectKey = "SELECT id FROM keys WHERE problem = ? AND gpu = ? AND objective = ?";

// 0 if nothing is stored under the key.
int64_t find_key(Connection& sql, const Key& key) {
  return sql.integer(kSelectKey, key.problem, key.gpu, key.objective);
}

Database::Contents contents_of(Connection& sql) {
  if (sql.integer("SELECT 1 FROM keys WHERE instr(gpu, ?) != 1", kReplayPrefix) != 0)
    return Database::Contents::kMeasured;
  return sql.integer("SELECT 1 FROM keys") != 0 ? Database::Contents::kReplayed : Database::Contents::kEmpty;
}

void require_same_kind(Connection& sql, bool replayed) {
  if (contents_of(sql) != (replayed ? Database::Contents::kMeasured : Database::Contents::kReplayed)) return;
  fail(Cause::kStorage, "{} holds {} results, which never mix with {} ones; name another database",
       sql.name(), replayed ? "measured" : "replayed", replayed ? "replayed" : "measured");
}

int64_t intern_key(Connection& sql, const Key& key) {
  return intern(sql, kSelectKey, "INSERT INTO keys VALUES (NULL, ?, ?, ?)", key.problem, key.gpu,
                key.objective);
}

int64_t intern_config(Connection& sql, const std::string& config, const std::string& source_hash) {
  return intern(sql, "SELECT id FROM configs WHERE config = ? AND source_hash = ?",
                "INSERT INTO configs VALUES (NULL, ?, ?)", config, source_hash);
}

int64_t intern_provenance(Connection& sql, const Provenance& provenance) {
  const Versions& versions = provenance.versions;
  return intern(sql,
                "SELECT id FROM provenances WHERE driver = ? AND compiler = ? AND vendor = ? AND command = ?",
                "INSERT INTO provenances VALUES (NULL, ?, ?, ?, ?)", versions.driver, versions.compiler,
                versions.vendor, provenance.command);
}

// Replacing lets a new tune repair a damaged image.
void write_cubin(Connection& sql, const jit::Cubin& cubin) {
  sql.run(
      "INSERT INTO cubins VALUES (?, ?) ON CONFLICT (hash) DO UPDATE SET image = excluded.image "
      "WHERE image != excluded.image",
      cubin.hash, Blob{cubin.image});
}

// Null if it is missing, or does not match its hash.
jit::CubinPtr sound_cubin(Connection& sql, const std::string& hash, const std::string& config = "") {
  Rows rows = sql.query("SELECT image FROM cubins WHERE hash = ?", hash);
  const jit::CubinPtr cubin = rows.next() ? jit::make_cubin(rows.text(0), config) : nullptr;
  return cubin && cubin->hash == hash ? cubin : nullptr;
}

jit::CubinPtr read_cubin(Connection& sql, const std::string& hash, const std::string& config = "") {
  if (jit::CubinPtr cubin = sound_cubin(sql, hash, config)) return cubin;
  fail(Cause::kStorage,
       "{} has a damaged or missing kernel, {}; `tilehound tune` repairs a database, and `db export` makes a "
       "pack again",
       sql.name(), hash);
}

void read_every_cubin(Connection& sql) {
  Rows hashes = sql.query("SELECT cubin_hash FROM winners UNION SELECT cubin_hash FROM general_kernels");
  while (hashes.next()) read_cubin(sql, hashes.text(0));
}

void drop_cubin_if_unused(Connection& sql, const std::string& hash) {
  sql.run("DELETE FROM cubins WHERE hash = ?1 AND NOT EXISTS (SELECT 1 FROM winners WHERE cubin_hash = ?1)",
          hash);
}

void write_winner(Connection& sql, const Winner& winner, const jit::Cubin& cubin, double stored_at) {
  const int64_t key = intern_key(sql, winner.key);
  write_cubin(sql, cubin);
  sql.run("INSERT OR REPLACE INTO winners VALUES (?, ?, ?, ?, ?, ?, ?, ?)", key,
          intern_config(sql, winner.config, winner.source_hash), intern_provenance(sql, winner.provenance),
          cubin.hash, winner.comparison.us, winner.comparison.noise, int64_t{winner.candidates}, stored_at);
  sql.run("DELETE FROM baselines WHERE key_id = ?", key);
  int64_t position = 0;
  for (const Baseline& baseline : winner.comparison.baselines) {
    sql.run("INSERT INTO baselines VALUES (?, ?, ?, ?, ?)", key, position++, baseline.name, baseline.us,
            baseline.recipe);
  }
}

std::optional<Winner> read_winner(Connection& sql, int64_t key) {
  Rows row = sql.query(
      "SELECT problem, gpu, objective, config, source_hash, cubin_hash, us, noise, driver, compiler, vendor, "
      "command, candidates FROM winners JOIN keys ON keys.id = key_id JOIN configs ON configs.id = config_id "
      "JOIN provenances ON provenances.id = provenance_id WHERE key_id = ?",
      key);
  if (!row.next()) return std::nullopt;
  Winner winner{.key = {row.text(0), row.text(1), row.text(2)},
                .config = row.text(3),
                .source_hash = row.text(4),
                .cubin_hash = row.text(5),
                .comparison = {.us = row.real(6), .noise = row.real(7)},
                .provenance = {{row.text(8), row.text(9), row.text(10)}, row.text(11)},
                .candidates = static_cast<int>(row.integer(12))};
  Rows baselines =
      sql.query("SELECT name, us, recipe FROM baselines WHERE key_id = ? ORDER BY position", key);
  while (baselines.next()) {
    winner.comparison.baselines.push_back({baselines.text(0), baselines.real(1), baselines.text(2)});
  }
  return winner;
}

std::vector<Winner> read_winners(Connection& sql, Rows keys) {
  std::vector<Winner> winners;
  while (keys.next()) {
    std::optional<Winner> winner = read_winner(sql, keys.integer(0));
    if (!winner) sql.fail_damaged("a winner is incomplete");
    winners.push_back(std::move(*winner));
  }
  return winners;
}

void replace_winner(Connection& sql, const Winner& winner, const jit::Cubin& cubin, double stored_at) {
  const std::optional<Winner> previous = read_winner(sql, find_key(sql, winner.key));
  write_winner(sql, winner, cubin, stored_at);
  if (previous) drop_cubin_if_unused(sql, previous->cubin_hash);
}

size_t merge_measurements(Connection& from, Connection& to, bool replayed) {
  Rows rows = from.query(
      "SELECT problem, gpu, objective, config, source_hash, driver, compiler, vendor, command, outcome, us, "
      "reason, stored_at FROM measurements JOIN keys ON keys.id = key_id "
      "JOIN configs ON configs.id = config_id JOIN provenances ON provenances.id = provenance_id");
  size_t added = 0;
  while (rows.next()) {
    if (is_replay(rows.text(1)) != replayed) continue;
    const int64_t key = intern_key(to, {rows.text(0), rows.text(1), rows.text(2)});
    const int64_t config = intern_config(to, rows.text(3), rows.text(4));
    const int64_t provenance =
        intern_provenance(to, {{rows.text(5), rows.text(6), rows.text(7)}, rows.text(8)});
    const std::string outcome = rows.text(9);
    const std::string reason = rows.text(11);
    const auto with_row = [&](const char* sql) {
      return to.integer(sql, key, config, provenance, outcome, rows.real(10), reason, rows.real(12));
    };
    if (with_row("SELECT id FROM measurements WHERE key_id = ? AND config_id = ? AND provenance_id = ? AND "
                 "outcome = ? AND us = ? AND reason = ? AND stored_at = ?") != 0) {
      continue;
    }
    with_row("INSERT INTO measurements VALUES (NULL, ?, ?, ?, ?, ?, ?, ?)");
    ++added;
  }
  return added;
}

double time_of_winner(Connection& sql, int64_t key) {
  Rows row = sql.query("SELECT stored_at FROM winners WHERE key_id = ?", key);
  return row.next() ? row.real(0) : 0;
}

// A later source may have put a wrong result right, so this counts before speed. Of a family from outside
// there is no telling which version is the later.
bool is_outdated(const Winner& winner) {
  return std::ranges::any_of(builtin_families(), [&](const Family* family) {
    return family->name == parse_record(winner.config).name && family->headers->hash != winner.source_hash;
  });
}

// The lesser is kept. The order is total, which is what makes merging independent of its own order.
auto precedence(const Winner& winner, double stored_at) {
  return std::tuple(is_outdated(winner), winner.comparison.us, -winner.candidates, -stored_at, winner.config,
                    winner.cubin_hash, winner.provenance.command, winner.comparison.noise);
}

size_t merge_winners(Connection& from, Connection& to, bool replayed) {
  size_t taken = 0;
  for (const Winner& offered : read_winners(from, from.query("SELECT key_id FROM winners"))) {
    if (is_replay(offered.key.gpu) != replayed) continue;
    const double stored_at = time_of_winner(from, find_key(from, offered.key));
    const int64_t key = find_key(to, offered.key);
    const std::optional<Winner> held = read_winner(to, key);
    if (held && precedence(*held, time_of_winner(to, key)) <= precedence(offered, stored_at)) continue;
    replace_winner(to, offered, *read_cubin(from, offered.cubin_hash), stored_at);
    ++taken;
  }
  return taken;
}

}  // namespace

template <class Body>
auto Database::read(const Body& body) const {
  const std::lock_guard lock(mutex_);
  const Transaction transaction(file_.connection, Transaction::Kind::kRead);
  return body(file_.connection);
}

template <class Body>
void Database::write(const Body& body) {
  if (access_ != Access::kWrite) fail(Cause::kStorage, "{} was opened only for reading", path_.string());
  const std::lock_guard lock(mutex_);
  Transaction transaction(file_.connection, Transaction::Kind::kWrite);
  body(file_.connection);
  transaction.commit();
}

Database::Database(const std::filesystem::path& path, Access access)
    : path_(path),
      access_(access),
      file_(access == Access::kWrite ? open_for_writing(path) : open_for_reading(path)) {}

Database::Database() : file_{database_in_memory()} {}

Database::Contents Database::contents() const { return read(contents_of); }

void Database::add_measurements(const Key& key, const Provenance& provenance,
                                const std::vector<Measurement>& batch) {
  if (batch.empty()) return;
  write([&](Connection& sql) {
    require_same_kind(sql, is_replay(key.gpu));
    const int64_t key_id = intern_key(sql, key);
    const int64_t provenance_id = intern_provenance(sql, provenance);
    Rows latest = sql.query("SELECT max(stored_at) FROM measurements WHERE key_id = ?", key_id);
    double time = std::max(seconds_now(), latest.next() ? latest.real(0) : 0);
    for (const auto& [config, source_hash, verdict] : batch) {
      sql.run("INSERT INTO measurements VALUES (NULL, ?, ?, ?, ?, ?, ?, ?)", key_id,
              intern_config(sql, config, source_hash), provenance_id, to_string(verdict.outcome), verdict.us,
              verdict.reason, time += kTick);
    }
  });
}

std::vector<Measurement> Database::measurements(const Key& key, const Versions& versions) const {
  return read([&](Connection& sql) {
    Rows rows = sql.query(
        "SELECT config, source_hash, outcome, us, reason FROM measurements "
        "JOIN configs ON configs.id = config_id JOIN provenances ON provenances.id = provenance_id "
        "WHERE key_id = ? AND driver = ? AND compiler = ? AND vendor = ? "
        "ORDER BY stored_at DESC, config, source_hash, outcome, us, reason",
        find_key(sql, key), versions.driver, versions.compiler, versions.vendor);
    std::vector<Measurement> found;
    std::set<std::pair<std::string, std::string>> seen;
    while (rows.next()) {
      if (!seen.emplace(rows.text(0), rows.text(1)).second) continue;
      found.push_back(
          {rows.text(0), rows.text(1), {parse_outcome(rows.text(2)), rows.real(3), rows.text(4)}});
    }
    std::ranges::reverse(found);
    return found;
  });
}

std::vector<std::pair<Key, Versions>> Database::measured_keys() const {
  return read([](Connection& sql) {
    Rows rows = sql.query(
        "SELECT problem, gpu, objective, driver, compiler, vendor FROM measurements "
        "JOIN keys ON keys.id = key_id JOIN provenances ON provenances.id = provenance_id "
        "GROUP BY 1, 2, 3, 4, 5, 6 ORDER BY 1, 2, 3, max(stored_at)");
    std::vector<std::pair<Key, Versions>> found;
    while (rows.next()) {
      found.push_back(
          {{rows.text(0), rows.text(1), rows.text(2)}, {rows.text(3), rows.text(4), rows.text(5)}});
    }
    return found;
  });
}

void Database::set_winner(const Winner& winner, const jit::Cubin& cubin) {
  write([&](Connection& sql) {
    require_same_kind(sql, is_replay(winner.key.gpu));
    replace_winner(sql, winner, cubin, seconds_now());
  });
}

void Database::remove_winner(const Key& key) {
  write([&](Connection& sql) {
    const int64_t key_id = find_key(sql, key);
    const std::optional<Winner> winner = read_winner(sql, key_id);
    if (!winner) return;
    sql.run("DELETE FROM baselines WHERE key_id = ?", key_id);
    sql.run("DELETE FROM winners WHERE key_id = ?", key_id);
    drop_cubin_if_unused(sql, winner->cubin_hash);
  });
}

Database::Merged Database::merge(const Database& other) {
  Merged merged;
  if (std::error_code error; std::filesystem::equivalent(other.path_, path_, error)) return merged;
  other.read([&](Connection& from) {
    const Contents offered = contents_of(from);
    if (offered == Contents::kEmpty) return;
    const bool replayed = offered == Contents::kReplayed;
    read_every_cubin(from);
    write([&](Connection& to) {
      require_same_kind(to, replayed);
      merged = {merge_measurements(from, to, replayed), merge_winners(from, to, replayed)};
    });
  });
  return merged;
}

std::optional<Winner> Database::winner(const Key& key) const {
  return read([&](Connection& sql) { return read_winner(sql, find_key(sql, key)); });
}

std::vector<Winner> Database::winners() const {
  return read([](Connection& sql) {
    return read_winners(sql, sql.query("SELECT key_id FROM winners ORDER BY key_id"));
  });
}

jit::CubinPtr Database::cubin(const Winner& winner) const {
  return read([&](Connection& sql) { return read_cubin(sql, winner.cubin_hash, winner.config); });
}

void Database::check_cubins() const { read(read_every_cubin); }

std::vector<Winner> Database::damaged_winners() const {
  return read([](Connection& sql) {
    std::vector<Winner> winners = read_winners(sql, sql.query("SELECT key_id FROM winners"));
    std::erase_if(winners,
                  [&](const Winner& winner) { return sound_cubin(sql, winner.cubin_hash) != nullptr; });
    return winners;
  });
}

Snapshot Database::snapshot(const std::string& gpu) const {
  return read([&](Connection& sql) {
    Snapshot snapshot;
    const auto load = [&](const std::string& hash, const std::string& config) {
      jit::CubinPtr& cubin = snapshot.cubins[hash];
      if (!cubin) cubin = read_cubin(sql, hash, config);
      return cubin;
    };
    snapshot.winners = read_winners(
        sql, sql.query("SELECT id FROM winners JOIN keys ON id = key_id WHERE gpu = ? ORDER BY objective, id",
                       gpu));
    for (const Winner& winner : snapshot.winners) load(winner.cubin_hash, winner.config);

    Rows rows = sql.query(
        "SELECT problem, objective, config, cubin_hash FROM general_kernels JOIN keys ON id = key_id "
        "WHERE gpu = ? ORDER BY id",
        gpu);
    while (rows.next())
      snapshot.general.push_back(
          {{rows.text(0), gpu, rows.text(1)}, rows.text(2), load(rows.text(3), rows.text(2))});

    Rows others = sql.query("SELECT DISTINCT gpu FROM winners JOIN keys ON id = key_id WHERE gpu != ?", gpu);
    while (others.next()) snapshot.other_gpus.push_back(others.text(0));
    return snapshot;
  });
}

void Database::export_pack(const std::filesystem::path& path, const std::vector<Winner>& winners,
                           const std::vector<GeneralKernel>& general) const {
  if (std::error_code error; std::filesystem::equivalent(path, path_, error)) {
    fail(Cause::kBadInput, "{} is the database being exported; name another file for the pack",
         path.string());
  }
  Connection pack = new_pack(path);
  Transaction transaction(pack, Transaction::Kind::kWrite);
  for (Winner winner : winners) {
    if (winner.key.objective != winners.front().key.objective) {
      fail(Cause::kBadInput, "a pack holds one objective, but these winners have {} and {}; choose one",
           winners.front().key.objective, winner.key.objective);
    }
    if (is_replay(winner.key.gpu))
      fail(Cause::kBadInput, "a pack cannot hold a replayed winner, which has no kernel");
    winner.provenance.command.clear();
    write_winner(pack, winner, *cubin(winner), /*stored_at=*/0);
  }
  for (const GeneralKernel& kernel : general) {
    write_cubin(pack, *kernel.cubin);
    pack.run("INSERT OR REPLACE INTO general_kernels VALUES (?, ?, ?)", intern_key(pack, kernel.key),
             kernel.config, kernel.cubin->hash);
  }
  transaction.commit();
  write_file_atomically(path, pack.image());
}

std::optional<std::filesystem::path> environment_path() {
  const char* path = std::getenv("TILEHOUND_DB");
  if (path == nullptr || *path == '\0') return std::nullopt;
  return path;
}

std::filesystem::path default_path() {
  if (const auto path = environment_path()) return *path;
  return cache_folder() / "tilehound.db";
}

}  // namespace tilehound::db
