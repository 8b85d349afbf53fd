#include "sources/listed_row.hpp"

#include "sources/stated.hpp"
#include "sources/text.hpp"

namespace tilehound::sources {
namespace {

// Only `plan` prints both. Other commands' configs are results, and no request.
std::string planned_config(const NamedValues& row) {
  return cell_named(row, "rank").empty() ? "" : cell_named(row, "config");
}

}  // namespace

std::string cell_named(const NamedValues& row, std::string_view name) {
  const std::optional<Property> property = property_named(name);
  for (const auto& [key, value] : row) {
    if (property ? property_named(key) == property : column_key(key) == column_key(name))
      return lowercase(trimmed(value));
  }
  return "";
}

bool is_result_column(std::string_view name) {
  return name.ends_with("_us") ||
         is_one_of(name, {"rank", "config", "speedup", "noise", "mode", "gpu", "sms", "batch_invariant",
                          "objective", "kernel", "status", "reason", "unsupported", "candidates",
                          "source_hash", "driver", "compiler", "vendor", "command"});
}

void read_listed_row(const NamedValues& row, Collector& collector) {
  if (const Operation* operation = operation_of_row(row))
    return read_stated_row(*operation, row, planned_config(row), collector);
  std::vector<Statement> statements;
  std::string obstacle;
  for (const auto& [key, value] : row) {
    if (const std::optional<Property> property = property_named(key))
      statements.push_back({*property, std::string(trimmed(value))});
    if (key == "unsupported") obstacle = value;
  }
  Product product = stated_product(statements);
  product.obstacle = obstacle;
  product.planned_config = planned_config(row);
  collector.add(product);
}

}  // namespace tilehound::sources
