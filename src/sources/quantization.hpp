// The format in which a checkpoint holds each layer's weight.
#pragma once

#include <filesystem>
#include <functional>
#include <string>
#include <vector>

#include "sources/model.hpp"

namespace tilehound::sources {

class Quantization {
 public:
  // From the config's quantization_config, or else the folder's hf_quant_config.json. Throws
  // Cause::kBadInput.
  Quantization(const Json& config, const std::filesystem::path& folder);

  // Such as "e4m3". Empty if the layer keeps the model's type.
  std::string format_of(const Layer& layer) const;
  // Of FP8 weights; empty if the config leaves them open.
  const std::string& scales() const { return scales_; }

 private:
  void read_format(const Json& settings);
  void read_compressed_tensors(const Json& groups);
  void read_blocks(const Json& sizes);
  void add_exemption(const std::string& pattern);

  std::string format_;
  std::string expert_format_;
  std::string scales_;
  std::vector<std::function<bool(const std::string&)>> exemptions_;  // Each takes a module's name.
};

}  // namespace tilehound::sources
