// Records to store, and a look at a file that does not go through the code under test.
#pragma once

#include <gtest/gtest.h>
#include <sqlite3.h>

#include <filesystem>
#include <string>

#include "db/database.hpp"

namespace tilehound::db {

constexpr Database::Access kRead = Database::Access::kRead;
constexpr Database::Access kWrite = Database::Access::kWrite;

inline Key sample_key(int number) { return {"problem " + std::to_string(number), "a GPU", "mixed"}; }

inline Provenance sample_provenance() { return {{"580.1", "NVRTC 13.0", "cuBLAS 13.1.0"}, "tilehound tune"}; }

inline Measurement timed(const std::string& config, double us) {
  return {config, "source", {Outcome::kTimed, us}};
}

inline jit::CubinPtr sample_cubin(int number) {
  std::string image = "cubin " + std::to_string(number);
  image.resize(20000);
  return jit::make_cubin(image);
}

inline Winner store_winner(Database& database, const Key& key, int number) {
  const jit::CubinPtr cubin = sample_cubin(number);
  Winner winner{key,
                "config " + std::to_string(number),
                "source",
                cubin->hash,
                {10.5, 0.01, {{"cublas", 12, ""}, {"lt_tuned", 11, "recipe"}}},
                sample_provenance(),
                30};
  database.set_winner(winner, *cubin);
  return winner;
}

// The last value that the statements yield.
inline std::string run_sql(const std::filesystem::path& path, const std::string& sql) {
  sqlite3* handle = nullptr;
  std::string value;
  const auto keep = [](void* out, int, char** values, char**) {
    *static_cast<std::string*>(out) = values[0] != nullptr ? values[0] : "";
    return 0;
  };
  EXPECT_EQ(sqlite3_open(path.c_str(), &handle), SQLITE_OK);
  EXPECT_EQ(sqlite3_exec(handle, sql.c_str(), keep, &value, nullptr), SQLITE_OK) << sqlite3_errmsg(handle);
  sqlite3_close(handle);
  return value;
}

}  // namespace tilehound::db
