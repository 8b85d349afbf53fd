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

using Write = std::function<void(const std::string&)>;

// Calls `each` for every element of every part's `member`.
template <class Elements, class Each>
void for_each_in(const Parts& parts, Elements Listing::*member, const Each& each) {
  parts([&](const Listing& part) { std::ranges::for_each(part.*member, each); });
}

void write_json(const Parts& parts, const Write& write) {
  bool empty = true;
  for_each_in(parts, &Listing::rows, [&](const Row& row) {
    Json object = Json::object();
    for (const auto& [key, value] : row) object[key] = json_value(value);
    write((std::exchange(empty, false) ? "[\n" : ",\n") +
          object.dump(-1, ' ', false, Json::error_handler_t::replace));
  });
  write(empty ? "[]\n" : "\n]\n");
}

void write_csv(const Parts& parts, const Write& write) {
  std::vector<std::string> keys;
  for_each_in(parts, &Listing::rows, [&](const Row& row) {
    for (const auto& [key, value] : row) {
      if (std::ranges::find(keys, key) == keys.end()) keys.push_back(key);
    }
  });
  if (keys.empty()) return;

  write(join(keys, ",", csv_text) + "\n");
  for_each_in(parts, &Listing::rows, [&](const Row& row) {
    std::vector<std::string> cells(keys.size());
    for (const auto& [key, value] : row)
      cells.at(std::ranges::find(keys, key) - keys.begin()) = csv_cell(value);
    write(join(cells, ",") + "\n");
  });
}

using Line = std::vector<std::string>;

std::string cell_text(const std::string& cell) { return printable(cell.substr(0, cell.find('\n'))); }

class TableLayout {
 public:
  explicit TableLayout(const std::vector<Listing::Column>& columns)
      : columns_(columns), widths_(columns.size()) {}

  void make_room(const Line& line) {
    if (line.size() < columns_.size()) return;
    for (size_t i = 0; i < widths_.size(); ++i) widths_[i] = std::max(widths_[i], cell_text(line[i]).size());
    for (const std::string_view word : split(line.back(), ' '))
      longest_word_ = std::max(longest_word_, word.size());
  }

  std::string text(const Line& line) const {
    if (line.size() < columns_.size()) return cell_text(line.at(0)) + "\n";
    std::string start;
    for (size_t i = 0; i + 1 < line.size(); ++i) start += aligned(line, i) + "  ";
    if (columns_.back().align == kRight) return start + aligned(line, line.size() - 1) + "\n";
    const std::string last = cell_text(line.back());
    if (start.size() + longest_word_ <= kTableColumns || start.size() <= kIndent) return wrapped(start, last);
    return wrapped(start, "") + (last.empty() ? "" : wrapped(std::string(kIndent, ' '), last));
  }

 private:
  static constexpr size_t kIndent = 4;

  std::string aligned(const Line& line, size_t i) const {
    const std::string cell = cell_text(line[i]);
    return columns_[i].align == kRight ? formatted("{:>{}}", cell, widths_[i])
                                       : formatted("{:<{}}", cell, widths_[i]);
  }

  const std::vector<Listing::Column>& columns_;
  std::vector<size_t> widths_;
  size_t longest_word_ = 0;  // Of the last column.
};

void write_table(const std::vector<Listing::Column>& columns, const Parts& parts, const Write& write) {
  TableLayout layout(columns);
  bool empty = true;
  for_each_in(parts, &Listing::lines, [&](const Line& line) {
    layout.make_room(line);
    empty = false;
  });
  if (empty) return;

  const Line titles = mapped(columns, &Listing::Column::title);
  layout.make_room(titles);
  write(layout.text(titles));
  for_each_in(parts, &Listing::lines, [&](const Line& line) { write(layout.text(line)); });
}

void write_listing(const std::vector<Listing::Column>& columns, const Parts& parts, Format format,
                   const Write& write) {
  if (format == Format::kTable) return write_table(columns, parts, write);
  (format == Format::kJson ? write_json : write_csv)(parts, write);
}

Parts whole(const Listing& listing) {
  return [&listing](const auto& take) { take(listing); };
}

}  // namespace

Value known(double figure) { return figure == 0 ? Value{} : Value{figure}; }

Value known(std::string text) { return text.empty() ? Value{} : Value{std::move(text)}; }

Row fields_row(const std::vector<Problem::Value>& fields) {
  Row row;
  for (const auto& [key, value] : fields) {
    row.emplace_back(key, std::visit([](const auto& held) { return Value{held}; }, value));
  }
  return row;
}

std::string fields_text(const std::vector<Problem::Value>& fields) {
  std::vector<std::string> pairs;
  for (const auto& [key, value] : fields) {
    const std::string text = std::visit([](const auto& held) { return formatted("{}", held); }, value);
    if (!text.empty()) pairs.push_back(formatted("{}={}", key, text));
  }
  return join(pairs, ",");
}

void append(Row& row, const Row& more) { row.insert(row.end(), more.begin(), more.end()); }

std::string render(const Listing& listing, Format format) {
  std::string text;
  write_listing(listing.columns, whole(listing), format, [&](const std::string& more) { text += more; });
  return text;
}

// main() looks for a failed write.
void print(const std::vector<Listing::Column>& columns, const Parts& parts, Format format) {
  write_listing(columns, parts, format,
                [](const std::string& text) { std::fwrite(text.data(), 1, text.size(), stdout); });
  std::fflush(stdout);
}

void print(const Listing& listing, Format format) {
  print(listing.columns, whole(listing), format);
  if (listing.summary.empty()) return;
  const bool below_table = format == Format::kTable && !listing.lines.empty();
  const std::string summary = (below_table ? "\n" : "") + printable(join(listing.summary, "\n")) + "\n";
  std::fputs(summary.c_str(), format == Format::kTable ? stdout : stderr);
  std::fflush(stdout);
}

std::string wrapped(std::string line, std::string_view words, size_t columns) {
  const size_t indent = line.size();
  const auto ended = [&] { return line.substr(0, line.find_last_not_of(' ') + 1) + "\n"; };
  std::string text;
  for (const std::string_view word : split(words, ' ')) {
    if (line.size() > indent && line.size() + word.size() > columns) {
      text += ended();
      line.assign(indent, ' ');
    }
    line.append(word) += ' ';
  }
  return text + ended();
}

std::string microseconds_text(double us) {
  if (us == 0) return "-";
  return formatted("{:.{}f}", us, us < 100 ? 2 : 1);
}

std::string counted(size_t count, std::string_view noun) {
  return formatted("{} {}{}", count, noun, count == 1 ? "" : "s");
}

}  // namespace tilehound::cli
