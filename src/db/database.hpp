// One SQLite file with every measurement, winner and cubin. A pack is the same format with one objective.
#pragma once

#include <filesystem>
#include <map>
#include <mutex>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "db/file.hpp"
#include "jit/program.hpp"
#include "ops/result.hpp"

namespace tilehound::db {

struct Key {
  std::string problem;    // Problem::text()
  std::string gpu;        // Device::name
  std::string objective;  // to_string(Objective)
};

// A replay's rows are stored under this prefix to the GPU's name, so no runtime takes them.
constexpr std::string_view kReplayPrefix = "replay of ";
inline bool is_replay(std::string_view gpu) { return gpu.starts_with(kReplayPrefix); }

// How a result came about.
struct Provenance {
  Versions versions;
  std::string command;
};

struct Measurement {
  std::string config;
  std::string source_hash;  // Of the config's family.
  Verdict verdict;
};

struct Winner {
  Key key;
  std::string config;
  std::string source_hash;
  std::string cubin_hash;
  Comparison comparison;
  Provenance provenance;
  int candidates = 0;  // How many the search that chose it was allowed to try.
};

// For a pack: a kernel that takes any call of `key.problem`'s kind, so that serving never needs a compiler.
struct GeneralKernel {
  Key key;
  std::string config;
  jit::CubinPtr cubin;
};

// All that serving one GPU model needs, as it was at one moment.
struct Snapshot {
  std::vector<Winner> winners;  // By objective, so a plain one comes before its variants.
  std::vector<GeneralKernel> general;
  std::map<std::string, jit::CubinPtr> cubins;  // By hash.
  std::vector<std::string> other_gpus;          // Those that have winners too.
};

// Thread-safe, and safe to share between processes. Each write is one transaction. Throws Cause::kStorage,
// and on opening a file that is damaged anywhere but inside a cubin.
class Database {
 public:
  enum class Access { kRead, kWrite };  // Only kWrite creates a missing file.

  Database(const std::filesystem::path& path, Access access);
  Database();  // In memory, and empty.

  bool is_pack() const { return file_.pack; }

  // A database holds measured rows or replayed ones, and refuses to store the other kind. One in which
  // release 0.1 put both counts as measured.
  enum class Contents { kEmpty, kMeasured, kReplayed };
  Contents contents() const;

  void add_measurements(const Key& key, const Provenance& provenance, const std::vector<Measurement>& batch);
  // The latest for each config and source hash, among those taken with `versions`.
  std::vector<Measurement> measurements(const Key& key, const Versions& versions) const;

  std::vector<std::pair<Key, Versions>> measured_keys() const;

  // Replaces the key's winner.
  void set_winner(const Winner& winner, const jit::Cubin& cubin);
  void remove_winner(const Key& key);  // Its measurements stay.
  std::optional<Winner> winner(const Key& key) const;
  std::vector<Winner> winners() const;

  // Throws if it is missing, or does not match its hash.
  jit::CubinPtr cubin(const Winner& winner) const;
  // The same check of every stored cubin.
  void check_cubins() const;
  // Those whose cubin would fail it.
  std::vector<Winner> damaged_winners() const;

  Snapshot snapshot(const std::string& gpu) const;

  // Adds what this database lacks of `other`, but no replayed rows from among measured ones, in one
  // transaction. Of two winners the faster stays, unless it is of a built-in family whose source has changed
  // since. The result depends neither on the order of merges nor on repeats.
  struct Merged {
    size_t measurements = 0;
    size_t winners = 0;
  };
  Merged merge(const Database& other);

  // Writes a new pack, atomically. The winners are of this database, are measured, and share one objective.
  // It replaces no file but another pack. Throws Cause::kBadInput for such a path, or for several objectives.
  // Packs are handed on, so the tuning commands and their times stay behind.
  void export_pack(const std::filesystem::path& path, const std::vector<Winner>& winners,
                   const std::vector<GeneralKernel>& general) const;

 private:
  // In a transaction, and under the mutex.
  template <class Body>
  auto read(const Body& body) const;
  template <class Body>
  void write(const Body& body);

  std::filesystem::path path_;
  Access access_ = Access::kWrite;
  mutable File file_;
  mutable std::mutex mutex_;
};

// TILEHOUND_DB, if it is set.
std::optional<std::filesystem::path> environment_path();

// TILEHOUND_DB, or else a file in the cache folder.
std::filesystem::path default_path();

}  // namespace tilehound::db
