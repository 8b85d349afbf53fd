// Asks the Python package, which runs a model without its weights (python/tilehound/_models).
#include <cstdio>
#include <nlohmann/json.hpp>

#include "base/files.hpp"
#include "sources/model.hpp"
#include "sources/text.hpp"

namespace tilehound::sources {
namespace {

// The package's `tilehound` command sets it to a shell command that starts the reader.
constexpr const char* kReaderVariable = "TILEHOUND_MODEL_READER";

// Null if there is no reader.
Json ask_reader(const char* request, const std::string& subject, const Options& options) {
  std::string command = environment(kReaderVariable);
  if (command.empty()) return {};
  command += formatted(" {} '", request);
  for (const char c : subject) command += c == '\'' ? "'\\''" : std::string(1, c);
  command += options.trust_remote_code ? "' trust </dev/null" : "' distrust </dev/null";

  const std::unique_ptr<FILE, int (*)(FILE*)> reader(popen(command.c_str(), "re"), pclose);
  Json answer = reader ? Json::parse(reader.get(), nullptr, /*allow_exceptions=*/false) : Json();
  if (!answer.is_object()) fail(Cause::kBadInput, "the Python package's reader ended without an answer");
  if (answer.contains("refusal")) fail(Cause::kBadInput, "{}", scalar_text(answer["refusal"]));
  return answer;
}

Extent traced_extent(const Json& line) { return {line.at(0), line.at(1), line.at(2)}; }

Layer traced_layer(const Json& layer) {
  const Json& split = layer.at("split");
  return {.name = layer.at("name"),
          .n = layer.at("n"),
          .k = layer.at("k"),
          .bias = layer.at("bias"),
          .split = split == "n"   ? Split::kN
                   : split == "k" ? Split::kK
                                  : Split::kNone,
          .input = layer.at("input"),
          .transposed = layer.at("transposed"),
          .quantizable = layer.at("quantizable"),
          .rows = traced_extent(layer.at("rows")),
          .batch = layer.at("batch"),
          .groups = layer.at("groups")};
}

AttentionLayer traced_attention(const Json& layer) {
  return {.name = layer.at("name"),
          .heads = layer.at("heads"),
          .kv_heads = layer.at("kv_heads"),
          .head_size = layer.at("d"),
          .value_size = layer.at("value_d"),
          .causal = layer.at("causal"),
          .decodes = layer.at("decodes"),
          .window = layer.at("window"),
          .batch = traced_extent(layer.at("batch")),
          .queries = traced_extent(layer.at("q")),
          .keys = traced_extent(layer.at("kv")),
          .extras = layer.at("extras")};
}

}  // namespace

std::optional<Model> traced_model(const std::filesystem::path& config, const Options& options) try {
  const Json answer = ask_reader("trace", config, options);
  if (answer.is_null()) return {};
  Model model{.remarks = answer.at("remarks"), .attention_remark = answer.at("attention_remark")};
  for (const Json& layer : answer.at("layers")) model.layers.push_back(traced_layer(layer));
  for (const Json& layer : answer.at("attention")) model.attention.push_back(traced_attention(layer));
  return model;
} catch (const Json::exception& error) {
  fail(Cause::kBadInput, "the Python package's reader is of another version than this program: {}",
       error.what());
}

std::filesystem::path fetch_model(const std::string& id, const Options& options) {
  const Json answer = ask_reader("fetch", id, options);
  if (answer.is_null()) {
    fail(
        Cause::kBadInput,
        "no such file; for a model on the Hugging Face Hub, use the tilehound command of the Python package");
  }
  return scalar_text(member(answer, "folder"));
}

}  // namespace tilehound::sources
