// Results on standard output: rows of named values for programs, and tables for people.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <utility>
#include <variant>
#include <vector>

#include "ops/problem.hpp"

namespace tilehound::cli {

enum class Format { kTable, kJson, kCsv };

// std::monostate is JSON's null, and an empty cell in CSV.
using Value = std::variant<std::monostate, int64_t, double, std::string>;
using Row = std::vector<std::pair<std::string, Value>>;

// Null for what is unknown: zero, or empty text.
Value known(double figure);
Value known(std::string text);

Row fields_row(const std::vector<Problem::Field>& fields);
// "m=16,n=4096", without the fields that are empty.
std::string fields_text(const std::vector<Problem::Field>& fields);
void append(Row& row, const Row& more);

std::string to_json(const std::vector<Row>& rows);
// Has a column for each key in any row. Text that a spreadsheet would run as a formula gets a leading '.
std::string to_csv(const std::vector<Row>& rows);

// The same results in both forms. The format decides which is printed.
struct Listing {
  struct Column {
    std::string title;
    enum Align { kLeft, kRight } align = kLeft;
  };

  std::vector<Column> columns;
  std::vector<std::vector<std::string>> lines;  // A cell for each column.
  std::vector<Row> rows;
  std::vector<std::string> summary;  // Below the table; beside JSON and CSV, on standard error.
};

std::string to_table(const Listing& listing);
void print(const Listing& listing, Format format);

// Three or more significant digits; "-" for zero.
std::string microseconds_text(double us);
// "1 problem", "2 problems"
std::string counted(size_t count, std::string_view noun);

}  // namespace tilehound::cli
