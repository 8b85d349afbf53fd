// Results on standard output: rows of named values for programs, and tables for people.
#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <string_view>
#include <utility>
#include <variant>
#include <vector>

#include "ops/problem.hpp"

namespace tilehound::cli {

enum class Format { kTable, kJson, kCsv };
enum Align { kLeft, kRight };

constexpr size_t kTerminalColumns = 80;
constexpr size_t kTableColumns = 120;

// std::monostate is JSON's null, and an empty cell in CSV.
using Value = std::variant<std::monostate, int64_t, double, std::string>;
using Row = std::vector<std::pair<std::string, Value>>;

// Null for what is unknown: zero, or empty text.
Value known(double figure);
Value known(std::string text);

Row fields_row(const std::vector<Problem::Value>& fields);
// "m=16,n=4096", without the fields that are empty.
std::string fields_text(const std::vector<Problem::Value>& fields);
void append(Row& row, const Row& more);

// The same results in both forms. The format decides which is printed.
struct Listing {
  struct Column {
    std::string title;
    Align align = kLeft;
  };

  std::vector<Column> columns;
  std::vector<std::vector<std::string>> lines;  // A cell for each column, or one cell for a heading.
  std::vector<Row> rows;
  std::vector<std::string> summary;  // Below the table; beside JSON and CSV, on standard error.
};

// Hands a long listing to `take` in parts, and the same parts each time that it is called.
using Parts = std::function<void(const std::function<void(const Listing&)>& take)>;

// Without the summary. CSV has a column for each key in any row, and text that a spreadsheet would run as a
// formula gets a leading '. A table's last column is wrapped to fit a terminal, or else goes below each line.
std::string render(const Listing& listing, Format format);

void print(const Listing& listing, Format format);
// Holds one part at a time.
void print(const std::vector<Listing::Column>& columns, const Parts& parts, Format format);

// `line`, then the words in a column to its right. It breaks only at spaces, so that a config or a path can
// be copied whole.
std::string wrapped(std::string line, std::string_view words, size_t columns = kTableColumns);

// Three or more significant digits; "-" for zero.
std::string microseconds_text(double us);
// "1 problem", "2 problems"
std::string counted(size_t count, std::string_view noun);

}  // namespace tilehound::cli
