// Tables and lists of shapes, as people type them and spreadsheets save them.
#include <algorithm>
#include <utility>

#include "sources/importers.hpp"
#include "sources/stated.hpp"
#include "sources/text.hpp"

namespace tilehound::sources {
namespace {

constexpr int kMaxLinesInRow = 100;

// Where a cell stands in its line, in characters.
struct Span {
  size_t begin = 0;
  size_t end = 0;
};

struct Cells {
  std::vector<std::string> values;
  std::vector<Span> spans;
  bool open_quote = false;  // The last cell goes on in the next line.
};

// A separator of ' ' stands for any run of blanks.
Cells split_cells(std::string_view row, char separator) {
  Cells cells;
  std::string cell;
  Span span;
  bool was_quoted = false;
  const auto end_cell = [&] {
    // Spreadsheets keep a number as text behind an apostrophe, or as ="4096".
    const std::string_view value = trimmed(cell);
    if (separator != ' ' || was_quoted || !value.empty()) {
      const size_t first = std::min(value.find_first_not_of("'="), value.size());
      cells.values.emplace_back(value.substr(first, value.find_last_not_of('\'') + 1 - first));
      cells.spans.push_back(span);
    }
    cell.clear();
    was_quoted = false;
  };
  for (const char c : row) {
    if (c == '"' && (was_quoted || is_one_of(trimmed(cell), {"", "="}))) {
      cells.open_quote = !cells.open_quote;
      was_quoted = true;
    } else if (!cells.open_quote && (c == separator || (separator == ' ' && c == '\t'))) {
      end_cell();
      span.begin = span.end + 1;
    } else if (!cell.empty() || c != ' ') {
      cell += c;
    }
    span.end += (c & 0xC0) != 0x80;
  }
  end_cell();
  return cells;
}

struct Header {
  char separator = ',';
  std::vector<std::string> names;
  std::vector<Span> spans;
  std::vector<std::optional<Property>> columns;
  std::vector<const Operation*> operations;  // Whose fields it has, beside or instead of a GEMM's.

  bool has(Property property) const { return std::ranges::count(columns, property) > 0; }
  bool is_field(std::string_view name) const {
    return std::ranges::any_of(operations, [&](const Operation* one) { return is_field_of(one, name); });
  }
};

std::optional<Header> as_header(std::string_view line) {
  if (std::ranges::none_of(line, [](unsigned char c) { return c != 'x' && std::isalpha(c) != 0; })) return {};
  for (const char separator : {',', ';', '\t', '|', ' '}) {
    Cells cells = split_cells(line, separator);
    Header header{separator, std::move(cells.values), std::move(cells.spans)};
    for (const std::string& name : header.names) header.columns.push_back(property_named(name));
    header.operations = operations_of_columns(header.names);
    const bool has_sizes =
        (header.has(Property::kN) && header.has(Property::kK)) || !header.operations.empty();
    if (has_sizes) std::ranges::replace(header.columns, Property::kShape, std::optional<Property>());
    // Between spaces, the words of a title such as "sizes as M N K" must not pass for columns.
    const auto unknown = static_cast<size_t>(std::ranges::count(header.columns, std::optional<Property>()));
    const bool begins_well =
        header.columns.empty() || header.columns.front() || header.is_field(header.names.front());
    if (separator == ' ' && (!has_sizes || (!begins_well && unknown > 1))) continue;
    const bool splits_better = header.names.size() == 1 && line.find_first_of(";\t|") != kNowhere;
    if (has_sizes || (header.has(Property::kShape) && !splits_better)) return header;
  }
  return {};
}

// NumPy writes a header as a comment. "# M N K" only describes the typed shapes that follow.
std::optional<Header> as_commented_header(std::string line) {
  line.front() = ' ';
  std::optional<Header> header = as_header(line);
  if (!header || !header->has(Property::kN) || !header->columns.front()) return {};
  const std::vector<std::optional<Property>> typed = {Property::kM, Property::kN, Property::kK};
  const bool is_remark =
      header->columns == typed || std::ranges::count(header->columns, std::optional<Property>()) > 0;
  return header->separator == ' ' && is_remark ? std::nullopt : header;
}

// Between spaces, a blank cell shows only as a gap. In a short row with one, each cell must begin or end
// where its column's name does.
std::vector<std::string> in_columns(Cells cells, std::string_view row, const Header& header) {
  const std::string_view filled = row.substr(0, row.find_last_not_of(" \t") + 1);
  const bool has_gap = filled.starts_with(' ') || contains(filled, "  ") || contains(filled, "\t");
  if (header.separator != ' ' || cells.values.size() >= header.names.size() || !has_gap) return cells.values;
  std::vector<std::string> placed(header.names.size());
  for (size_t at = 0; at < cells.values.size(); ++at) {
    const Span cell = cells.spans[at];
    const auto lines_up = [&](Span name) { return name.begin == cell.begin || name.end == cell.end; };
    const auto touches = [&](Span name) { return name.begin < cell.end && cell.begin < name.end; };
    const auto column = std::ranges::find_if(header.spans, lines_up);
    if (column == header.spans.end() || std::ranges::count_if(header.spans, touches) > 1 ||
        contains(filled, "\t")) {
      fail(Cause::kBadInput,
           "the row has {} cells and the header {}, and {} is not under one name; write - in each blank cell",
           cells.values.size(), header.names.size(), in_quotes(cells.values[at]));
    }
    placed[column - header.spans.begin()] = std::move(cells.values[at]);
  }
  return placed;
}

// Blank, a rule, a row of empty cells, or Excel's "sep=;".
bool is_filler(std::string_view line) {
  line = trimmed(line);
  return line.find_first_not_of(" \t,;|\"-=:+") == kNowhere || line.starts_with("sep=");
}

class TableReader {
 public:
  TableReader(Input& input, Collector& collector) : input_(input), collector_(collector) {}

  void read() {
    for (int64_t number = input_.line(); const auto raw = input_.next_line(); number = input_.line()) {
      const std::string line = plain_punctuation(*raw);
      const bool commented = line.starts_with('#');
      if (auto header = !commented ? as_header(line) : header_ ? std::nullopt : as_commented_header(line)) {
        begin_table(*std::move(header), number);
      } else if (!is_filler(line) && !is_comment(line)) {
        collector_.attempt(number, [&] { header_ ? read_row(line, number) : read_typed(line, number); });
      }
    }
  }

 private:
  bool is_comment(std::string_view line) const {
    line = trimmed(line);
    if (line.starts_with('"')) line.remove_prefix(1);
    if (!line.starts_with('#')) return line.starts_with("//");
    if (!header_) return true;
    // A row may begin with a spreadsheet's "#REF!", or with a label such as "#3".
    const std::string_view first = line.substr(1, line.find_first_of(",;\t\" ") - 1);
    const bool is_fault = first == "N/A" || first.ends_with('!') || first.ends_with('?');
    return !is_fault && !(starts_with_digit(first) && !header_->columns.front());
  }

  void begin_table(Header header, int64_t number) {
    std::vector<std::string> ignored;
    for (size_t at = 0; at < header.names.size(); ++at) {
      const std::string& name = header.names[at];
      const bool is_field = header.is_field(name);
      if ((header.columns[at] && std::ranges::count(header.columns, header.columns[at]) > 1) ||
          (is_field && std::ranges::count(header.names, column_key(name), column_key) > 1)) {
        fail(Cause::kBadInput, "line {} has two columns for {}; keep one", number, in_quotes(name));
      }
      if (is_field) continue;
      if (!header.columns[at] && !name.empty() && !is_result_column(name)) ignored.push_back(in_quotes(name));
    }
    if (!ignored.empty()) collector_.warn(formatted("ignored columns: {}", join(ignored, ", ")));
    header_ = std::move(header);
  }

  void read_typed(std::string_view line, int64_t number) {
    const std::string_view text = trimmed(line.substr(0, line.find('#')));
    if (const Operation* operation = operation_of_text(text); operation != nullptr && contains(text, "="))
      return read_stated_text(*operation, text, collector_);
    if (!collector_.found_anything() && !looks_typed(line)) return skip_note(line, number);
    collector_.add(typed_product(text));
  }

  // Adds to `row` the lines that a quoted cell goes on in.
  Cells whole_row(std::string& row) {
    for (int lines = 1;; ++lines) {
      Cells cells = split_cells(row, header_->separator);
      if (!cells.open_quote) return cells;
      const auto more =
          lines < kMaxLinesInRow && row.size() < Input::kWindow ? input_.next_line() : std::nullopt;
      if (!more) fail(Cause::kBadInput, "a quote opens here and is not closed; close or remove it");
      row += '\n' + plain_punctuation(*more);
    }
  }

  void read_row(std::string line, int64_t number) {
    Cells found = whole_row(line);
    while (!found.values.empty() && found.values.back().empty()) found.values.pop_back();
    if (is_note(found.values)) return skip_note(line, number);
    if (contains(", ", {&header_->separator, 1})) refuse_cut_number(line, header_->separator);
    std::vector<std::string> cells = in_columns(std::move(found), line, *header_);
    if (cells.size() > header_->columns.size()) {
      fail(Cause::kBadInput, "the row has {} cells and the header {}; quote a cell that holds a {}",
           cells.size(), header_->columns.size(), in_quotes({&header_->separator, 1}));
    }
    NamedValues row;
    for (size_t at = 0; at < cells.size(); ++at) {
      const std::string& name = header_->names[at];
      if (header_->columns[at] || is_result_column(name) || header_->is_field(name))
        row.emplace_back(name, std::move(cells[at]));
    }
    read_listed_row(row, collector_);
  }

  // A total, or a heading or remark alone in the first cell.
  static bool is_note(const std::vector<std::string>& cells) {
    if (cells.empty() || is_one_of(lowercase(cells.front()), {"total", "total:", "totals", "sum"}))
      return true;
    return cells.size() == 1 && !looks_typed(cells.front());
  }

  void skip_note(std::string_view line, int64_t number) {
    collector_.warn(
        formatted("line {} is not a shape, and is skipped: {}", number, in_quotes(trimmed(line))));
  }

  Input& input_;
  Collector& collector_;
  std::optional<Header> header_;
};

}  // namespace

bool is_table(std::string_view head) {
  return std::ranges::any_of(words(head, "\n"), [](std::string_view line) {
    return looks_typed(line) || (operation_of_text(line) != nullptr && contains(line, "=")) ||
           as_header(plain_punctuation(line));
  });
}

void read_table(Input& input, Collector& collector) { TableReader(input, collector).read(); }

}  // namespace tilehound::sources
