#include "ops/attention/problem.hpp"

#include <algorithm>

#include "base/error.hpp"
#include "base/hash.hpp"
#include "ops/attention/operation.hpp"
#include "ops/attention/trial.hpp"
#include "ops/types.hpp"

namespace tilehound::attention {
namespace {

// Such as {"causal", "window=4096"}.
std::vector<std::string> mask_words(const AttentionMask& mask) {
  std::vector<std::string> words;
  const bool causal = mask.after == 0;
  if (causal) words.emplace_back("causal");
  if (mask.before < kMaxLength && mask == make_mask(causal, mask.before + 1, mask.bottom_right)) {
    words.push_back(formatted("window={}", mask.before + 1));
  } else {
    if (mask.before < kMaxLength) words.push_back(formatted("before={}", mask.before));
    if (mask.after < kMaxLength && !causal) words.push_back(formatted("after={}", mask.after));
  }
  if (mask.bottom_right) words.emplace_back("bottom_right");
  return words;
}

// Those of Problem::fields() that most problems lack.
std::vector<Problem::Value> feature_fields(const Shape& shape) {
  std::vector<Problem::Value> fields;
  if (shape.features.paged) fields.emplace_back("page", shape.page_size);
  if (shape.features.fp8_cache) fields.emplace_back("cache", "e4m3");
  if (shape.features.softcap) fields.emplace_back("softcap", 1);
  if (shape.features.sinks) fields.emplace_back("sinks", 1);
  return fields;
}

std::string options(const Shape& shape, const std::string& separator) {
  std::string text;
  for (const std::string& word : mask_words(shape.mask)) text += separator + word;
  if (shape.variable_lengths && !shape.features.paged) text += separator + "varlen";
  if (shape.features.key_ranges) text += separator + "key_ranges";
  for (const auto& [name, value] : feature_fields(shape)) {
    const std::string stated = std::visit([](const auto& any) { return formatted("={}", any); }, value);
    text += separator + name + (stated == "=1" ? "" : stated);
  }
  return text;
}

double elements(const Shape& shape, int64_t heads, int64_t tokens) {
  return static_cast<double>(shape.batch * heads * tokens) * shape.kind.head_size;
}

// A key has to pass every limit that is given.
void narrow_mask(AttentionMask& mask, const FieldValues& given) {
  const AttentionMask stated = make_mask(given.flag("causal"), given.size("window", kMaxLength, 0, 0));
  const auto limit = [&](const char* name) {
    return static_cast<int>(given.size(name, kMaxLength, kMaxLength, 0));
  };
  mask = {std::min({mask.before, stated.before, limit("before")}),
          std::min({mask.after, stated.after, limit("after")}),
          mask.bottom_right || given.flag("bottom_right")};
}

}  // namespace

const Operation& AttentionProblem::operation() const { return kOperation; }

std::string AttentionProblem::text() const {
  return formatted("attention:batch={},heads={},kv_heads={},q={},kv={},d={},dtype={}{}", shape_.batch,
                   shape_.heads, shape_.kv_heads, shape_.queries, shape_.keys, shape_.kind.head_size,
                   to_string(shape_.kind.type), options(shape_, ","));
}

std::string AttentionProblem::label() const {
  const std::string shared = shape_.kv_heads == shape_.heads ? "" : formatted("/{}", shape_.kv_heads);
  return formatted("attention b{} h{}{} q{} kv{} d{} {}{}", shape_.batch, shape_.heads, shared,
                   shape_.queries, shape_.keys, shape_.kind.head_size, to_string(shape_.kind.type),
                   options(shape_, " "));
}

std::vector<Problem::Value> AttentionProblem::fields() const {
  std::vector<Value> all{{"op", "attention"},
                         {"batch", shape_.batch},
                         {"heads", shape_.heads},
                         {"kv_heads", shape_.kv_heads},
                         {"q", shape_.queries},
                         {"kv", shape_.keys},
                         {"d", int64_t{shape_.kind.head_size}},
                         {"dtype", std::string(to_string(shape_.kind.type))},
                         {"mask", join(mask_words(shape_.mask), " ")},
                         {"lengths", shape_.variable_lengths      ? "variable"
                                     : shape_.features.key_ranges ? "ranges"
                                                                  : "equal"}};
  std::ranges::copy(feature_fields(shape_), std::back_inserter(all));
  return all;
}

double AttentionProblem::flops() const {
  return 4 * elements(shape_, shape_.heads, 1) * visible_pairs(shape_);
}

// Only the keys that some query sees count, and only the queries that see some key.
double AttentionProblem::bytes() const {
  const AttentionMask& mask = shape_.mask;
  const int64_t shift = mask.bottom_right ? shape_.keys - shape_.queries : 0;
  const int64_t keys =
      std::min(shape_.queries + shift + mask.after, shape_.keys) - std::max<int64_t>(shift - mask.before, 0);
  const int64_t queries =
      std::min(shape_.keys - shift + mask.before, shape_.queries) - std::max<int64_t>(-shift - mask.after, 0);
  return size_of(shape_.kind.type) * elements(shape_, shape_.heads, queries + shape_.queries) +
         size_of(cache_type(shape_.kind, shape_.features)) * elements(shape_, shape_.kv_heads, 2 * keys);
}

ProblemPtr AttentionProblem::with_tokens(int64_t tokens) const {
  Shape shape = shape_;
  if (shape.queries == shape.keys) shape.queries = tokens;
  shape.keys = tokens;
  return make_problem(shape);
}

// As many queries as keys is one series, whatever their number.
Signature AttentionProblem::signature() const {
  const auto& [batch, heads, kv_heads, queries, keys, kind, mask, variable_lengths, features, page_size] =
      shape_;
  return {hash_of(batch, heads, kv_heads, queries == keys ? 0 : queries, kind.type, kind.head_size,
                  mask.before, mask.after, mask.bottom_right, variable_lengths, features.softcap,
                  features.sinks, features.key_ranges, features.fp8_cache, page_size),
          keys,
          {batch * kv_heads, heads / kv_heads, queries, keys}};
}

std::vector<Candidate> AttentionProblem::propose(const Target& target, size_t count) const {
  return attention::rank(query(target), count);
}

std::vector<Candidate> AttentionProblem::neighbours(const Target& target, const Config& config) const {
  return attention::neighbours(query(target), config);
}

const char* AttentionProblem::why_infeasible(const Target& target, const Config& config) const {
  return attention::cannot_run(query(target), config);
}

jit::Program AttentionProblem::program(const gpu::Device& device, const Config& config) const {
  return attention::program(shape_.kind, shape_.features, config, device);
}

Config AttentionProblem::general_config(const gpu::Device& device) const {
  return attention::general_config(shape_.kind, shape_.features, device);
}

Profile AttentionProblem::profile(const Target& target, const Config& config) const {
  return attention::profile(query(target), config);
}

std::unique_ptr<Trial> AttentionProblem::trial(Workbench& workbench) const {
  return make_trial(shape_, workbench);
}

const char* AttentionProblem::slow_checks() const { return check_file(); }

ProblemPtr make_problem(const Shape& shape) {
  if (const std::string reason = unsupported(shape); !reason.empty()) throw Error(Cause::kBadInput, reason);
  if (shape.variable_lengths && shape.batch * std::max(shape.queries, shape.keys) > kMaxLength) {
    fail(Cause::kBadInput, "with variable lengths, batch * q and batch * kv may be at most {}", kMaxLength);
  }
  return std::make_shared<AttentionProblem>(shape);
}

ProblemPtr problem_of_fields(const FieldValues& given) {
  const std::string_view lengths = given.word("lengths", "equal");
  if (!is_one_of(lengths, {"equal", "variable", "ranges"}))
    fail(Cause::kBadInput, "lengths is \"{}\"; expected equal, variable or ranges", lengths);
  Shape shape{
      .batch = given.size("batch", kMaxLength, 1),
      .heads = given.size("heads", kMaxLength),
      .queries = given.size("q", kMaxLength),
      .kind = {parse_dtype(given.word("dtype", "f16")), static_cast<int>(given.size("d", kMaxLength))},
      .variable_lengths = given.flag("varlen") || lengths == "variable" || given.has("page"),
      .features = {.softcap = given.flag("softcap"),
                   .sinks = given.flag("sinks"),
                   .key_ranges = given.flag("key_ranges") || lengths == "ranges",
                   .paged = given.has("page")},
      .page_size = static_cast<int>(given.size("page", kMaxLength))};
  if (given.has("cache") && parse_dtype(given.word("cache")) != shape.kind.type) {
    if (parse_dtype(given.word("cache")) != Dtype::kE4m3)
      fail(Cause::kBadInput, "cache is {}; expected e4m3, or the type of the queries", given.word("cache"));
    shape.features.fp8_cache = true;
  }
  shape.kv_heads = given.size("kv_heads", kMaxLength, shape.heads);
  shape.keys = given.size("kv", kMaxLength, shape.queries);
  narrow_mask(shape.mask, given);
  // Tables hold the mask's fields in one cell, between spaces.
  std::vector<std::string> words;
  for (const std::string_view word : split(given.word("mask"), ' ')) {
    if (!is_one_of(word, {"", "none", "full"})) words.emplace_back(word);
  }
  narrow_mask(shape.mask, FieldValues("a mask", mask_fields(), join(words, ",")));
  return make_problem(shape);
}

const Shape* shape_of(const Problem& problem) {
  const auto* attention = dynamic_cast<const AttentionProblem*>(&problem);
  return attention == nullptr ? nullptr : &attention->shape();
}

}  // namespace tilehound::attention
