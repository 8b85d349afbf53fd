#include "db/sqlite.hpp"

#include <sqlite3.h>

#include <algorithm>
#include <cstring>
#include <new>
#include <system_error>

#include "base/error.hpp"

namespace tilehound::db {
namespace {

constexpr int kLockWaitSeconds = 60;

sqlite3_file* main_file(sqlite3* handle) {
  sqlite3_file* file = nullptr;
  sqlite3_file_control(handle, "main", SQLITE_FCNTL_FILE_POINTER, static_cast<void*>(&file));
  return file;
}

// SQLite binds a null pointer as NULL, and not as an empty value.
const char* never_null(std::string_view bytes) { return bytes.empty() ? "" : bytes.data(); }

}  // namespace

void Rows::Reset::operator()(sqlite3_stmt* statement) const {
  sqlite3_reset(statement);
  sqlite3_clear_bindings(statement);
}

void Rows::bind(int64_t value) { connection_.check(sqlite3_bind_int64(statement_.get(), ++bound_, value)); }

void Rows::bind(double value) { connection_.check(sqlite3_bind_double(statement_.get(), ++bound_, value)); }

void Rows::bind(std::string_view value) {
  connection_.check(sqlite3_bind_text64(statement_.get(), ++bound_, never_null(value), value.size(),
                                        SQLITE_TRANSIENT, SQLITE_UTF8));
}

void Rows::bind(Blob value) {
  connection_.check(sqlite3_bind_blob64(statement_.get(), ++bound_, never_null(value.bytes),
                                        value.bytes.size(), SQLITE_TRANSIENT));
}

bool Rows::next() {
  const int result = sqlite3_step(statement_.get());
  if (result != SQLITE_ROW && result != SQLITE_DONE) connection_.check(result);
  return result == SQLITE_ROW;
}

int64_t Rows::integer(int column) const { return sqlite3_column_int64(statement_.get(), column); }

double Rows::real(int column) const { return sqlite3_column_double(statement_.get(), column); }

std::string Rows::text(int column) const {
  const auto* bytes = static_cast<const char*>(sqlite3_column_blob(statement_.get(), column));
  if (bytes == nullptr) return {};
  return {bytes, static_cast<size_t>(sqlite3_column_bytes(statement_.get(), column))};
}

void Connection::Close::operator()(sqlite3* handle) const { sqlite3_close_v2(handle); }

void Connection::Close::operator()(sqlite3_stmt* statement) const { sqlite3_finalize(statement); }

Connection::Connection(std::string name, const char* file, int flags) : name_(std::move(name)) {
  sqlite3* handle = nullptr;
  const int result = sqlite3_open_v2(file, &handle, flags | SQLITE_OPEN_NOMUTEX, nullptr);
  handle_.reset(handle);
  check(result);
  sqlite3_busy_timeout(handle, kLockWaitSeconds * 1000);
  // A file from elsewhere is data: nothing in its schema may run.
  sqlite3_db_config(handle, SQLITE_DBCONFIG_ENABLE_TRIGGER, 0, nullptr);
  sqlite3_db_config(handle, SQLITE_DBCONFIG_ENABLE_VIEW, 0, nullptr);
}

Connection Connection::open(const std::filesystem::path& path, bool create) {
  // SQLite gives relative names such as ":memory:" and "file:x" a meaning of their own.
  const std::filesystem::path file = path.is_absolute() ? path : "." / path;
  return {path.string(), file.c_str(), SQLITE_OPEN_READWRITE | (create ? SQLITE_OPEN_CREATE : 0)};
}

Connection Connection::in_memory(std::string name, std::string_view image) {
  Connection connection(std::move(name), ":memory:", SQLITE_OPEN_READWRITE);
  if (image.empty()) return connection;
  auto* copy = static_cast<unsigned char*>(sqlite3_malloc64(image.size()));
  if (copy == nullptr) throw std::bad_alloc();
  std::memcpy(copy, image.data(), image.size());
  const auto size = static_cast<sqlite3_int64>(image.size());
  connection.check(sqlite3_deserialize(connection.handle_.get(), "main", copy, size, size,
                                       SQLITE_DESERIALIZE_FREEONCLOSE | SQLITE_DESERIALIZE_READONLY));
  return connection;
}

void Connection::script(const std::string& sql) {
  check(sqlite3_exec(handle_.get(), sql.c_str(), nullptr, nullptr, nullptr));
}

bool Connection::try_script(const std::string& sql) {
  const int result = sqlite3_exec(handle_.get(), sql.c_str(), nullptr, nullptr, nullptr);
  if (result != SQLITE_BUSY) check(result);
  return result == SQLITE_OK;
}

sqlite3_stmt* Connection::prepared(const char* sql) {
  auto& statement = statements_[sql];
  if (!statement) {
    sqlite3_stmt* made = nullptr;
    check(sqlite3_prepare_v3(handle_.get(), sql, -1, SQLITE_PREPARE_PERSISTENT, &made, nullptr));
    statement.reset(made);
  }
  return statement.get();
}

int64_t Connection::last_row_id() const { return sqlite3_last_insert_rowid(handle_.get()); }

int64_t Connection::file_size() const {
  sqlite3_file* file = main_file(handle_.get());
  sqlite3_int64 size = 0;
  if (file->pMethods->xFileSize(file, &size) != SQLITE_OK) fail(Cause::kStorage, "cannot read {}", name_);
  return size;
}

std::string Connection::file_bytes(int64_t count) const {
  constexpr int64_t kLargestRead = 65536;  // SQLite's largest page.
  sqlite3_file* file = main_file(handle_.get());
  std::string bytes(static_cast<size_t>(count), '\0');
  for (int64_t offset = 0; offset < count; offset += kLargestRead) {
    const auto amount = static_cast<int>(std::min(kLargestRead, count - offset));
    const int result = file->pMethods->xRead(file, bytes.data() + offset, amount, offset);
    if (result != SQLITE_OK && result != SQLITE_IOERR_SHORT_READ) {
      fail(Cause::kStorage, "cannot read {}: {}", name_, sqlite3_errstr(result));
    }
  }
  return bytes;
}

std::string Connection::image() const {
  sqlite3_int64 size = 0;
  const std::unique_ptr<unsigned char, void (*)(void*)> bytes(
      sqlite3_serialize(handle_.get(), "main", &size, 0), sqlite3_free);
  if (!bytes) throw std::bad_alloc();
  return {reinterpret_cast<const char*>(bytes.get()), static_cast<size_t>(size)};
}

void Connection::set_checkpoint_on_close(bool enabled) {
  sqlite3_db_config(handle_.get(), SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, enabled ? 0 : 1, nullptr);
}

void Connection::fail_damaged(std::string_view detail) const {
  fail(Cause::kStorage, "{} is damaged ({}); restore it from a copy, or move it away and tune again", name_,
       detail);
}

void Connection::check(int result) const {
  if (result == SQLITE_OK) return;
  std::string reason = sqlite3_errmsg(handle_.get());
  const int system_error = sqlite3_system_errno(handle_.get());
  if ((result == SQLITE_IOERR || result == SQLITE_CANTOPEN) && system_error != 0) {
    reason = std::generic_category().message(system_error);
  }
  switch (result) {
    case SQLITE_CORRUPT:
    case SQLITE_NOTADB:
    case SQLITE_ERROR:  // The statements are fixed, so the schema is at fault.
      fail_damaged(reason);
    case SQLITE_FULL:
    case SQLITE_IOERR:
      fail(Cause::kStorage,
           "cannot use {}: {}. What was stored is kept; check the disk's free space and quota", name_,
           reason);
    case SQLITE_BUSY:
      fail(Cause::kStorage, "another process has kept {} locked for {} s; end it, or name another database",
           name_, kLockWaitSeconds);
    case SQLITE_READONLY:
      fail(Cause::kStorage, "cannot write {}: the file or its folder is read-only; name another database",
           name_);
    case SQLITE_CANTOPEN:
      fail(Cause::kStorage,
           "cannot open {}: {}; check its permissions and its folder's, or name another database", name_,
           reason);
    default:
      fail(Cause::kStorage, "cannot use {}: {}", name_, reason);
  }
}

// A writer takes its lock at once: SQLite does not wait for a reader that wants to become a writer.
Transaction::Transaction(Connection& connection, Kind kind) : connection_(connection) {
  connection.run(kind == Kind::kWrite ? "BEGIN IMMEDIATE" : "BEGIN");
}

Transaction::~Transaction() {
  sqlite3* handle = connection_.handle_.get();
  if (sqlite3_get_autocommit(handle) == 0) sqlite3_exec(handle, "ROLLBACK", nullptr, nullptr, nullptr);
}

void Transaction::commit() { connection_.run("COMMIT"); }

}  // namespace tilehound::db
