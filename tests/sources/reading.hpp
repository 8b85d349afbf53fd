// Workloads as lines of text, so that a test states all that it expects in one comparison.
#pragma once

#include <gtest/gtest.h>

#include <fstream>
#include <string>
#include <string_view>
#include <vector>

#include "base/files.hpp"
#include "base/format.hpp"
#include "sources/sources.hpp"
#include "support/paths.hpp"
#include "support/temp_folder.hpp"

namespace tilehound::sources {

using Lines = std::vector<std::string>;

// "m n k batch dtype out_dtype layout [epilogue] *calls"
inline std::string line_of(const std::vector<Problem::Value>& fields, int64_t calls) {
  std::string line;
  for (const auto& [name, value] : fields) {
    const std::string text = std::visit([](const auto& item) { return formatted("{}", item); }, value);
    if (name != "op" && !text.empty()) line += text + " ";
  }
  return formatted("{}*{}", line, calls);
}

// The entries, then what is unsupported behind a "!", then the errors.
inline Lines lines_of(const Workload& workload) {
  Lines lines;
  for (const Entry& entry : workload.entries) lines.push_back(line_of(entry.problem->fields(), entry.calls));
  for (const Unsupported& item : workload.unsupported)
    lines.push_back("!" + line_of(item.fields, item.calls));
  lines.insert(lines.end(), workload.errors.begin(), workload.errors.end());
  return lines;
}

// The file's name gives no hint of its format.
inline Workload read_bytes(std::string_view bytes, const Options& options = {}) {
  const TempFolder folder;
  // Not TempFolder::write, which waits for the disk: the mutation test makes thousands of files.
  std::ofstream(folder / "input", std::ios::binary) << bytes;
  return read({(folder / "input").string()}, options);
}

inline std::string fixture(const std::string& name) { return read_file(test_data("sources/data/" + name)); }

inline std::string replaced(std::string text, std::string_view from, std::string_view to) {
  for (size_t at = text.find(from); at != std::string::npos; at = text.find(from, at + to.size())) {
    text.replace(at, from.size(), to);
  }
  return text;
}

inline testing::AssertionResult mentions(const Lines& messages, std::string_view part) {
  const std::string all = join(messages, "\n");
  if (all.find(part) != std::string::npos) return testing::AssertionSuccess();
  return testing::AssertionFailure() << "no \"" << part << "\" in:\n" << all;
}

}  // namespace tilehound::sources
