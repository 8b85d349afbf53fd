#include "sources/sources.hpp"

#include <algorithm>
#include <filesystem>
#include <nlohmann/json.hpp>

#include "ops/gemm/shape.hpp"
#include "sources/importers.hpp"
#include "sources/model.hpp"
#include "sources/stated.hpp"
#include "sources/text.hpp"

namespace tilehound::sources {
namespace {

constexpr size_t kMaxTokenCounts = 20'000;

// The batch sizes for which vLLM captures CUDA graphs by default, then usual sizes of a prefill chunk.
std::vector<int64_t> serving_tokens() {
  std::vector<int64_t> tokens = {1, 2, 4};
  for (int64_t count = 8; count <= 512; count += count < 256 ? 8 : 16) tokens.push_back(count);
  tokens.insert(tokens.end(), {1024, 2048, 4096, 8192});
  return tokens;
}

void read_by_content(Input& input, Collector& collector) {
  // A log may begin with any amount of the program's own output, which may look like any other format.
  for (bool at_start = true; !input.peek().empty(); at_start = false) {
    const std::string_view head = input.peek();
    if (is_log(head)) return read_log(input, collector);
    if (at_start) {
      if (is_json(head)) return read_json(input, collector);
      if (is_tunable_op(head)) return read_tunable_op(input, collector);
      if (is_table(head)) return read_table(input, collector);
    }
    input.skip(head.size() < Input::kWindow ? head.size() : head.size() - Input::kWindow / 16);
  }
}

void read_stream(const std::string& path, Collector& collector) {
  Input input(path);
  read_by_content(input, collector);
  if (input.cut_short())
    collector.error(0, "the gzip data ends early, so shapes may be missing; copy it again");
  if (!collector.found_anything()) {
    fail(
        Cause::kBadInput,
        "no shapes found; expected lines of MxNxK, a table with columns m, n and k, a model's config.json, a "
        "cuBLAS or cuBLASLt log, a TunableOp file, a PyTorch trace or a CUTLASS problem list");
  }
}

// A model's folder has its config. That of a diffusers pipeline has a folder for each of its models.
void read_folder(const std::filesystem::path& folder, Collector& collector) {
  std::error_code ignored;
  std::vector<std::filesystem::path> configs = {folder / "config.json"};
  if (std::filesystem::exists(folder / "model_index.json", ignored)) {
    const Json index = read_json_file(folder / "model_index.json");
    configs.clear();
    for (const auto& [name, part] : index.items()) {
      const bool is_model =
          part.is_array() && !part.empty() && is_one_of(scalar_text(part[0]), {"diffusers", "transformers"});
      if (is_model) configs.push_back(folder / name / "config.json");
    }
  }
  std::erase_if(configs, [&](const auto& config) { return !std::filesystem::exists(config, ignored); });
  if (configs.empty() && !read_checkpoint(folder, collector))
    fail(Cause::kBadInput, "the folder has no config.json; name a file in it");
  for (const std::filesystem::path& config : configs) {
    collector.begin_source(config);
    collector.attempt(0, [&] { read_stream(config, collector); });
  }
}

// "owner/name", unless it looks like a mistyped path.
bool is_hub_id(const std::string& source) {
  const std::filesystem::path path = lowercase(source);
  std::error_code ignored;
  return std::ranges::count(source, '/') == 1 && words(source, "/.").size() > 1 &&
         !contains("/.", source.substr(0, 1)) &&
         path.string().find_first_not_of("abcdefghijklmnopqrstuvwxyz0123456789-_./") == kNowhere &&
         !is_one_of(path.extension().string(),
                    {".csv", ".tsv", ".txt", ".log", ".json", ".gz", ".safetensors"}) &&
         !std::filesystem::exists(std::filesystem::path(source).parent_path(), ignored);
}

void read_source(const std::string& source, Collector& collector) {
  namespace fs = std::filesystem;
  if (source == "-") return read_stream(source, collector);
  if (const std::string name = lowercase(source); name.starts_with("suite:")) {
    return read_suite(name.substr(6), collector);
  }
  std::error_code failure;
  const fs::file_status status = fs::status(source, failure);
  if (fs::is_directory(status)) return read_folder(source, collector);
  if (fs::exists(status) && fs::path(source).filename() == "model_index.json")
    return read_folder(fs::path(source).parent_path(), collector);
  if (fs::exists(status) && source.ends_with(".safetensors") && read_checkpoint(source, collector)) return;
  if (fs::exists(status) || failure == std::errc::permission_denied) return read_stream(source, collector);

  if (is_hub_id(source)) return read_folder(fetch_model(source, collector.options()), collector);
  if (const Operation* operation = operation_of_text(source))
    return read_stated_text(*operation, source, collector);
  if (lowercase(source).starts_with("gemm:")) return collector.add(typed_product(source));
  const std::string extension = fs::path(source).extension();
  // An epilogue may divide, or have a decimal point.
  const bool has_dot = extension.size() > 1 && !is_digit(extension[1]);
  const bool names_file = !contains(source, "epilogue=") && (contains(source, "/") || has_dot);
  if (!names_file && contains(source, "=") && source.find(':') < source.find('=') &&
      !starts_with_digit(source))
    find_operation(lowercase(parse_record(source).name));  // Its error names them all.
  if (names_file || !(looks_typed(source) || starts_with_digit(source))) {
    fail(Cause::kBadInput,
         "no such file; a source is MxNxK, OPERATION:FIELDS, suite:NAME, a file, a model's folder or hub id, "
         "or -");
  }
  collector.add(typed_product(source));
}

}  // namespace

std::vector<int64_t> parse_tokens(const std::string& text) {
  std::vector<int64_t> tokens;
  const auto add = [&](int64_t count) {
    if (std::ranges::find(tokens, count) == tokens.end()) tokens.push_back(count);
  };
  for (const std::string_view word : words(text, ",; \t\n")) {
    if (lowercase(word) == "serving") {
      std::ranges::for_each(serving_tokens(), add);
    } else if (plain_number(word) && !word.starts_with('0')) {  // "1,024" is not 1 and 24.
      add(parse_count("a count in --tokens", word, gemm::kMaxExtent));
    } else {
      fail(Cause::kBadInput, "--tokens has {}; expected counts such as 1,16,512, or serving",
           in_quotes(word));
    }
    if (tokens.size() > kMaxTokenCounts)
      fail(Cause::kBadInput, "--tokens has over {} counts", kMaxTokenCounts);
  }
  if (tokens.empty())
    fail(Cause::kBadInput, "--tokens is empty; expected counts such as 1,16,512, or serving");
  return tokens;
}

std::vector<int64_t> parse_contexts(const std::string& text) {
  constexpr size_t kMostContexts = 100;
  std::vector<int64_t> contexts;
  for (const std::string_view word : words(text, ",; \t\n")) {
    if (!plain_number(word) || word.starts_with('0')) {
      fail(Cause::kBadInput, "--context has {}; expected lengths such as 4096,32768", in_quotes(word));
    }
    const int64_t length = parse_count("a length in --context", word, gemm::kMaxExtent);
    if (std::ranges::count(contexts, length) == 0) contexts.push_back(length);
  }
  if (contexts.empty() || contexts.size() > kMostContexts) {
    fail(Cause::kBadInput, "--context has {} lengths; expected 1 to {}", contexts.size(), kMostContexts);
  }
  return contexts;
}

Workload read(const std::vector<std::string>& sources, const Options& options) {
  Collector collector(options);
  for (const std::string& source : sources) {
    collector.begin_source(source == "-" ? "standard input" : source);
    try {
      read_source(source, collector);
    } catch (const Error& failure) {
      collector.error(0, failure.what());
    }
  }
  return collector.finish();
}

}  // namespace tilehound::sources
