// A model as the list of its layers, whichever way that was read.
#pragma once

#include <cstdint>
#include <filesystem>
#include <initializer_list>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "sources/collector.hpp"
#include "sources/experts.hpp"
#include "sources/json.hpp"

namespace tilehound::sources {

// A size that follows from the token count: growth * ceil(tokens / step) + base. The step is 1 for text, and
// the tokens of one image for a model that takes whole images.
struct Extent {
  double growth = 1;
  double base = 0;
  int64_t step = 1;
};

// The dimension that tensor parallelism divides.
enum class Split { kNone, kN, kK };

// One call of a linear layer.
struct Layer {
  std::string name;  // Of its module: "model.layers.3.mlp.down_proj".
  int64_t n = 0;
  int64_t k = 0;
  bool bias = false;
  Split split = Split::kNone;
  int64_t input = -1;       // Layers that read one tensor have one number here.
  bool joined = false;      // It is the next part of the previous layer's matrix.
  bool transposed = false;  // The weight is stored as [K, N].
  bool quantizable = true;  // The head is not, nor is a bare parameter.
  Extent rows;
  int64_t batch = 1;
  std::string stored_format;  // Where a checkpoint shows that it is quantised.
  int64_t groups = 0;         // Of routed experts, whose rows are those of all together.
  bool samples = false;       // It is the head, and only a prompt's last token needs its logits.
};

struct AttentionLayer {
  std::string name;
  int64_t heads = 0;
  int64_t kv_heads = 0;
  int64_t head_size = 0;
  int64_t value_size = 0;
  bool causal = true;
  bool decodes = true;  // It has a cache.
  int64_t window = 0;
  Extent batch{0, 1};
  Extent queries;
  Extent keys;
  std::vector<std::string> extras;  // What it does beyond tilehound's attention, such as "sinks".
};

// What a decoding step needs to know beside the layers' sizes.
struct Decoding {
  std::string obstacle =
      "without a config, the architecture is not known";  // Empty if the step computes this one.
  bool gelu = false;
  bool output_norms = false;
};

struct Model {
  std::vector<Layer> layers;
  std::vector<AttentionLayer> attention;
  std::string dtype;                 // Where the reader knows it, if the config does not say.
  std::vector<std::string> remarks;  // What was left out or assumed.
  std::string attention_remark;      // The same, for those who ask for attention.
  Decoding decoding;
  ExpertsForm experts;
};

// "model.layers.3.mlp" and "down_proj".
std::string_view parent_of(std::string_view name);
std::string_view leaf_of(std::string_view name);

// In lower case; empty unless one of `keys` holds a string.
std::string first_text(const Json& object, std::initializer_list<std::string_view> keys);
// A model that also sees or hears keeps its language model in a section of its own.
const Json& language_section(const Json& config);
// Whether its architecture ends in a product with the vocabulary. So it does where none is named.
bool has_vocabulary_head(const Json& config);
// Throws Cause::kBadInput if the config does not say.
int64_t experts_per_token(const Json& config);

// The readers. Each gives nothing where it does not apply, and throws Cause::kBadInput where it fails.
// From the config alone, for the types that the program knows. Its remarks name what it leaves out.
std::optional<Model> known_model(const Json& config);
// From a forward pass without weights, if the Python package started this program.
std::optional<Model> traced_model(const std::filesystem::path& config, const Options& options);
// From the headers of the safetensors files in a folder, or of one such file.
std::optional<Model> checkpoint_model(const std::filesystem::path& folder, const Json& config);

// A local folder with the configs of a model on the Hugging Face Hub. Throws Cause::kBadInput.
std::filesystem::path fetch_model(const std::string& id, const Options& options);

// For a safetensors file, or a folder of them without a config. False if there is no such model.
bool read_checkpoint(const std::filesystem::path& path, Collector& collector);

// `config` is the object in the collector's present source. Throws Cause::kBadInput.
void read_model(const Json& config, Collector& collector);

// For sources among which there is no model.
void warn_of_model_options(const Options& options, std::vector<std::string>& warnings);

}  // namespace tilehound::sources
