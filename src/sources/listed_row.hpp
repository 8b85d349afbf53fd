// What the rows of a table and the objects of a JSON list have in common.
#pragma once

#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "sources/collector.hpp"

namespace tilehound::sources {

// A row's cells, or an object's members, by name.
using NamedValues = std::vector<std::pair<std::string, std::string>>;

// In lower case, and under any of a property's names. Empty if the row has no such cell.
std::string cell_named(const NamedValues& row, std::string_view name);

// Whether tilehound's own commands print it beside a problem.
bool is_result_column(std::string_view name);

// A problem of any operation. Throws Cause::kBadInput.
void read_listed_row(const NamedValues& row, Collector& collector);

}  // namespace tilehound::sources
