// Attention problems: typed, listed in a table or JSON, from a suite or from a model.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "sources/collector.hpp"
#include "sources/listed_row.hpp"
#include "sources/model_config.hpp"

namespace tilehound::sources {

// Meant for read_typed_attention, whether or not it is well formed.
bool is_typed_attention(std::string_view text);

// "attention:heads=32,q=4096,d=128,causal". These throw Cause::kBadInput.
void read_typed_attention(std::string_view text, Collector& collector);

bool is_attention_column(std::string_view name);
bool has_attention_columns(const std::vector<std::string>& names);
bool is_attention_row(const NamedValues& row);
void read_attention_row(const NamedValues& row, const std::string& planned_config, Collector& collector);

// False if there is no attention suite of this name.
bool read_attention_suite(std::string_view name, Collector& collector);

// What one GPU's attention layers run at each of the options' token counts.
void read_model_attention(const ModelConfig& model, Collector& collector);

}  // namespace tilehound::sources
