#include "db/database.hpp"

#include <cstdlib>
#include <ctime>
#include <mutex>

#include "base/error.hpp"
#include "base/files.hpp"
#include "db/file.hpp"

namespace tilehound::db {
namespace {

int64_t seconds_now() { return std::time(nullptr); }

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

jit::CubinPtr read_cubin(Connection& sql, const std::string& hash) {
  Rows rows = sql.query("SELECT image FROM cubins WHERE hash = ?", hash);
  if (!rows.next()) fail(Cause::kStorage, "{} has no kernel {}; tune again", sql.name(), hash);
  jit::CubinPtr cubin = jit::make_cubin(rows.text(0));
  if (cubin->hash != hash) sql.fail_damaged(formatted("kernel {} does not match its hash", hash));
  return cubin;
}

void write_winner(Connection& sql, const Winner& winner, const jit::Cubin& cubin) {
  const int64_t key = intern_key(sql, winner.key);
  write_cubin(sql, cubin);
  sql.run("INSERT OR REPLACE INTO winners VALUES (?, ?, ?, ?, ?, ?, ?, ?)", key,
          intern_config(sql, winner.config, winner.source_hash), intern_provenance(sql, winner.provenance),
          cubin.hash, winner.comparison.us, winner.comparison.noise, int64_t{winner.candidates},
          seconds_now());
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

}  // namespace

struct Database::State {
  std::filesystem::path path;
  Access access;
  File file;
  std::mutex mutex;

  template <class Body>
  auto read(const Body& body) {
    const std::lock_guard lock(mutex);
    const Transaction transaction(file.connection, Transaction::Kind::kRead);
    return body(file.connection);
  }

  template <class Body>
  void write(const Body& body) {
    if (access != Access::kWrite) fail(Cause::kStorage, "{} was opened only for reading", path.string());
    const std::lock_guard lock(mutex);
    Transaction transaction(file.connection, Transaction::Kind::kWrite);
    body(file.connection);
    transaction.commit();
  }
};

Database::Database(const std::filesystem::path& path, Access access)
    : state_(new State{path, access,
                       access == Access::kWrite ? open_for_writing(path) : open_for_reading(path)}) {}

Database::~Database() = default;

bool Database::is_pack() const { return state_->file.pack; }

void Database::add_measurements(const Key& key, const Provenance& provenance,
                                const std::vector<Measurement>& batch) {
  if (batch.empty()) return;
  state_->write([&](Connection& sql) {
    const int64_t key_id = intern_key(sql, key);
    const int64_t provenance_id = intern_provenance(sql, provenance);
    for (const auto& [config, source_hash, verdict] : batch) {
      sql.run("INSERT INTO measurements VALUES (NULL, ?, ?, ?, ?, ?, ?, ?)", key_id,
              intern_config(sql, config, source_hash), provenance_id, to_string(verdict.outcome), verdict.us,
              verdict.reason, seconds_now());
    }
  });
}

std::vector<Measurement> Database::measurements(const Key& key, const Versions& versions) const {
  return state_->read([&](Connection& sql) {
    // Beside max(), SQLite takes the other columns from the row that has the maximum.
    Rows rows = sql.query(
        "SELECT config, source_hash, outcome, us, reason, max(measurements.id) AS latest FROM measurements "
        "JOIN configs ON configs.id = config_id JOIN provenances ON provenances.id = provenance_id "
        "WHERE key_id = ? AND driver = ? AND compiler = ? AND vendor = ? GROUP BY config_id ORDER BY latest",
        find_key(sql, key), versions.driver, versions.compiler, versions.vendor);
    std::vector<Measurement> found;
    while (rows.next()) {
      found.push_back(
          {rows.text(0), rows.text(1), {parse_outcome(rows.text(2)), rows.real(3), rows.text(4)}});
    }
    return found;
  });
}

void Database::set_winner(const Winner& winner, const jit::Cubin& cubin) {
  state_->write([&](Connection& sql) {
    const std::optional<Winner> previous = read_winner(sql, find_key(sql, winner.key));
    write_winner(sql, winner, cubin);
    if (previous) {
      sql.run(
          "DELETE FROM cubins WHERE hash = ?1 AND NOT EXISTS (SELECT 1 FROM winners WHERE cubin_hash = ?1)",
          previous->cubin_hash);
    }
  });
}

std::optional<Winner> Database::winner(const Key& key) const {
  return state_->read([&](Connection& sql) { return read_winner(sql, find_key(sql, key)); });
}

std::vector<Winner> Database::winners() const {
  return state_->read([](Connection& sql) {
    return read_winners(sql, sql.query("SELECT key_id FROM winners ORDER BY key_id"));
  });
}

jit::CubinPtr Database::cubin(const std::string& hash) const {
  return state_->read([&](Connection& sql) { return read_cubin(sql, hash); });
}

Snapshot Database::snapshot(const std::string& gpu) const {
  return state_->read([&](Connection& sql) {
    Snapshot snapshot;
    const auto load = [&](const std::string& hash) {
      jit::CubinPtr& cubin = snapshot.cubins[hash];
      if (!cubin) cubin = read_cubin(sql, hash);
      return cubin;
    };
    snapshot.winners = read_winners(
        sql, sql.query("SELECT id FROM winners JOIN keys ON id = key_id WHERE gpu = ? ORDER BY id", gpu));
    for (const Winner& winner : snapshot.winners) load(winner.cubin_hash);

    Rows rows = sql.query(
        "SELECT problem, objective, config, cubin_hash FROM general_kernels JOIN keys ON id = key_id "
        "WHERE gpu = ? ORDER BY id",
        gpu);
    while (rows.next())
      snapshot.general.push_back({{rows.text(0), gpu, rows.text(1)}, rows.text(2), load(rows.text(3))});

    Rows others = sql.query("SELECT DISTINCT gpu FROM winners JOIN keys ON id = key_id WHERE gpu != ?", gpu);
    while (others.next()) snapshot.other_gpus.push_back(others.text(0));
    return snapshot;
  });
}

void Database::export_pack(const std::filesystem::path& path, const std::vector<Winner>& winners,
                           const std::vector<GeneralKernel>& general) const {
  if (std::error_code error; std::filesystem::equivalent(path, state_->path, error)) {
    fail(Cause::kBadInput, "{} is the database being exported; name another file for the pack",
         path.string());
  }
  Connection pack = new_pack(path);
  Transaction transaction(pack, Transaction::Kind::kWrite);
  for (const Winner& winner : winners) {
    if (winner.key.objective != winners.front().key.objective) {
      fail(Cause::kBadInput, "a pack holds one objective, but these winners have {} and {}; choose one",
           winners.front().key.objective, winner.key.objective);
    }
    write_winner(pack, winner, *cubin(winner.cubin_hash));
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
