// A family is one kernel source and the manifest of its knobs. A config gives each knob a value.
#pragma once

#include <filesystem>
#include <string>
#include <string_view>
#include <vector>

#include "jit/program.hpp"

namespace tilehound {

struct Knob {
  std::string name;
  std::vector<int> values;  // The first is the default.
  std::string meaning;
};

struct Family {
  std::string name;
  std::string operation;
  int min_compute = 0;
  int max_compute = 0;
  std::vector<Knob> knobs;
  std::string source_path;  // Among `headers`.
  jit::HeadersPtr headers;  // Its hash identifies this version of the family's source.
};

// Families live as long as the process.
const std::vector<const Family*>& builtin_families();
const Family& find_family(std::string_view name);

// Reads family.json and the sources beside it, and makes the family known to find_family.
const Family& load_family(const std::filesystem::path& folder);

struct Config {
  const Family* family = nullptr;
  std::vector<int> values;  // In the order of family->knobs.

  bool operator==(const Config&) const = default;
};

// "hopper:tile_m=128,tile_n=256,...", with every knob. Parsing gives knobs that are left out their default.
std::string to_string(const Config& config);
Config parse_config(std::string_view text);

// The few lines that instantiate a family: a struct Config with the knobs and the operation's `constants`,
// which may use names from `operation_header`, and then the family's source.
jit::Program instantiate(const Config& config, std::string_view operation_header, std::string_view constants,
                         std::string architecture);

}  // namespace tilehound
