#include "sources/stated.hpp"

#include <algorithm>

#include "ops/gemm/operation.hpp"
#include "sources/text.hpp"

namespace tilehound::sources {
namespace {

const Operation* first_operation(const auto& fits) {
  for (const Operation* operation : operations()) {
    if (operation != &gemm::kOperation && fits(*operation)) return operation;
  }
  return nullptr;
}

void warn_of_product_options(const Operation& operation, Collector& collector) {
  const Options& options = collector.options();
  const std::pair<const char*, bool> flags[] = {
      {"--out-dtype", !options.out_dtype.empty()},   {"--layout", !options.layout.empty()},
      {"--epilogue", !options.epilogue.empty()},     {"--scales", !options.scales.empty()},
      {"--accumulate", !options.accumulate.empty()}, {"--groups", options.groups > 0}};
  for (const auto& [flag, given] : flags) {
    if (given) collector.warn(formatted("{} is not applied to {}", flag, operation.title));
  }
}

void warn_unless_dtype_option_is(std::string_view stated, Collector& collector) {
  if (const std::string& option = collector.options().dtype; !option.empty() && option != stated)
    collector.warn(formatted("--dtype {} is not applied where the source states its own", option));
}

// As the operation's own text has it. `value` is empty for a name that stands alone.
std::string assignment(const Operation& operation, const std::string& name, const std::string& value) {
  const auto field = std::ranges::find(operation.fields, name, &Field::name);
  if (value.empty()) return name;
  if (field == operation.fields.end()) return formatted("{}={}", name, value);
  if (field->kind == Field::kType) return formatted("{}={}", name, known_dtype(value).value_or(value));
  if (field->kind != Field::kFlag) return formatted("{}={}", name, value);
  const bool is_set = is_one_of(value, {"true", "yes", "1", "1.0"});  // pandas adds the point beside a blank.
  if (!is_set && !is_one_of(value, {"false", "no", "0", "0.0"}))
    fail(Cause::kBadInput, "{} is {}; expected true or false", name, in_quotes(value));
  return formatted("{}={}", name, is_set ? 1 : 0);
}

// `values` are in lower case. Beside the operation's fields, they may have "calls" and a bare type.
void add_stated(const Operation& operation, const NamedValues& values, const std::string& planned_config,
                Collector& collector) {
  std::vector<std::string> assignments;
  int64_t calls = 1;
  bool has_dtype = false;
  for (auto [name, value] : values) {
    if (value.empty() && known_dtype(name)) value = std::exchange(name, "dtype");
    if (name == "dtype") {
      has_dtype = true;
      warn_unless_dtype_option_is(known_dtype(value).value_or(value), collector);
    }
    if (name == "calls") {
      calls = parse_count(name, value, kMaxCalls);
    } else {
      assignments.push_back(assignment(operation, name, value));
    }
  }
  if (!has_dtype && !collector.options().dtype.empty() && is_field_of(&operation, "dtype"))
    assignments.push_back("dtype=" + collector.options().dtype);
  warn_of_product_options(operation, collector);
  const auto problem = [&] {
    return parse_problem(formatted("{}:{}", operation.name, join(assignments, ",")));
  };
  if (collector.options().tokens.empty() || !is_field_of(&operation, "tokens") ||
      std::ranges::count(values, "tokens", &NamedValues::value_type::first) > 0)
    return collector.add(problem(), calls, planned_config);
  assignments.emplace_back();
  for (const int64_t tokens : collector.token_counts()) {
    assignments.back() = formatted("tokens={}", tokens);
    collector.add(problem(), calls, planned_config, {.pass = {tokens}});
  }
}

}  // namespace

const Operation* operation_of_text(std::string_view text) {
  const std::string name = lowercase(trimmed(text).substr(0, trimmed(text).find(':')));
  return first_operation([&](const Operation& one) { return contains(text, ":") && one.name == name; });
}

std::vector<const Operation*> operations_of_columns(const std::vector<std::string>& names) {
  std::vector<const Operation*> found = operations();
  std::erase_if(found, [&](const Operation* operation) {
    return operation == &gemm::kOperation || std::ranges::any_of(operation->fields, [&](const Field& field) {
             return field.required && std::ranges::count(names, column_key(field.name), column_key) == 0;
           });
  });
  return found;
}

const Operation* operation_of_row(const NamedValues& row) {
  const std::string name = cell_named(row, "op");
  const bool is_product = !cell_named(row, "n").empty() || !cell_named(row, "shape").empty();
  if (!name.empty() || is_product)
    return first_operation([&](const Operation& one) { return one.name == name; });
  // Operations share fields, such as heads.
  const auto filled = [&](const Operation* operation) {
    return operation == &gemm::kOperation ? 0
                                          : std::ranges::count_if(operation->fields, [&](const Field& field) {
                                              return field.required && !cell_named(row, field.name).empty();
                                            });
  };
  // Routing's are all among those of a mixture of experts.
  const Operation* likeliest = std::ranges::max(operations(), {}, [&](const Operation* operation) {
    const auto count = filled(operation);
    return std::pair(count, count == std::ranges::count(operation->fields, true, &Field::required));
  });
  return filled(likeliest) > 0 ? likeliest : nullptr;
}

bool is_field_of(const Operation* operation, std::string_view column) {
  return operation != nullptr && std::ranges::any_of(operation->fields, [&](const Field& field) {
           return column_key(field.name) == column_key(column);
         });
}

void read_stated_text(const Operation& operation, std::string_view text, Collector& collector) {
  const std::string fields = lowercase(text.substr(text.find(':') + 1));
  NamedValues values;
  for (const std::string_view field : words(fields, ",;")) {
    const size_t equals = field.find('=');
    const std::string_view value = equals == kNowhere ? "" : trimmed(field.substr(equals + 1));
    if (!trimmed(field).empty())
      values.emplace_back(trimmed(value.empty() ? field : field.substr(0, equals)), value);
  }
  add_stated(operation, values, "", collector);
}

void read_stated_row(const Operation& operation, const NamedValues& row, const std::string& planned_config,
                     Collector& collector) {
  if (const std::string reason = cell_named(row, "unsupported"); !reason.empty())
    return collector.add_unsupported({{{"op", std::string(operation.name)}}, 1, reason});
  NamedValues values;
  for (const Field& field : operation.fields) {
    std::string value = cell_named(row, field.name);
    if (is_one_of(value, {"", "none"})) continue;
    if (field.kind == Field::kSize && value != "0")
      value = std::to_string(parse_count(field.name, value, kMaxCalls));
    std::ranges::replace(value, ',', ' ');  // A cell of several words.
    values.emplace_back(field.name, value);
  }
  if (const std::string calls = cell_named(row, "calls"); !calls.empty()) values.emplace_back("calls", calls);
  // A table of several operations leaves a GEMM's own cells empty.
  for (const Field& field : gemm::kOperation.fields) {
    if (!is_field_of(&operation, field.name) && !is_one_of(cell_named(row, field.name), {"", "none"}))
      collector.warn(formatted("{} is not applied to {}", field.name, operation.title));
  }
  add_stated(operation, values, planned_config, collector);
}

void read_stated_suite(const Suite& suite, Collector& collector) {
  for (const ProblemPtr& problem : suite.problems()) {
    for (const auto& [name, value] : problem->fields()) {
      if (name == "dtype") warn_unless_dtype_option_is(std::get<std::string>(value), collector);
    }
    warn_of_product_options(problem->operation(), collector);
    collector.add(problem, 1);
  }
}

}  // namespace tilehound::sources
