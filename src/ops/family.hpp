// A family is one kernel source and the manifest of its knobs. A config gives each knob a value.
#pragma once

#include <array>
#include <bit>
#include <filesystem>
#include <map>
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

  std::vector<std::string> retired;  // Knobs that it once had. A config's text may still name them.

  // Only for a family from outside.
  const Family* base = nullptr;    // The built-in family whose cost model it inherits, if any.
  std::vector<std::string> hints;  // Settings, as "stages=5,store=1", that are worth trying on a fast config.
};

constexpr std::string_view kManifestName = "family.json";

// A manifest and its sources, by their paths in the family's folder. A file there stands in for the built-in
// header with the same path.
using FamilyFiles = std::map<std::string, std::string>;

// Families live as long as the process.
const std::vector<const Family*>& builtin_families();
const Family& find_family(std::string_view name);

bool is_builtin(const Family& family);

FamilyFiles read_family_files(const std::filesystem::path& folder);

// A built-in family's files, with the device code that it shares with others of its operation.
FamilyFiles copy_of(const Family& builtin);

// Throws Cause::kBadInput. find_family does not learn of it.
Family make_family(FamilyFiles files);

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

// `config`, changed by `settings` such as "stages=5,store=1". Throws Cause::kBadInput.
Config with_settings(Config config, std::string_view settings);
Config default_config(const Family& family);

// The few lines that instantiate a family: a struct Config with the knobs and the operation's `constants`,
// which may use names from `operation_header`, and then the family's source.
jit::Program instantiate(const Config& config, std::string_view operation_header, std::string_view constants,
                         std::string architecture);

bool runs_on(const Family& family, int compute);
bool has_declared_values(const Config& config);

// The build turns each family.json into a struct with an int for each knob, in "knobs/<family>.hpp".
template <class Knobs>
using KnobValues = std::array<int, sizeof(Knobs) / sizeof(int)>;

template <class Knobs>
Knobs knobs_of(const Config& config) {
  KnobValues<Knobs> values{};
  for (size_t i = 0; i < values.size(); ++i) values[i] = config.values[i];
  return std::bit_cast<Knobs>(values);
}

template <class Knobs>
Config config_of(const Family& family, const Knobs& knobs) {
  const auto values = std::bit_cast<KnobValues<Knobs>>(knobs);
  return {&family, {values.begin(), values.end()}};
}

}  // namespace tilehound
