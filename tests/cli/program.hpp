// Runs the built program as a user would.
#pragma once

#include <gtest/gtest.h>
#include <sys/types.h>

#include <functional>
#include <nlohmann/json.hpp>
#include <string>
#include <vector>

#include "support/paths.hpp"
#include "support/temp_folder.hpp"

namespace tilehound::cli {

using Words = std::vector<std::string>;

struct Result {
  int status = 0;  // 128 plus the signal's number, if one ended it.
  std::string out;
  std::string err;

  // Throws unless all of the output is one JSON array.
  nlohmann::json rows() const;
};

std::ostream& operator<<(std::ostream& stream, const Result& result);

// For EXPECT_TRUE: it ended with `status`, and its standard error contains `message`.
::testing::AssertionResult ended(const Result& result, int status, std::string_view message = "");

bool contains(std::string_view text, std::string_view part);

class Process {
 public:
  // Its standard output goes to `out`, if that is given.
  explicit Process(const Words& arguments, const std::filesystem::path& out = {},
                   const std::filesystem::path& program = cli_path());
  ~Process();  // Kills it.

  // Polls until `condition` holds. False if the process ends first.
  bool runs_until(const std::function<bool()>& condition) const;
  void send(int signal) const;
  Result wait();

 private:
  TempFolder folder_;
  pid_t pid_ = -1;
};

inline Result run(const Words& arguments) { return Process(arguments).wait(); }

// Another program, from PATH.
inline Result run_tool(const std::string& program, const Words& arguments) {
  return Process(arguments, {}, program).wait();
}

inline bool is_installed(const std::string& program) {
  return run_tool("env", {program, "--version"}).status == 0;
}

}  // namespace tilehound::cli
