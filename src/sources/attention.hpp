// The attention that a model or a trace calls.
#pragma once

#include <cstdint>
#include <string>

#include "ops/attention/shape.hpp"
#include "sources/collector.hpp"

namespace tilehound::sources {

// One call as a model or a trace has it, before it is known whether tilehound can run it.
struct AttentionCall {
  attention::Shape shape;  // Without its kind.
  int64_t head_size = 0;
  int64_t value_size = 0;
  std::string dtype;
  std::string obstacle;  // Why it cannot run, where only the importer can tell.
  Origin origin;
};

// False if it is listed as unsupported.
bool add_attention_call(const AttentionCall& call, Collector& collector);

}  // namespace tilehound::sources
