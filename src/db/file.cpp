#include "db/file.hpp"

#include <sys/vfs.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <thread>

#include "base/error.hpp"

namespace tilehound::db {
namespace {

namespace fs = std::filesystem;

constexpr int64_t kDatabaseId = 0x54486462;  // "THdb"
constexpr int64_t kPackId = 0x5448706B;      // "THpk"
constexpr int64_t kFormat = 1;

// Times are in seconds since 1970, and may have a fraction.
constexpr const char* kSchema = R"(
CREATE TABLE keys (
  id INTEGER PRIMARY KEY, problem TEXT NOT NULL, gpu TEXT NOT NULL, objective TEXT NOT NULL,
  UNIQUE (problem, gpu, objective));
CREATE TABLE configs (
  id INTEGER PRIMARY KEY, config TEXT NOT NULL, source_hash TEXT NOT NULL,
  UNIQUE (config, source_hash));
CREATE TABLE provenances (
  id INTEGER PRIMARY KEY, driver TEXT NOT NULL, compiler TEXT NOT NULL, vendor TEXT NOT NULL,
  command TEXT NOT NULL,
  UNIQUE (driver, compiler, vendor, command));
CREATE TABLE measurements (
  id INTEGER PRIMARY KEY, key_id INTEGER NOT NULL REFERENCES keys,
  config_id INTEGER NOT NULL REFERENCES configs, provenance_id INTEGER NOT NULL REFERENCES provenances,
  outcome TEXT NOT NULL, us REAL NOT NULL, reason TEXT NOT NULL, stored_at INTEGER NOT NULL);
CREATE INDEX measurements_by_key ON measurements (key_id);
CREATE TABLE cubins (hash TEXT PRIMARY KEY, image BLOB NOT NULL);
CREATE TABLE winners (
  key_id INTEGER PRIMARY KEY REFERENCES keys, config_id INTEGER NOT NULL REFERENCES configs,
  provenance_id INTEGER NOT NULL REFERENCES provenances, cubin_hash TEXT NOT NULL REFERENCES cubins,
  us REAL NOT NULL, noise REAL NOT NULL, candidates INTEGER NOT NULL, stored_at INTEGER NOT NULL);
CREATE TABLE baselines (
  key_id INTEGER NOT NULL REFERENCES winners, position INTEGER NOT NULL,
  name TEXT NOT NULL, us REAL NOT NULL, recipe TEXT NOT NULL,
  PRIMARY KEY (key_id, position)) WITHOUT ROWID;
CREATE TABLE general_kernels (
  key_id INTEGER PRIMARY KEY REFERENCES keys, config TEXT NOT NULL,
  cubin_hash TEXT NOT NULL REFERENCES cubins);
)";

void create_tables(Connection& connection, int64_t application_id) {
  connection.script(
      formatted("PRAGMA application_id = {}; PRAGMA user_version = {};{}", application_id, kFormat, kSchema));
}

// Places in the header of every SQLite file.
constexpr int64_t kHeaderBytes = 100;
constexpr size_t kJournalKindOffset = 18;
constexpr size_t kFormatOffset = 60;
constexpr size_t kApplicationOffset = 68;

int64_t big_endian_word(std::string_view header, size_t offset) {
  int64_t value = 0;
  for (const char byte : header.substr(offset, 4)) value = value << 8 | static_cast<unsigned char>(byte);
  return value;
}

void require_known_format(const Connection& connection, int64_t format) {
  if (format > kFormat) {
    fail(Cause::kStorage,
         "{} has format {}, from a newer tilehound; this one reads format {}. Upgrade, or name another "
         "database",
         connection.name(), format, kFormat);
  }
  if (format != kFormat) connection.fail_damaged(formatted("it claims format {}", format));
}

enum class Content { kNothing, kDatabase, kPack, kForeign };

// From the header alone, because a query would let SQLite finish another program's journal.
Content identify(const Connection& connection) {
  constexpr std::string_view kMagic = "SQLite format 3";
  const int64_t size = connection.file_size();
  // SQLite gives a file of one byte the size 0.
  if (std::error_code error; fs::file_size(connection.name(), error) == 1) return Content::kForeign;
  if (size == 0) return Content::kNothing;
  const std::string header = connection.file_bytes(kHeaderBytes);
  if (!header.starts_with(kMagic)) return Content::kForeign;
  if (size < kHeaderBytes) connection.fail_damaged("it is cut short");
  const int64_t application = big_endian_word(header, kApplicationOffset);
  if (application != kDatabaseId && application != kPackId) return Content::kForeign;
  require_known_format(connection, big_endian_word(header, kFormatOffset));
  return application == kPackId ? Content::kPack : Content::kDatabase;
}

[[noreturn]] void fail_foreign(const fs::path& path) {
  fail(Cause::kStorage, "{} is not a tilehound database or pack; name another file", path.string());
}

void require_plain_file(const fs::path& path) {
  std::error_code error;
  if (path.empty()) fail(Cause::kStorage, "the database's name is empty; name a file");
  if (fs::exists(path, error) && !fs::is_regular_file(path, error)) {
    fail(Cause::kStorage, "{} is a folder or device, not a database; name a file", path.string());
  }
}

// Whether some of the database's state is in a file beside it.
bool has_journal(const fs::path& path) {
  std::error_code error;
  const std::string real_path = fs::weakly_canonical(path, error).string();
  return std::ranges::any_of(std::array{"-wal", "-journal"}, [&](const char* suffix) {
    const auto size = fs::file_size(real_path + suffix, error);
    return !error && size > 0;
  });
}

// SQLite notices missing pages, but pads a partial one with zeros.
void require_whole_pages(Connection& connection, int64_t bytes) {
  if (bytes % connection.integer("PRAGMA page_size") != 0) connection.fail_damaged("it is cut short");
}

// SQLite keeps no checksums, and a query passes over rows that it cannot make sense of. But the indexes
// repeat most texts, and the cubins have hashes. That leaves the long reasons, in which a lost sector shows
// as zeros.
void require_sound_rows(Connection& connection) {
  if (Rows rows = connection.query("PRAGMA integrity_check(1)"); !rows.next() || rows.text(0) != "ok") {
    connection.fail_damaged("it fails SQLite's integrity check");
  }
  // A lost cubin costs only its own winners, and can be repaired.
  if (connection.integer("SELECT 1 FROM pragma_foreign_key_check WHERE parent != 'cubins'") != 0) {
    connection.fail_damaged("it refers to rows that are gone");
  }
  if (connection.integer(
          "SELECT 1 FROM measurements WHERE stored_at <= 0 OR instr(CAST(reason AS BLOB), x'00000000')") !=
      0) {
    connection.fail_damaged("a measurement is partly erased");
  }
}

// Needs a transaction, so that no other process is halfway through a write. False if nothing is stored yet.
bool check_under_lock(Connection& connection, const fs::path& path) {
  if (connection.integer("SELECT count(*) FROM sqlite_master") == 0) return false;
  require_known_format(connection, connection.integer("PRAGMA user_version"));
  if (!has_journal(path)) require_whole_pages(connection, connection.file_size());
  require_sound_rows(connection);
  return true;
}

Connection copy_into_memory(const Connection& file) {
  std::string image = file.file_bytes(file.file_size());
  image.replace(kJournalKindOffset, 2, "\1\1");  // Memory has no write-ahead log.
  Connection copy = Connection::in_memory(file.name(), image);
  require_sound_rows(copy);
  require_whole_pages(copy, static_cast<int64_t>(image.size()));
  return copy;
}

// A write-ahead log lives in shared memory, which two hosts cannot share.
bool may_be_shared_by_hosts(const fs::path& path) {
  constexpr std::array<uint32_t, 10> kNetworkFileSystems = {
      0x6969,      // NFS
      0x517B,      // SMB
      0xFE534D42,  // SMB2
      0xFF534D42,  // CIFS
      0x0BD00BD0,  // Lustre
      0x47504653,  // GPFS
      0x00C36400,  // Ceph
      0x19830326,  // BeeGFS
      0x18031977,  // WekaFS
      0x65735546,  // FUSE
  };
  struct statfs status {};
  return statfs(path.c_str(), &status) != 0 ||
         std::ranges::count(kNetworkFileSystems, static_cast<uint32_t>(status.f_type)) != 0;
}

// Either way a commit returns only when it is on the disk. With a write-ahead log that takes one flush, and
// readers do not hold it up.
void choose_journal(Connection& connection, const fs::path& path) {
  const std::string sql = formatted("PRAGMA synchronous = EXTRA; PRAGMA journal_mode = {}",
                                    may_be_shared_by_hosts(path) ? "DELETE" : "WAL");
  // SQLite does not wait for this lock. Giving up costs only speed.
  for (int attempt = 0; attempt < 200 && !connection.try_script(sql); ++attempt) {
    std::this_thread::sleep_for(std::chrono::milliseconds(5));
  }
}

}  // namespace

File open_for_reading(const fs::path& path) {
  require_plain_file(path);
  if (std::error_code error; !fs::exists(path, error) && !error) {
    fail(Cause::kStorage, "{} does not exist; `tilehound tune` makes a database", path.string());
  }
  Connection connection = Connection::open(path, false);
  const Content content = identify(connection);
  if (content == Content::kForeign) fail_foreign(path);
  if (content == Content::kPack) return {copy_into_memory(connection), true};

  // Side files that this user made beside another's database would lock its owner out.
  const bool writable = access(path.c_str(), W_OK) == 0;
  if (content == Content::kDatabase && !writable && !has_journal(path)) return {copy_into_memory(connection)};

  connection.set_checkpoint_on_close(false);
  bool stored = false;
  try {
    const Transaction transaction(connection, Transaction::Kind::kRead);
    stored = check_under_lock(connection, path);
  } catch (const Error&) {
    // A read-only folder or a full disk has no room for side files, but then the file alone is complete.
    if (content == Content::kNothing || has_journal(path)) throw;
    return {copy_into_memory(connection)};
  }
  if (!stored) fail(Cause::kStorage, "{} is empty; `tilehound tune` fills a database", path.string());
  connection.set_checkpoint_on_close(true);
  return {std::move(connection)};
}

File open_for_writing(const fs::path& path) {
  require_plain_file(path);
  if (std::error_code error;
      path.has_parent_path() && !fs::create_directories(path.parent_path(), error) && error) {
    fail(Cause::kStorage, "cannot make the folder of {}: {}; name another database", path.string(),
         error.message());
  }
  Connection connection = Connection::open(path, true);
  const Content content = identify(connection);
  if (content == Content::kForeign) fail_foreign(path);
  if (content == Content::kPack) {
    fail(Cause::kStorage, "{} is a pack, which is read-only; tune into a database and export it again",
         path.string());
  }
  if (access(path.c_str(), W_OK) != 0) {
    fail(Cause::kStorage, "cannot write {}: the file is read-only; name another database", path.string());
  }

  // The tables are made before the log is switched on, so the file's own header always identifies it.
  connection.set_checkpoint_on_close(false);
  {
    Transaction transaction(connection, Transaction::Kind::kWrite);
    if (!check_under_lock(connection, path)) create_tables(connection, kDatabaseId);
    transaction.commit();
  }
  connection.set_checkpoint_on_close(true);
  choose_journal(connection, path);
  return {std::move(connection)};
}

Connection database_in_memory() {
  Connection connection = Connection::in_memory("the database in memory");
  create_tables(connection, kDatabaseId);
  return connection;
}

Connection new_pack(const fs::path& path) {
  require_plain_file(path);
  if (std::error_code error; fs::exists(path, error)) {
    const Content content = identify(Connection::open(path, false));
    if (content != Content::kPack && content != Content::kNothing) {
      fail(Cause::kBadInput, "{} exists and is not a pack; name another file, or remove it first",
           path.string());
    }
  }
  Connection connection = Connection::in_memory(path.string());
  create_tables(connection, kPackId);
  return connection;
}

}  // namespace tilehound::db
