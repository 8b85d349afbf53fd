// The format in which a checkpoint holds each layer's weight.
#pragma once

#include <filesystem>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "sources/model.hpp"

namespace tilehound::sources {

// All empty for a layer that keeps the model's type.
struct WeightFormat {
  std::string dtype;       // Of both factors, such as "e4m3". Any but FP8 is only a name for a message.
  std::string scales;      // Of FP8 factors; empty if the config leaves them open.
  std::string packing;     // A product's `weights`, such as "int4_zeros".
  bool reorders = false;   // Each layer reads its input in an order of its own.
  bool prescales = false;  // Some layers first multiply their input by a scale for each column.

  bool empty() const { return dtype.empty() && packing.empty(); }
  std::string key() const { return dtype + " " + scales + " " + packing; }
};

bool is_router(const Layer& layer);

class Quantization {
 public:
  // From the config's quantization_config, or else the folder's hf_quant_config.json. Throws
  // Cause::kBadInput.
  Quantization(const Json& config, const std::filesystem::path& folder);

  WeightFormat format_of(const Layer& layer) const;
  // What tilehound.optimize makes of such a layer. Nothing if it leaves it to its library.
  std::optional<WeightFormat> under_optimize(const WeightFormat& stored) const;

 private:
  // A layer's, also without the wrappers that a checkpoint and a library name differently.
  struct Name {
    std::string whole;
    std::string dotted;
  };
  struct Rule {
    std::function<bool(const Name&)> matches;
    WeightFormat format;
  };

  void read_gptq_or_awq(const Json& settings);
  void read_compressed_tensors(const Json& settings);
  void read_modelopt(const Json& settings);
  void add_rule(const std::string& pattern, const WeightFormat& format);

  // The first of these that has a layer gives its format. Exemptions are the first rules.
  std::map<std::string, WeightFormat> named_;  // By the dotted name.
  std::vector<Rule> rules_;
  WeightFormat expert_format_;
  WeightFormat format_;
  bool has_head_ = false;  // The head is quantised too, unless a rule exempts it.
  enum class Loader { kOther, kPacking, kBlockFp8 } loader_ = Loader::kOther;
};

}  // namespace tilehound::sources
