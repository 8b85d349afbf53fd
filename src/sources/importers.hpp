// One reader for each kind of source, and how each is told from the first part of a file. A reader reports a
// bad row to the collector and goes on; it throws Cause::kBadInput when the rest of the source is of no use.
#pragma once

#include <string_view>

#include "sources/collector.hpp"
#include "sources/input.hpp"

namespace tilehound::sources {

void read_suite(std::string_view name, Collector& collector);

// CSV with a header, or one typed shape on each line.
bool is_table(std::string_view head);
void read_table(Input& input, Collector& collector);

// The log of cuBLAS, of cuBLASLt, or both, amid a program's own output.
bool is_log(std::string_view head);
void read_log(Input& input, Collector& collector);

bool is_tunable_op(std::string_view head);
void read_tunable_op(Input& input, Collector& collector);

// A profiler trace, a model's config, or a list of problems.
bool is_json(std::string_view head);
void read_json(Input& input, Collector& collector);

}  // namespace tilehound::sources
