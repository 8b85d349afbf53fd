#include "ops/gemm/formula.hpp"

#include <algorithm>
#include <atomic>
#include <cctype>
#include <charconv>
#include <mutex>
#include <span>
#include <vector>

#include "base/error.hpp"

namespace tilehound::gemm {
namespace {

using Ops = std::vector<Op>;

struct OpName {
  Op op;
  std::string_view name;
  std::string_view enumerator;
};

// clang-format off
constexpr OpName kOpNames[] = {
    {Op::kAcc, "acc", "kAcc"}, {Op::kGate, "gate", "kGate"}, {Op::kUp, "up", "kUp"},
    {Op::kBias, "bias", "kBias"}, {Op::kGateBias, "gate_bias", "kGateBias"}, {Op::kUpBias, "up_bias", "kUpBias"},
    {Op::kResidual, "residual", "kResidual"}, {Op::kRowScale, "row_scale", "kRowScale"},
    {Op::kColumnScale, "column_scale", "kColumnScale"}, {Op::kConstant, "", "kConstant"},
    {Op::kNegate, "-", "kNegate"}, {Op::kRelu, "relu", "kRelu"}, {Op::kGelu, "gelu", "kGelu"},
    {Op::kGeluTanh, "gelu_tanh", "kGeluTanh"}, {Op::kSilu, "silu", "kSilu"},
    {Op::kSigmoid, "sigmoid", "kSigmoid"}, {Op::kTanh, "tanh", "kTanh"}, {Op::kExp, "exp", "kExp"},
    {Op::kAbs, "abs", "kAbs"},
    {Op::kAdd, "+", "kAdd"}, {Op::kSubtract, "-", "kSubtract"}, {Op::kMultiply, "*", "kMultiply"},
    {Op::kDivide, "/", "kDivide"}, {Op::kMin, "min", "kMin"}, {Op::kMax, "max", "kMax"},
    {Op::kReluBackward, "relu_backward", "kReluBackward"}, {Op::kGeluBackward, "gelu_backward", "kGeluBackward"},
    {Op::kGeluTanhBackward, "gelu_tanh_backward", "kGeluTanhBackward"},
    {Op::kSiluBackward, "silu_backward", "kSiluBackward"}};
// clang-format on

const OpName& name_of(Op op) { return *std::ranges::find(kOpNames, op, &OpName::op); }

bool is_word_start(char c) { return std::isalpha(static_cast<unsigned char>(c)) != 0 || c == '_'; }
bool is_word_part(char c) { return is_word_start(c) || std::isdigit(static_cast<unsigned char>(c)) != 0; }
bool is_word(std::string_view text) { return !text.empty() && is_word_start(text.front()); }
bool is_sum(Op op) { return op == Op::kAcc || op == Op::kGate || op == Op::kUp; }
bool is_of_a_pair(Op op) {
  return op == Op::kGate || op == Op::kUp || op == Op::kGateBias || op == Op::kUpBias;
}

// A step appends its ops to what the steps before it made.
struct Step {
  std::string_view name;
  Ops ops;
};

const std::vector<Step>& epilogue_steps() {
  static const std::vector<Step> steps = [] {
    std::vector<Step> all = {{"bias", {Op::kBias, Op::kAdd}},
                             {"residual", {Op::kResidual, Op::kAdd}},
                             {"beta", {Op::kResidual, Op::kAdd}},
                             {"row_scale", {Op::kRowScale, Op::kMultiply}},
                             {"column_scale", {Op::kColumnScale, Op::kMultiply}}};
    for (const OpName& each : kOpNames) {
      if (arity(each.op) == 1 && is_word(each.name)) all.push_back({each.name, {each.op}});
    }
    return all;
  }();
  return steps;
}

// A gated pair is the first step, or follows the bias.
constexpr std::pair<std::string_view, Op> kGatedPairs[] = {
    {"swiglu", Op::kSilu}, {"geglu", Op::kGelu}, {"geglu_tanh", Op::kGeluTanh}, {"reglu", Op::kRelu}};

Ops gated_pair(Op activation, bool bias) {
  if (!bias) return {Op::kGate, activation, Op::kUp, Op::kMultiply};
  return {Op::kGate, Op::kGateBias, Op::kAdd, activation, Op::kUp, Op::kUpBias, Op::kAdd, Op::kMultiply};
}

// Recursive descent. Its depth is bounded by the text's length.
class EpilogueParser {
 public:
  explicit EpilogueParser(std::string_view text) : text_(text) {
    constexpr size_t kLongest = 400;
    if (text.size() > kLongest)
      fail(Cause::kBadInput, "the epilogue has {} characters; the limit is {}", text.size(), kLongest);
    for (char& c : text_) {
      const auto byte = static_cast<unsigned char>(c);
      c = std::isspace(byte) != 0    ? ' '
          : byte < ' ' || byte > '~' ? '?'
                                     : static_cast<char>(std::tolower(byte));
    }
  }

  Formula parse() {
    const bool steps = is_list_of_steps();
    rewind();
    if (steps) {
      parse_steps();
    } else {
      parse_sum();
      if (!token_.empty()) reject("expected +, -, * or /");
      if (std::ranges::none_of(ops_, is_sum)) reject("expected a use of acc, or of gate and up");
    }
    std::ranges::copy(ops_, formula_.ops);
    return formula_;
  }

 private:
  [[noreturn]] void reject(std::string_view expectation) const {
    const std::string found = token_.empty() ? "ends" : formatted("has \"{}\"", token_);
    fail(Cause::kBadInput, "the epilogue \"{}\" {} at position {}; {}", text_, found, start_ + 1,
         expectation);
  }

  void rewind() {
    start_ = 0;
    token_ = {};
    advance();
  }

  void advance() {
    start_ = std::min(text_.find_first_not_of(' ', start_ + token_.size()), text_.size());
    const std::string_view rest = std::string_view(text_).substr(start_);
    size_t size = std::min<size_t>(rest.size(), 1);
    if (is_word(rest)) {
      size = std::ranges::find_if_not(rest, is_word_part) - rest.begin();
    } else if (!rest.empty() && (is_word_part(rest.front()) || rest.front() == '.')) {
      float ignored = 0;
      size = std::max<size_t>(1, std::from_chars(rest.begin(), rest.end(), ignored).ptr - rest.begin());
    }
    token_ = rest.substr(0, size);
  }

  bool take(std::string_view token) {
    if (token_ != token) return false;
    advance();
    return true;
  }

  void require(std::string_view token) {
    if (!take(token)) reject(formatted("expected \"{}\"", token));
  }

  void emit(Op op) {
    if (ops_.size() == Formula::kMaxOps)
      reject(formatted("an epilogue has at most {} values and operations", Formula::kMaxOps));
    if (is_of_a_pair(op)) paired_ = true;
    if (op == Op::kAcc || op == Op::kBias) single_ = true;
    if (paired_ && single_)
      reject("a gated pair has gate, up, gate_bias and up_bias instead of acc and bias");
    ops_.push_back(op);
  }

  bool is_list_of_steps() {
    for (rewind(); !token_.empty(); advance()) {
      if (token_ == "acc" || token_ == "gate" || token_ == "up" || (token_ != "+" && !is_word(token_)))
        return false;
    }
    return true;
  }

  void parse_steps() {
    emit(Op::kAcc);
    if (token_.empty() || take("none")) {
      if (!token_.empty()) reject("expected nothing after none");
      return;
    }
    do {
      parse_step();
      advance();
    } while (take("+"));
    if (!token_.empty()) reject("expected + between steps");
  }

  void parse_step() {
    for (const auto& [name, activation] : kGatedPairs) {
      if (token_ != name) continue;
      const bool bias = ops_ == Ops{Op::kAcc, Op::kBias, Op::kAdd};
      if (!bias && ops_.size() > 1) reject("only bias may come before a gated pair");
      ops_ = gated_pair(activation, bias);
      paired_ = true;
      single_ = false;
      return;
    }
    const auto step = std::ranges::find(epilogue_steps(), token_, &Step::name);
    if (step == epilogue_steps().end()) {
      std::vector<std::string> names;
      for (const Step& each : epilogue_steps()) names.emplace_back(each.name);
      for (const auto& pair : kGatedPairs) names.emplace_back(pair.first);
      reject(formatted("expected none, an expression of acc, or steps joined by +: {}", join(names, ", ")));
    }
    for (const Op op : step->ops) emit(op);
  }

  // NOLINTBEGIN(misc-no-recursion)
  void parse_sum() {
    parse_product();
    while (token_ == "+" || token_ == "-") {
      const Op op = token_ == "+" ? Op::kAdd : Op::kSubtract;
      advance();
      parse_product();
      emit(op);
    }
  }

  void parse_product() {
    parse_factor();
    while (token_ == "*" || token_ == "/") {
      const Op op = token_ == "*" ? Op::kMultiply : Op::kDivide;
      advance();
      parse_factor();
      emit(op);
    }
  }

  void parse_factor() {
    if (take("-")) {
      parse_factor();
      emit(Op::kNegate);
    } else if (take("(")) {
      parse_sum();
      require(")");
    } else if (is_word(token_)) {
      parse_name();
    } else {
      parse_constant();
    }
  }

  void parse_name() {
    const OpName* known = std::ranges::find(kOpNames, token_, &OpName::name);
    if (known == std::end(kOpNames)) {
      std::vector<std::string> names;
      for (const OpName& each : kOpNames) {
        if (is_word(each.name)) names.push_back(formatted("{}{}", each.name, arity(each.op) > 0 ? "()" : ""));
      }
      reject(formatted("expected one of {}", join(names, ", ")));
    }
    if (arity(known->op) == 0) {
      emit(known->op);
      return advance();
    }
    advance();
    for (int i = 0; i < arity(known->op); ++i) {
      require(i == 0 ? "(" : ",");
      parse_sum();
    }
    require(")");
    emit(known->op);
  }
  // NOLINTEND(misc-no-recursion)

  void parse_constant() {
    float value = 0;
    const std::errc error = std::from_chars(token_.begin(), token_.end(), value).ec;
    if (error == std::errc::result_out_of_range) reject("expected a number within fp32's range");
    if (error != std::errc{}) reject("expected a name, a number or \"(\"");
    const auto index = std::ranges::count(ops_, Op::kConstant);
    if (index == Formula::kMaxConstants)
      reject(formatted("an epilogue has at most {} numbers", Formula::kMaxConstants));
    formula_.constants[index] = value;
    emit(Op::kConstant);
    advance();
  }

  std::string text_;
  std::string_view token_;  // Empty at the end.
  size_t start_ = 0;
  Ops ops_;
  Formula formula_;
  bool paired_ = false;
  bool single_ = false;
};

// Empty if the formula is no list of steps.
std::string steps_text(const Formula& formula) {
  std::span<const Op> rest(formula.ops, formula.size());
  const auto take = [&](const Ops& ops) {
    if (rest.size() < ops.size() || !std::ranges::equal(ops, rest.first(ops.size()))) return false;
    rest = rest.subspan(ops.size());
    return true;
  };
  std::vector<std::string> names;
  for (const auto& [name, activation] : kGatedPairs) {
    for (const bool bias : {false, true}) {
      if (names.empty() && take(gated_pair(activation, bias)))
        names.push_back(formatted("{}{}", bias ? "bias+" : "", name));
    }
  }
  if (names.empty() && !take({Op::kAcc})) return "";
  while (!rest.empty()) {
    const auto step = std::ranges::find_if(epilogue_steps(), take, &Step::ops);
    if (step == epilogue_steps().end()) return "";
    names.emplace_back(step->name);
  }
  return join(names, "+");
}

// With just the brackets that keep the order of its operations.
std::string expression_text(const Formula& formula) {
  enum Binding { kSum, kProduct, kFactor };
  struct Part {
    std::string text;
    int binding = kFactor;
  };
  std::vector<Part> stack;
  const auto pop = [&](int binding) {
    const Part part = stack.back();
    stack.pop_back();
    return part.binding < binding ? "(" + part.text + ")" : part.text;
  };
  for (int i = 0; i < formula.size(); ++i) {
    const Op op = formula.ops[i];
    const std::string name(name_of(op).name);
    if (op == Op::kConstant) {
      stack.push_back({formatted("{}", formula.constants[formula.count(op, i)])});
    } else if (arity(op) == 0) {
      stack.push_back({name});
    } else if (arity(op) == 1) {
      stack.push_back({op == Op::kNegate ? "-" + pop(kFactor) : formatted("{}({})", name, pop(kSum))});
    } else if (is_word(name)) {
      const std::string right = pop(kSum);
      stack.push_back({formatted("{}({},{})", name, pop(kSum), right)});
    } else {
      const int binding = op == Op::kAdd || op == Op::kSubtract ? kSum : kProduct;
      const std::string right = pop(binding + 1);
      stack.push_back({formatted("{}{}{}", pop(binding), name, right), binding});
    }
  }
  return stack.back().text;
}

// The formulas that this process has met form a list that only grows.
struct KnownFormula {
  Formula formula;
  std::string name;
  int number;
  const KnownFormula* earlier;
};

const KnownFormula& known_formula(const Formula& formula) {
  static std::atomic<const KnownFormula*> latest = nullptr;
  static std::mutex adding;
  const auto find = [&] {
    const KnownFormula* known = latest.load();
    while (known != nullptr && known->formula != formula) known = known->earlier;
    return known;
  };
  if (const KnownFormula* known = find()) return *known;

  const std::lock_guard lock(adding);
  if (const KnownFormula* known = find()) return *known;
  constexpr int kMostFormulas = 4096;
  const KnownFormula* earlier = latest.load();
  const int number = earlier == nullptr ? 1 : earlier->number + 1;
  if (number > kMostFormulas)
    fail(Cause::kBadInput, "one process can use at most {} different epilogues", kMostFormulas);
  const std::string steps = steps_text(formula);
  latest = new KnownFormula{formula, steps.empty() ? expression_text(formula) : steps, number, earlier};
  return *latest.load();
}

}  // namespace

void set_epilogue(GemmKind& kind, std::string_view text) {
  const Formula formula = EpilogueParser(text).parse();
  kind.bias = formula.uses(Op::kBias) || formula.uses(Op::kGateBias) || formula.uses(Op::kUpBias);
  kind.reads_c = formula.uses(Op::kResidual);
  const int terms = int{kind.bias} + int{kind.reads_c};
  const bool only_adds =
      formula.uses(Op::kAcc) && formula.size() == 1 + 2 * terms && formula.count(Op::kAdd) == terms;
  kind.formula = only_adds ? Formula{} : formula;
}

std::string_view epilogue_name(const GemmKind& kind) {
  if (!kind.formula.empty()) return known_formula(kind.formula).name;
  if (kind.reads_c) return kind.bias ? "beta+bias" : "beta";
  return kind.bias ? "bias" : "";
}

bool starts_with_step(std::string_view word) {
  return std::ranges::any_of(epilogue_steps(),
                             [&](const Step& step) { return word.starts_with(step.name); }) ||
         std::ranges::any_of(kGatedPairs, [&](const auto& pair) { return word.starts_with(pair.first); });
}

int formula_number(const Formula& formula) { return formula.empty() ? 0 : known_formula(formula).number; }

std::string formula_source(const Formula& formula) {
  std::vector<std::string> ops;
  std::vector<std::string> constants;
  for (const Op op : std::span(formula.ops, formula.size())) {
    ops.push_back(formatted("Op::{}", name_of(op).enumerator));
    if (op == Op::kConstant) constants.push_back(formatted("{:.8e}F", formula.constants[constants.size()]));
  }
  return formatted("{{.ops = {{{}}}, .constants = {{{}}}}}", join(ops, ", "), join(constants, ", "));
}

}  // namespace tilehound::gemm
