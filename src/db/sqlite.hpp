// The little of SQLite that the database needs. Values reach SQL only as bound parameters.
#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <memory>
#include <string>
#include <string_view>

struct sqlite3;
struct sqlite3_stmt;

namespace tilehound::db {

class Connection;

struct Blob {
  std::string_view bytes;
};

// One execution of a prepared statement. Columns count from 0.
class Rows {
 public:
  template <class... Values>
  Rows(const Connection& connection, sqlite3_stmt* statement, const Values&... values)
      : connection_(connection), statement_(statement) {
    (bind(values), ...);
  }

  bool next();
  int64_t integer(int column) const;
  double real(int column) const;
  std::string text(int column) const;  // Also for blobs.

 private:
  struct Reset {
    void operator()(sqlite3_stmt* statement) const;
  };

  void bind(int64_t value);
  void bind(double value);
  void bind(std::string_view value);
  void bind(Blob value);

  const Connection& connection_;
  std::unique_ptr<sqlite3_stmt, Reset> statement_;
  int bound_ = 0;
};

// For one thread at a time. Failures throw Cause::kStorage, with the file's name and the way out.
class Connection {
 public:
  static Connection open(const std::filesystem::path& path, bool create);
  // A database in memory that starts as a copy of `image`. `name` is for messages.
  static Connection in_memory(std::string name, std::string_view image = {});

  // Several statements, without parameters.
  void script(const std::string& sql);
  // The same, but false if another connection was in the way.
  bool try_script(const std::string& sql);

  // `sql` is a literal, and is prepared once.
  template <class... Values>
  Rows query(const char* sql, const Values&... values) {
    return Rows(*this, prepared(sql), values...);
  }
  template <class... Values>
  void run(const char* sql, const Values&... values) {
    query(sql, values...).next();
  }
  // The first column of the first row; 0 if there is none.
  template <class... Values>
  int64_t integer(const char* sql, const Values&... values) {
    Rows rows = query(sql, values...);
    return rows.next() ? rows.integer(0) : 0;
  }
  int64_t last_row_id() const;

  // The file's bytes, read without a lock. They must come through SQLite's own descriptor: closing any other
  // would drop every lock that this process holds on the file.
  int64_t file_size() const;
  std::string file_bytes(int64_t count) const;

  std::string image() const;

  // Closing normally moves the write-ahead log into the file.
  void set_checkpoint_on_close(bool enabled);

  void check(int result) const;
  [[noreturn]] void fail_damaged(std::string_view detail) const;
  const std::string& name() const { return name_; }

 private:
  friend class Transaction;

  struct Close {
    void operator()(sqlite3* handle) const;
    void operator()(sqlite3_stmt* statement) const;
  };

  Connection(std::string name, const char* file, int flags);
  sqlite3_stmt* prepared(const char* sql);

  std::string name_;
  std::unique_ptr<sqlite3, Close> handle_;
  std::map<const char*, std::unique_ptr<sqlite3_stmt, Close>> statements_;
};

// Rolls back unless committed.
class Transaction {
 public:
  enum class Kind { kRead, kWrite };

  Transaction(Connection& connection, Kind kind);
  Transaction(const Transaction&) = delete;
  Transaction& operator=(const Transaction&) = delete;
  ~Transaction();

  void commit();

 private:
  Connection& connection_;
};

}  // namespace tilehound::db
