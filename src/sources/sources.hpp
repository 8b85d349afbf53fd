// Turns what users have (typed shapes, suites, files) into problems.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "ops/problem.hpp"

namespace tilehound::sources {

// The program whose calls a model stands for.
enum class Caller { kServer, kOptimize };

// Fills in what a source leaves open. Only a model's dtype can be overridden: it says how weights are stored.
struct Options {
  std::string dtype;      // Empty: the source's own, or else f16.
  std::string out_dtype;  // Empty: as the inputs.
  std::string layout;     // Empty: the source's own, or else tn.
  std::string epilogue;
  std::vector<int64_t> tokens;  // For sources without an M, such as a model.
  int tensor_parallel = 1;
  bool training = false;           // Adds both gradients.
  bool separate_layers = false;    // A model's Q, K, V, gate and up, instead of the fused layers.
  std::string scales;              // For FP8. Empty: the source's own, or else tensor.
  std::string accumulate;          // For FP8. Empty: accurate.
  int groups = 0;                  // Makes each product a grouped one, with M rows in all.
  bool attention = false;          // Adds a model's attention.
  std::vector<int64_t> contexts;   // The keys in its cache while it decodes.
  bool trust_remote_code = false;  // Lets the Python code that comes with a model run.
  bool decode = false;             // Adds a model's whole decoding steps.
  bool decode_if_any = false;      // The same, without a word if it has none.
  int expert_parallel = 1;
  // Empty: a server, and with decode_if_any tilehound.optimize too, whose steps those are.
  std::optional<Caller> caller;
  // Whether the command has kernels for a problem that no source states, such as a model's layer of experts.
  std::function<bool(const Problem&)> has_kernels = [](const Problem&) { return true; };
};

// "server" or "optimize". Throws Cause::kBadInput.
Caller parse_caller(const std::string& text);
// "1,16,512" or "serving". Throws Cause::kBadInput.
std::vector<int64_t> parse_tokens(const std::string& text);
// "4096,32768". Throws Cause::kBadInput.
std::vector<int64_t> parse_contexts(const std::string& text);

// One run of a model.
struct Pass {
  int64_t tokens = 0;
  bool stands_in = false;  // For other problems of its token count: a decoding step, or layers of experts.
  int64_t context = 0;     // The cached keys. 0 for a problem that runs at any number of them.
  bool optimized = false;  // As tilehound.optimize runs it, where the other passes are a server's.

  auto operator<=>(const Pass&) const = default;
};

// Where a model has a problem.
struct Origin {
  std::string layer;      // With * for a block's number: "layers.*.mlp.down_proj".
  Pass pass;              // Without tokens where the source states the problem itself.
  bool repeated = false;  // The layer has this problem in another pass too, and its calls count once.
};

struct Entry {
  ProblemPtr problem;
  int64_t calls = 1;
  std::vector<std::string> planned_configs;  // From the rows of a plan, for `bench` to run.
  std::vector<std::string> layers;
  std::map<Pass, int64_t> calls_by_pass;
};

// Something that was understood, but that tilehound cannot run.
struct Unsupported {
  std::vector<Problem::Value> fields;  // As far as they are known.
  int64_t calls = 1;
  std::string reason;
  std::vector<std::string> layers;
};

struct Workload {
  std::vector<Entry> entries;  // Distinct, in order of first appearance.
  std::vector<Unsupported> unsupported;
  std::vector<std::string> errors;  // Malformed sources and rows, with their place. The rest is still read.
  std::vector<std::string> warnings;
  size_t in_other_shards = 0;  // Entries that were taken out for other tasks.
};

// Throws Cause::kBadInput only for malformed options.
Workload read(const std::vector<std::string>& sources, const Options& options);

}  // namespace tilehound::sources
