#include "ops/attention/problem.hpp"

#include <algorithm>
#include <map>

#include "base/format.hpp"
#include "ops/attention/space.hpp"
#include "ops/attention/trial.hpp"
#include "ops/fields.hpp"
#include "ops/gemm/shape.hpp"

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

class AttentionProblem final : public Problem {
 public:
  explicit AttentionProblem(const Shape& shape) : shape_(shape) {}

  const Shape& shape() const { return shape_; }

  std::string text() const override {
    return formatted("attention:batch={},heads={},kv_heads={},q={},kv={},d={},dtype={}{}", shape_.batch,
                     shape_.heads, shape_.kv_heads, shape_.queries, shape_.keys, shape_.kind.head_size,
                     gemm::to_string(shape_.kind.type), options(","));
  }

  std::string label() const override {
    const std::string shared = shape_.kv_heads == shape_.heads ? "" : formatted("/{}", shape_.kv_heads);
    return formatted("attention b{} h{}{} q{} kv{} d{} {}{}", shape_.batch, shape_.heads, shared,
                     shape_.queries, shape_.keys, shape_.kind.head_size, gemm::to_string(shape_.kind.type),
                     options(" "));
  }

  std::vector<Field> fields() const override {
    return {{"op", "attention"},
            {"batch", shape_.batch},
            {"heads", shape_.heads},
            {"kv_heads", shape_.kv_heads},
            {"q", shape_.queries},
            {"kv", shape_.keys},
            {"d", int64_t{shape_.kind.head_size}},
            {"dtype", std::string(gemm::to_string(shape_.kind.type))},
            {"mask", join(mask_words(shape_.mask), " ")},
            {"lengths", shape_.variable_lengths ? "variable" : "equal"}};
  }

  double flops() const override { return 4 * elements(shape_.heads, 1) * visible_pairs(shape_); }

  // Only the keys that some query sees count, and only the queries that see some key.
  double bytes() const override {
    const AttentionMask& mask = shape_.mask;
    const int64_t shift = mask.bottom_right ? shape_.keys - shape_.queries : 0;
    const int64_t keys = std::min(shape_.queries + shift + mask.after, shape_.keys) -
                         std::max<int64_t>(shift - mask.before, 0);
    const int64_t queries = std::min(shape_.keys - shift + mask.before, shape_.queries) -
                            std::max<int64_t>(-shift - mask.after, 0);
    return size_of(shape_.kind.type) *
           (elements(shape_.heads, queries + shape_.queries) + elements(shape_.kv_heads, 2 * keys));
  }

  int64_t tokens() const override { return shape_.keys; }

  ProblemPtr with_tokens(int64_t tokens) const override {
    Shape shape = shape_;
    if (shape.queries == shape.keys) shape.queries = tokens;
    shape.keys = tokens;
    return make_problem(shape);
  }

  std::vector<Candidate> rank(const Target& target, size_t count) const override {
    return attention::rank({shape_, target.device, target.objective.mode}, count);
  }

  std::vector<Candidate> neighbours(const Target& target, const Config& config) const override {
    return attention::neighbours({shape_, target.device, target.objective.mode}, config);
  }

  std::string objection(const gpu::Device& device, const Config& config) const override {
    return attention::objection({shape_, device}, config);
  }

  jit::Program program(const gpu::Device& device, const Config& config) const override {
    return attention::program(shape_.kind, config, device);
  }

  Config general_config(const gpu::Device& device) const override {
    return attention::general_config(shape_.kind, device);
  }

  std::unique_ptr<Trial> trial(Workbench& workbench) const override { return make_trial(shape_, workbench); }

 private:
  double elements(int64_t heads, int64_t tokens) const {
    return static_cast<double>(shape_.batch * heads * tokens) * shape_.kind.head_size;
  }

  std::string options(const std::string& separator) const {
    std::string text;
    for (const std::string& word : mask_words(shape_.mask)) text += separator + word;
    return shape_.variable_lengths ? text + separator + "varlen" : text;
  }

  Shape shape_;
};

// A problem's fields. A flag may stand alone, or be given 0 or 1.
class Fields {
 public:
  explicit Fields(std::string_view text) {
    for (const std::string_view piece : split(text, ',')) {
      const std::string_view word = parse_record(piece).name;
      const bool is_flag = word == "causal" || word == "bottom_right" || word == "varlen";
      // An unknown word is refused below, beside the names that there are.
      const bool is_unknown =
          !word.empty() && word.find('=') == std::string_view::npos && std::ranges::count(kNames, word) == 0;
      assignments_ +=
          formatted("{}{}{}", assignments_.empty() ? "" : ",", piece, is_flag || is_unknown ? "=1" : "");
    }
    for (const auto& [name, value] : parse_assignments(assignments_)) {
      if (std::ranges::count(kNames, name) == 0) {
        fail(Cause::kBadInput, "attention has no \"{}\"; it has {}", name,
             join({std::begin(kNames), std::end(kNames)}, ", "));
      }
      values_[name] = value;
    }
  }

  bool has(std::string_view name) const { return values_.contains(name); }

  std::string_view text(std::string_view name) const {
    if (!has(name)) fail(Cause::kBadInput, "{} is missing; attention needs heads, q and d", name);
    return values_.at(name);
  }

  int number(std::string_view name, int least, int most = kMaxLength) const {
    const auto value = parse_number<int64_t>(name, text(name));
    if (value < least || value > most)
      fail(Cause::kBadInput, "{} is {}; expected {} to {}", name, value, least, most);
    return static_cast<int>(value);
  }

  int64_t size_or(std::string_view name, int64_t otherwise) const {
    return has(name) ? number(name, 1) : otherwise;
  }
  bool flag(std::string_view name) const { return has(name) && number(name, 0, 1) == 1; }

 private:
  static constexpr const char* kNames[] = {"batch", "heads",        "kv_heads", "q",      "kv",
                                           "d",     "dtype",        "causal",   "window", "before",
                                           "after", "bottom_right", "varlen"};
  std::string assignments_;
  std::map<std::string_view, std::string_view> values_;
};

}  // namespace

ProblemPtr make_problem(const Shape& shape) {
  if (const std::string reason = unsupported(shape); !reason.empty()) throw Error(Cause::kBadInput, reason);
  if (shape.variable_lengths && shape.batch * std::max(shape.queries, shape.keys) > kMaxLength) {
    fail(Cause::kBadInput, "with variable lengths, batch * q and batch * kv may be at most {}", kMaxLength);
  }
  return std::make_shared<AttentionProblem>(canonical(shape));
}

ProblemPtr parse_fields(std::string_view fields, Dtype type) {
  const Fields given(fields);
  Shape shape{
      .batch = given.size_or("batch", 1),
      .heads = given.number("heads", 1),
      .queries = given.number("q", 1),
      .kind = {given.has("dtype") ? gemm::parse_dtype(given.text("dtype")) : type, given.number("d", 1)},
      .mask = make_mask(given.flag("causal"), given.size_or("window", 0), given.flag("bottom_right")),
      .variable_lengths = given.flag("varlen")};
  shape.kv_heads = given.size_or("kv_heads", shape.heads);
  shape.keys = given.size_or("kv", shape.queries);
  // A key has to pass every limit that is given.
  if (given.has("before")) shape.mask.before = std::min(shape.mask.before, given.number("before", 0));
  if (given.has("after")) shape.mask.after = std::min(shape.mask.after, given.number("after", 0));
  return make_problem(shape);
}

const Shape* shape_of(const Problem& problem) {
  const auto* attention = dynamic_cast<const AttentionProblem*>(&problem);
  return attention == nullptr ? nullptr : &attention->shape();
}

}  // namespace tilehound::attention
