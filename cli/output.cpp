#include "output.hpp"

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <nlohmann/json.hpp>

#include "base/format.hpp"
#include "console.hpp"

namespace tilehound::cli {
namespace {

using Json = nlohmann::ordered_json;

// More digits than these are noise.
std::string figure_text(double figure) { return formatted("{:.6g}", figure); }

Json json_value(const Value& value) {
  if (const auto* whole = std::get_if<int64_t>(&value)) return *whole;
  if (const auto* figure = std::get_if<double>(&value))
    return std::strtod(figure_text(*figure).c_str(), nullptr);
  if (const auto* text = std::get_if<std::string>(&value)) return *text;
  return nullptr;
}

std::string csv_text(std::string text) {
  if (text.find_first_of("=+-@\t\r") == 0) text.insert(0, "'");
  if (text.find_first_of(",;\"\t\r\n") == std::string::npos) return text;
  std::string quoted = "\"";
  for (const char c : text) quoted.append(c == '"' ? 2 : 1, c);
  return quoted + "\"";
}

std::string csv_cell(const Value& value) {
  if (const auto* whole = std::get_if<int64_t>(&value)) return std::to_string(*whole);
  if (const auto* figure = std::get_if<double>(&value)) return figure_text(*figure);
  if (const auto* text = std::get_if<std::string>(&value)) return csv_text(*text);
  return "";
}

}  // namespace

Value known(double figure) { return figure == 0 ? Value{} : Value{figure}; }

Value known(std::string text) { return text.empty() ? Value{} : Value{std::move(text)}; }

Row fields_row(const std::vector<Problem::Field>& fields) {
  Row row;
  for (const auto& [key, value] : fields) {
    row.emplace_back(key, std::visit([](const auto& held) { return Value{held}; }, value));
  }
  return row;
}

std::string fields_text(const std::vector<Problem::Field>& fields) {
  std::vector<std::string> pairs;
  for (const auto& [key, value] : fields) {
    const std::string text = std::visit([](const auto& held) { return formatted("{}", held); }, value);
    if (!text.empty()) pairs.push_back(formatted("{}={}", key, text));
  }
  return join(pairs, ",");
}

void append(Row& row, const Row& more) { row.insert(row.end(), more.begin(), more.end()); }

std::string to_json(const std::vector<Row>& rows) {
  if (rows.empty()) return "[]\n";
  std::vector<std::string> objects;
  for (const Row& row : rows) {
    Json object = Json::object();
    for (const auto& [key, value] : row) object[key] = json_value(value);
    objects.push_back(object.dump(-1, ' ', false, Json::error_handler_t::replace));
  }
  return "[\n" + join(objects, ",\n") + "\n]\n";
}

std::string to_csv(const std::vector<Row>& rows) {
  if (rows.empty()) return "";
  std::vector<std::string> keys;
  for (const Row& row : rows) {
    for (const auto& [key, value] : row) {
      if (std::ranges::count(keys, key) == 0) keys.push_back(key);
    }
  }

  std::vector<std::string> cells(keys.size());
  std::ranges::transform(keys, cells.begin(), csv_text);
  std::string text = join(cells, ",") + "\n";
  for (const Row& row : rows) {
    std::ranges::fill(cells, "");
    for (const auto& [key, value] : row) cells[std::ranges::find(keys, key) - keys.begin()] = csv_cell(value);
    text += join(cells, ",") + "\n";
  }
  return text;
}

std::string to_table(const Listing& listing) {
  if (listing.lines.empty()) return "";
  std::vector<std::vector<std::string>> lines(1);
  for (const Listing::Column& column : listing.columns) lines[0].push_back(column.title);
  lines.insert(lines.end(), listing.lines.begin(), listing.lines.end());

  std::vector<size_t> widths(listing.columns.size());
  for (std::vector<std::string>& line : lines) {
    for (size_t i = 0; i < widths.size(); ++i) {
      line.at(i) = printable(line.at(i).substr(0, line.at(i).find('\n')));
      widths[i] = std::max(widths[i], line[i].size());
    }
  }

  std::string text;
  for (std::vector<std::string>& line : lines) {
    for (size_t i = 0; i < widths.size(); ++i) {
      const bool right = listing.columns[i].align == Listing::Column::kRight;
      line[i].insert(right ? 0 : line[i].size(), widths[i] - line[i].size(), ' ');
    }
    const std::string padded = join(line, "  ");
    text += padded.substr(0, padded.find_last_not_of(' ') + 1) + "\n";
  }
  return text;
}

void print(const Listing& listing, Format format) {
  const std::string summary = listing.summary.empty() ? "" : printable(join(listing.summary, "\n")) + "\n";
  std::string text;
  if (format == Format::kTable) {
    text = to_table(listing);
    text += (text.empty() || summary.empty() ? "" : "\n") + summary;
  } else {
    text = format == Format::kJson ? to_json(listing.rows) : to_csv(listing.rows);
    std::fputs(summary.c_str(), stderr);
  }
  // main() looks for a failed write.
  std::fwrite(text.data(), 1, text.size(), stdout);
  std::fflush(stdout);
}

std::string microseconds_text(double us) {
  if (us == 0) return "-";
  return formatted("{:.{}f}", us, us < 100 ? 2 : 1);
}

std::string counted(size_t count, std::string_view noun) {
  return formatted("{} {}{}", count, noun, count == 1 ? "" : "s");
}

}  // namespace tilehound::cli
