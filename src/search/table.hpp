// Recorded measurements: what a policy trains on without a GPU, and what a search is replayed against.
#pragma once

#include <filesystem>
#include <optional>
#include <vector>

#include "ops/problem.hpp"

namespace tilehound::search {

// Why a wide search measured a config.
enum class Origin : char { kUnknown = '?', kModel = 'm', kRandom = 'r', kNeighbour = 'n', kGiven = 'g' };

struct Timing {
  Config config;
  double us = 0;        // As screened; 0 if it was refused.
  double fresh_us = 0;  // From samples that took no part in choosing; 0 if there are none.
  Origin origin = Origin::kUnknown;

  double truest_us() const { return fresh_us > 0 ? fresh_us : us; }
};

// One problem's, in the order in which they were taken. No config comes twice.
struct Sheet {
  ProblemPtr problem;
  Target target;
  std::vector<Timing> timings;
  std::optional<Config> winner;  // Of a wide search that has finished.
  double stock_us = 0;           // Of what the vendor's library runs without tuning; 0 if it was not timed.

  const Timing* find(const Config& config) const;
  bool has_time_of(const Config& config) const;
  // The winner's fresh time, or else the least of all; 0 if nothing was timed.
  double best_us() const;
};

struct Table {
  std::vector<Sheet> sheets;
  size_t skipped = 0;       // Measurements of GPUs, operations or knobs that this program does not know.
  std::string why_skipped;  // The first of them.
};

// Reads a database, the output of `db list --measurements --json`, or what write_table wrote. JSON may be
// gzipped. Throws Cause::kBadInput or Cause::kStorage.
Table read_table(const std::filesystem::path& path);

// Gzipped JSON, written atomically.
void write_table(const std::filesystem::path& path, const Table& table);

}  // namespace tilehound::search
