// Problems of any registered operation, stated by its fields: typed, in a row, or as one of its suites. A
// GEMM can be stated in many more ways, which product.hpp reads.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "ops/operation.hpp"
#include "sources/collector.hpp"
#include "sources/listed_row.hpp"

namespace tilehound::sources {

// Which operation a text, well formed or not, or a row is for. Null for a GEMM, or none.
const Operation* operation_of_text(std::string_view text);
const Operation* operation_of_row(const NamedValues& row);
// Those, but for GEMM, whose required fields a table's header has.
std::vector<const Operation*> operations_of_columns(const std::vector<std::string>& names);

// False for a null operation.
bool is_field_of(const Operation* operation, std::string_view column);

// "NAME:FIELD=VALUE,...". These throw Cause::kBadInput.
void read_stated_text(const Operation& operation, std::string_view text, Collector& collector);
void read_stated_row(const Operation& operation, const NamedValues& row, const std::string& planned_config,
                     Collector& collector);
void read_stated_suite(const Suite& suite, Collector& collector);

}  // namespace tilehound::sources
