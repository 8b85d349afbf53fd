#include "ops/family.hpp"

#include <algorithm>
#include <array>
#include <deque>
#include <mutex>
#include <nlohmann/json.hpp>

#include "base/error.hpp"
#include "base/files.hpp"
#include "ops/fields.hpp"

namespace tilehound {
namespace {

constexpr int kManifestFormat = 1;

using Manifest = nlohmann::json;

// The library's own errors name neither the key nor the value.
template <class Value>
Value member_as(const Manifest& object, const char* key, const char* expected) {
  if (!object.contains(key)) fail(Cause::kBadInput, "\"{}\" is missing; expected {}", key, expected);
  try {
    auto value = object[key].get<Value>();
    // A number that does not fit would be cut without a word.
    if (Manifest(value) == object[key]) return value;
  } catch (const Manifest::exception&) {
    // It is of another type.
  }
  fail(Cause::kBadInput, "\"{}\" is {:.80}; expected {}", key, object[key].dump(), expected);
}

// Names from a manifest become C++ source and config text, so nothing but an identifier may pass.
std::string identifier(const Manifest& object, const char* key) {
  auto name = member_as<std::string>(object, key, "a name in quotes");
  const bool plain = name.find_first_not_of("abcdefghijklmnopqrstuvwxyz0123456789_") == std::string::npos;
  if (name.empty() || !plain || name.front() < 'a') {
    fail(Cause::kBadInput, "the {} \"{}\" is not a lower-case identifier", key, name);
  }
  return name;
}

std::vector<std::string> texts_of(const Manifest& manifest, const char* key) {
  if (!manifest.contains(key)) return {};
  return member_as<std::vector<std::string>>(manifest, key, "a list of texts");
}

// Other keys are the author's own, but these would be lost without a word.
void refuse_misspelt_keys(const Manifest& manifest) {
  for (const auto& [wrong, right] :
       {std::pair{"hint", "hints"}, {"inherit", "inherits"}, {"retire", "retired"}}) {
    if (manifest.contains(wrong)) fail(Cause::kBadInput, "it has \"{}\"; expected \"{}\"", wrong, right);
  }
}

// `folder` is where the family's files lie among the headers, with a slash at its end.
Family parse_manifest(const std::string& text, const std::string& folder,
                      const std::map<std::string, std::string>& own_files) {
  const auto manifest = Manifest::parse(text);
  if (const int format = member_as<int>(manifest, "format", "1"); format != kManifestFormat) {
    fail(Cause::kBadInput, "its format is {}; this version of tilehound reads {}", format, kManifestFormat);
  }
  refuse_misspelt_keys(manifest);
  const auto compute =
      member_as<std::array<int, 2>>(manifest, "compute", "the least and the most, such as [80, 90]");
  Family family{.name = identifier(manifest, "name"),
                .operation = identifier(manifest, "operation"),
                .min_compute = compute[0],
                .max_compute = compute[1],
                .source_path = folder + member_as<std::string>(manifest, "source", "a file's name")};
  if (!own_files.contains(family.source_path) && !jit::embedded_files().contains(family.source_path)) {
    fail(Cause::kBadInput, "its source {} is not a .cuh or .h file beside it", manifest.at("source").dump());
  }
  for (const Manifest& entry : member_as<std::vector<Manifest>>(manifest, "knobs", "a list of knobs")) {
    Knob knob{identifier(entry, "name"),
              member_as<std::vector<int>>(entry, "values", "a list of whole numbers"),
              member_as<std::string>(entry, "meaning", "a text")};
    if (knob.values.empty()) fail(Cause::kBadInput, "the knob {} has no values", knob.name);
    if (std::ranges::count(family.knobs, knob.name, &Knob::name) > 0)
      fail(Cause::kBadInput, "the knob {} is declared twice", knob.name);
    family.knobs.push_back(std::move(knob));
  }
  family.retired = texts_of(manifest, "retired");
  family.headers = jit::collect_headers(family.source_path, own_files, family.operation + "/launch.h");
  return family;
}

// With a slash at its end.
std::string folder_of(const Family& builtin) {
  return builtin.source_path.substr(0, builtin.source_path.rfind('/') + 1);
}

// A copy of a built-in family names its files by their old paths, which would lead to the originals.
void include_own_files(FamilyFiles& files) {
  for (auto& [path, text] : files) {
    for (const Family* builtin : builtin_families()) {
      const std::string prefix = "#include \"" + folder_of(*builtin);
      for (size_t at = text.find(prefix); at != std::string::npos; at = text.find(prefix, at + 1)) {
        const size_t name = at + prefix.size();
        if (files.contains(text.substr(name, text.find('"', name) - name))) {
          text.replace(at, prefix.size(), "#include \"");
        }
      }
    }
  }
}

// The one that the manifest names, or else one whose knobs the family has all of.
const Family* base_of(const Family& family, const nlohmann::json& manifest) {
  const bool named = manifest.contains("inherits");
  if (named && manifest["inherits"].is_null()) return nullptr;
  const auto has_knob = [&](const Knob& knob) {
    return std::ranges::count(family.knobs, knob.name, &Knob::name);
  };
  for (const Family* builtin : builtin_families()) {
    if (builtin->operation != family.operation) continue;
    if (named ? manifest["inherits"] == builtin->name : std::ranges::all_of(builtin->knobs, has_knob)) {
      return builtin;
    }
  }
  if (!named) return nullptr;
  fail(Cause::kBadInput, "it inherits {}, which is no built-in family for {}", manifest["inherits"].dump(),
       family.operation);
}

struct LoadedFamilies {
  std::mutex mutex;
  std::deque<Family> families;  // The newest first. A deque never moves its elements.
};

LoadedFamilies& loaded_families() {
  static LoadedFamilies loaded;
  return loaded;
}

std::string list_values(const Knob& knob) {
  std::vector<int> sorted = knob.values;
  std::ranges::sort(sorted);
  std::vector<std::string> values(sorted.size());
  std::ranges::transform(sorted, values.begin(), [](int value) { return std::to_string(value); });
  return join(values, ", ");
}

void set_knob(Config& config, std::string_view name, std::string_view text) {
  const std::vector<Knob>& knobs = config.family->knobs;
  const auto knob = std::ranges::find(knobs, name, &Knob::name);
  if (knob == knobs.end()) {
    if (std::ranges::count(config.family->retired, name) > 0) return;
    std::vector<std::string> names(knobs.size());
    std::ranges::transform(knobs, names.begin(), &Knob::name);
    fail(Cause::kBadInput, "{} has no knob \"{}\"; it has {}", config.family->name, name, join(names, ", "));
  }
  const int value = parse_number<int>(name, text);
  if (std::ranges::find(knob->values, value) == knob->values.end()) {
    fail(Cause::kBadInput, "{} is {}; expected one of {}", name, value, list_values(*knob));
  }
  config.values[knob - knobs.begin()] = value;
}

}  // namespace

const std::vector<const Family*>& builtin_families() {
  // Never freed: background compiles may still use a family while the process exits.
  static const auto* const families = [] {
    auto* found = new std::vector<const Family*>;
    for (const auto& [path, text] : jit::embedded_files()) {
      if (!path.ends_with(kManifestName)) continue;
      found->push_back(
          new Family(parse_manifest(text, path.substr(0, path.size() - kManifestName.size()), {})));
    }
    return found;
  }();
  return *families;
}

const Family& find_family(std::string_view name) {
  std::vector<std::string> names;
  for (const Family* family : builtin_families()) {
    if (family->name == name) return *family;
    names.push_back(family->name);
  }
  const std::lock_guard lock(loaded_families().mutex);
  for (const Family& family : loaded_families().families) {
    if (family.name == name) return family;
    names.push_back(family.name);
  }
  fail(Cause::kBadInput, "the kernel family is \"{}\"; expected one of {}", name, join(names, ", "));
}

bool is_builtin(const Family& family) { return std::ranges::count(builtin_families(), &family) > 0; }

FamilyFiles read_family_files(const std::filesystem::path& folder) {
  FamilyFiles files{{std::string(kManifestName), read_file(folder / kManifestName)}};
  for (const auto& entry : std::filesystem::recursive_directory_iterator(folder)) {
    const std::string name = entry.path().lexically_relative(folder);
    // Editors and macOS leave hidden files beside a source.
    const bool hidden = name.starts_with('.') || name.find("/.") != std::string::npos;
    const bool source = !hidden && (name.ends_with(".cuh") || name.ends_with(".h"));
    if (source && name.find_first_of("\"\n") == std::string::npos) files[name] = read_file(entry.path());
  }
  for (auto& [name, text] : files) {
    constexpr std::string_view kByteOrderMark = "\xEF\xBB\xBF";
    if (text.starts_with(kByteOrderMark)) text.erase(0, kByteOrderMark.size());
    std::erase(text, '\r');
  }
  return files;
}

FamilyFiles copy_of(const Family& builtin) {
  const std::string folder = folder_of(builtin);
  FamilyFiles files{
      {std::string(kManifestName), jit::embedded_files().at(folder + std::string(kManifestName))}};
  for (const auto& [path, text] : builtin.headers->files) {
    if (path.starts_with(folder)) {
      files[path.substr(folder.size())] = text;
    } else if (path.starts_with(builtin.operation + "/") && path.ends_with(".cuh")) {
      files[path] = text;
    }
  }
  include_own_files(files);
  return files;
}

Family make_family(FamilyFiles files) {
  const auto text = files.extract(std::string(kManifestName));
  if (!text) fail(Cause::kBadInput, "there is no {}", kManifestName);
  include_own_files(files);
  try {
    Family family = parse_manifest(text.mapped(), "", files);
    if (std::ranges::count(builtin_families(), family.name, &Family::name) > 0) {
      fail(Cause::kBadInput, "the name {} belongs to a built-in family", family.name);
    }
    const auto manifest = nlohmann::json::parse(text.mapped());
    family.base = base_of(family, manifest);
    family.hints = texts_of(manifest, "hints");
    for (const std::string& hint : family.hints) with_settings(default_config(family), hint);
    return family;
  } catch (const nlohmann::json::exception& error) {
    throw Error(Cause::kBadInput, error.what());
  }
}

const Family& load_family(const std::filesystem::path& folder) {
  FamilyFiles files = read_family_files(folder);
  try {
    Family family = make_family(std::move(files));
    const std::lock_guard lock(loaded_families().mutex);
    return loaded_families().families.emplace_front(std::move(family));
  } catch (const Error& error) {
    fail(Cause::kBadInput, "{}: {}", (folder / kManifestName).string(), error.what());
  }
}

std::string to_string(const Config& config) {
  std::string text = config.family->name;
  for (size_t i = 0; i < config.values.size(); ++i) {
    text += formatted("{}{}={}", i == 0 ? ':' : ',', config.family->knobs[i].name, config.values[i]);
  }
  return text;
}

Config parse_config(std::string_view text) {
  const Record record = parse_record(text);
  return with_settings(default_config(find_family(record.name)), record.rest);
}

Config with_settings(Config config, std::string_view settings) {
  for (const auto& [name, value] : parse_assignments(settings)) set_knob(config, name, value);
  return config;
}

Config default_config(const Family& family) {
  Config config{.family = &family};
  for (const Knob& knob : family.knobs) config.values.push_back(knob.values.front());
  return config;
}

bool runs_on(const Family& family, int compute) {
  return compute >= family.min_compute && compute <= family.max_compute;
}

bool has_declared_values(const Config& config) {
  return std::ranges::equal(config.family->knobs, config.values, [](const Knob& knob, int value) {
    return std::ranges::find(knob.values, value) != knob.values.end();
  });
}

jit::Program instantiate(const Config& config, std::string_view operation_header, std::string_view constants,
                         std::string architecture) {
  std::string source =
      formatted("#include \"{}\"\nnamespace tilehound {{\nstruct Config {{\n{}", operation_header, constants);
  for (size_t i = 0; i < config.values.size(); ++i) {
    source += formatted("  static constexpr int {} = {};\n", config.family->knobs[i].name, config.values[i]);
  }
  source += formatted("}};\n}}\n#include \"{}\"\n", config.family->source_path);
  return {std::move(source), config.family->headers, std::move(architecture)};
}

}  // namespace tilehound
