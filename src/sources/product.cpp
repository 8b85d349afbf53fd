#include "sources/product.hpp"

#include <algorithm>
#include <utility>

#include "base/error.hpp"
#include "ops/gemm/shape.hpp"
#include "ops/operation.hpp"
#include "sources/text.hpp"

namespace tilehound::sources {
namespace {

// What data frames and people write in a cell that has no value.
bool means_nothing(std::string_view value) {
  return is_one_of(lowercase(value), {"", "-", "na", "n/a", "#n/a", "nan", "null", "\\n"});
}

void apply_statement(Product& product, Property property, std::string_view value) {
  const auto size = [&](std::string_view name) { return parse_count(name, value, gemm::kMaxExtent); };
  switch (property) {
    case Property::kOp:
      if (is_one_of(lowercase(value), {"gemm", "matmul", "mm", "bmm", "addmm", "linear"})) return;
      fail(Cause::kBadInput, "op is {}; expected {}", in_quotes(value),
           join(operations(), " or ", [](const Operation* each) { return std::string(each->name); }));
    case Property::kShape:
      return;
    case Property::kM:
      product.m = size("m");
      return;
    case Property::kN:
      product.n = size("n");
      return;
    case Property::kK:
      product.k = size("k");
      return;
    case Property::kBatch:
      product.batch = size("batch");
      return;
    case Property::kDtype:
      product.dtype = value;
      return;
    case Property::kOutDtype:
      product.out_dtype = value;
      return;
    case Property::kLayout:
      product.layout = value;
      return;
    case Property::kEpilogue:
      product.epilogue = value;
      return;
    case Property::kCalls:
      product.calls = parse_count("calls", value, kMaxCalls);
      return;
    case Property::kBDtype:
      product.b_dtype = value;
      return;
    case Property::kScales:
      product.scales = value;
      return;
    case Property::kAccumulate:
      product.accumulate = value;
      return;
    case Property::kWeights:
      product.weights = value;
      return;
    case Property::kGroups:
      product.groups = size("groups");
      return;
  }
}

Statement named_statement(std::string_view word) {
  const size_t equals = word.find('=');
  const std::optional<Property> property = property_named(word.substr(0, equals));
  if (!property || property == Property::kShape) {
    fail(Cause::kBadInput,
         "{} is unknown; expected m, n, k, batch, dtype, out, layout, epilogue, calls, b_dtype, scales, "
         "accumulate, groups or weights",
         in_quotes(word.substr(0, equals)));
  }
  return {*property, std::string(word.substr(equals + 1))};
}

// A word after the sizes, whose spelling tells what it is.
Statement bare_statement(std::string_view word) {
  if (known_dtype(word)) return {Property::kDtype, std::string(word)};
  if (is_one_of(word, {"tn", "nn", "nt", "tt"})) return {Property::kLayout, std::string(word)};
  if (word == "none" || gemm::starts_with_step(word)) {
    return {Property::kEpilogue, std::string(word)};
  }
  fail(Cause::kBadInput, "{} follows the sizes; expected a type, a layout, an epilogue or name=value",
       in_quotes(word));
}

// Cuts "epilogue=..." out of `text`, since its brackets, commas and spaces are its own. It ends at a
// separator outside brackets, or at a space between two words.
std::optional<Statement> take_epilogue(std::string& text) {
  constexpr std::string_view kKey = "epilogue";
  const size_t key = lowercase(text).find(kKey);
  const size_t equals = key == kNowhere ? kNowhere : text.find_first_not_of(' ', key + kKey.size());
  if (equals == kNowhere || text[equals] != '=') return {};
  size_t end = equals + 1;
  char last = '=';
  for (int depth = 0; end < text.size(); ++end) {
    const char c = text[end];
    if (c == ' ' || c == '\t') continue;
    const bool new_word =
        text[end - 1] != last && !contains("=+-*/", {&last, 1}) && !contains("+-*/(", {&c, 1});
    if (depth == 0 && (new_word || contains(",;|)]", {&c, 1}))) break;
    depth += int{c == '('} - int{c == ')'};
    last = c;
  }
  std::string value(trimmed(std::string_view(text).substr(equals + 1, end - equals - 1)));
  std::erase(value, '"');
  text.replace(key, end - key, " ");
  return Statement{Property::kEpilogue, std::move(value)};
}

// Lower case, without a prefix or brackets, and with no space around '='.
std::string tidy_typed(std::string_view text) {
  std::string result;
  for (const char c : lowercase(plain_punctuation(text))) {
    if (contains("()[]\"", {&c, 1})) continue;
    if (c == ' ' && result.ends_with('=')) continue;
    while (c == '=' && result.ends_with(' ')) result.pop_back();
    result += c;
  }
  // A problem's label reads "... bf16->f32 tn batch 8".
  if (const size_t at = result.find("->"); at != kNowhere) result.replace(at, 2, " out=");
  if (const size_t at = result.find(" batch "); at != kNowhere) result[at + 6] = '=';
  result = std::string(trimmed(result));
  return result.starts_with("gemm:") ? result.substr(5) : result;
}

// Between two x, a comma or a space can only part thousands. In the first and the last size it may also part
// the shape from a count or a row's number, unless the digits or another size tell otherwise.
void refuse_number_beside(const std::vector<std::string_view>& sizes) {
  if (sizes.size() != 3) return;
  const bool groups_with_commas =
      contains(sizes[1], ",") || contains(sizes[0], ",0") || contains(sizes[2], ",0");
  for (const bool is_first : {true, false}) {
    const std::string_view size = trimmed(is_first ? sizes[0] : sizes[2]);
    const size_t mark = is_first ? size.find_last_of(", ") : size.find_first_of(", ");
    if (mark == kNowhere || size.substr(mark + 1).starts_with('0')) continue;
    if (size[mark] == ' ' || !groups_with_commas) fail_as_one_number_or_two(size);
  }
}

// Takes the sizes off the front of "16 x 4,096 x 4,096 bf16" or "16, 4096, 4096, bf16".
std::vector<std::string_view> take_sizes(std::string_view& text) {
  const std::string_view head = text.substr(0, text.find_first_not_of("0123456789x*,;|._' \t"));
  const bool crossed = head.find_first_of("x*") != kNowhere;
  // A letter straight after a digit belongs to that size, so that its error quotes all of "4k".
  const bool glued = !head.empty() && head.find_last_of(" \t,;|") != head.size() - 1;
  const size_t end = glued ? std::min(text.find_first_of(" \t,;|", head.size()), text.size()) : head.size();
  std::string_view sizes = text.substr(0, end);
  text.remove_prefix(end);
  sizes = sizes.substr(0, sizes.find_last_not_of(" \t,;|") + 1);
  if (!crossed) {
    for (const char separator : {',', ' '}) refuse_cut_number(sizes, separator);
    return words(sizes, " \t,;|");
  }
  std::vector<std::string_view> pieces = split(sizes, contains(sizes, "*") ? '*' : 'x');
  refuse_number_beside(pieces);
  return pieces;
}

}  // namespace

Product product_of(int64_t m, int64_t n, int64_t k, Storage storage) {
  if (!storage.d_row_major) {
    std::swap(m, n);
    std::swap(storage.a_k_major, storage.b_k_major);
  }
  const GemmKind kind{.a_k_major = storage.a_k_major, .b_k_major = storage.b_k_major};
  return {.m = m, .n = n, .k = k, .layout = std::string(gemm::layout_name(kind))};
}

Product blas_product(int64_t m, int64_t n, int64_t k, bool transpose_a, bool transpose_b) {
  return product_of(m, n, k, {.a_k_major = transpose_a, .b_k_major = !transpose_b, .d_row_major = false});
}

std::string epilogue_of(bool reads_c, bool bias) {
  return reads_c || bias ? std::string(gemm::epilogue_name({.bias = bias, .reads_c = reads_c})) : "none";
}

void add_step(Product& product, std::string_view step) {
  product.epilogue =
      product.epilogue == "none" ? std::string(step) : formatted("{}+{}", product.epilogue, step);
}

std::optional<std::string> known_dtype(std::string_view spelling) {
  std::string key = squeezed(spelling);
  for (const std::string_view prefix : {"torch", "c10", "cuda"}) {
    if (key.starts_with(prefix)) key.erase(0, prefix.size());
  }
  if (is_one_of(key, {"bf16", "bfloat16", "r16bf"})) return "bf16";
  if (is_one_of(key, {"f16", "fp16", "float16", "half", "r16f"})) return "f16";
  if (is_one_of(key, {"f32", "fp32", "float32", "float", "single", "r32f"})) return "f32";
  if (key == "tf32") return "tf32";
  if (is_one_of(key, {"f64", "fp64", "float64", "double", "r64f"})) return "f64";
  if (is_one_of(key, {"i8", "s8", "int8", "signedchar", "r8i"})) return "i8";
  if (is_one_of(key, {"i32", "s32", "int32", "int", "r32i"})) return "i32";
  if (is_one_of(key, {"c32f", "c64f"}) || key.starts_with("complex")) return "complex";
  if (is_one_of(key, {"f8", "fp8", "float8"})) return "e4m3";
  if (is_one_of(key, {"f4", "fp4", "mxfp4", "nvfp4"})) return "e2m1";
  if (is_one_of(key, {"i4", "int4"})) return "i4";
  for (const char* format : {"e4m3", "e5m2", "e2m1"}) {
    if (contains(key, format)) return format;
  }
  return {};
}

bool is_fp8_name(std::string_view dtype) { return is_one_of(dtype, {"e4m3", "e5m2"}); }

void set_recorded_types(Product& product, std::string_view a, std::string_view b, std::string_view out) {
  const auto name = [&](std::string_view spelling) {
    const std::optional<std::string> known = known_dtype(spelling);
    if (!known) product.obstacle = formatted("the type {} is not supported", in_quotes(spelling));
    return known.value_or("other");
  };
  product.dtype = name(a);
  product.out_dtype = out == a ? product.dtype : name(out);
  if (product.out_dtype == "tf32") product.out_dtype = "f32";
  const std::string other = b == a ? product.dtype : name(b);
  if (is_fp8_name(product.dtype) && is_fp8_name(other)) {
    product.b_dtype = other;
  } else if (other != product.dtype) {
    product.obstacle = formatted("operands of two types ({} and {}) are not supported", product.dtype, other);
  }
}

void set_recorded_compute(Product& product, std::string_view compute) {
  // A call that lets its inputs be rounded to 16 bits is content with TF32, too.
  if (product.dtype == "f32" && (contains(compute, "TF32") || contains(compute, "32F_FAST_16")))
    product.dtype = "tf32";
}

std::optional<Property> property_named(std::string_view name) {
  const std::string key = column_key(name);
  if (key == "op") return Property::kOp;
  if (is_one_of(key, {"shape", "mxnxk", "mnk", "problem"})) return Property::kShape;
  if (key == "m") return Property::kM;
  if (key == "n") return Property::kN;
  if (key == "k") return Property::kK;
  if (is_one_of(key, {"batch", "batchcount", "batches"})) return Property::kBatch;
  if (is_one_of(key, {"dtype", "datatype", "precision"})) return Property::kDtype;
  if (is_one_of(key, {"outdtype", "out", "outputdtype"})) return Property::kOutDtype;
  if (key == "layout") return Property::kLayout;
  if (key == "epilogue") return Property::kEpilogue;
  if (key == "bdtype") return Property::kBDtype;
  if (key == "scales") return Property::kScales;
  if (key == "accumulate") return Property::kAccumulate;
  if (key == "weights") return Property::kWeights;
  if (key == "groups") return Property::kGroups;
  if (is_one_of(key, {"calls", "count", "callcount"})) return Property::kCalls;
  return {};
}

Product stated_product(const std::vector<Statement>& statements) {
  Product product;
  for (const auto& [property, value] : statements) {
    if (property == Property::kShape && !means_nothing(value)) product = typed_product(value);
  }
  for (const auto& [property, value] : statements) {
    // A number that reads "NaN" was lost on the way, which is not the same as one left open.
    const bool is_number = property >= Property::kM && property <= Property::kBatch;
    const bool open =
        is_number || property == Property::kCalls ? is_one_of(value, {"", "-"}) : means_nothing(value);
    if (!open) apply_statement(product, property, value);
  }
  if (product.n == 0 || product.k == 0) {
    fail(Cause::kBadInput, "{} is missing; expected a whole number", product.n == 0 ? "n" : "k");
  }
  return product;
}

Product typed_product(std::string_view text) {
  std::string without_epilogue(text);
  const std::optional<Statement> epilogue = take_epilogue(without_epilogue);
  const std::string tidy = tidy_typed(without_epilogue);
  std::string_view rest = tidy;
  std::vector<Statement> statements;
  if (!contains(rest.substr(0, rest.find_first_of(" \t,;|")), "=")) {
    const std::vector<std::string_view> sizes = take_sizes(rest);
    if (sizes.size() != 3 || std::ranges::any_of(sizes, means_nothing)) {
      fail(Cause::kBadInput, "{} is not three sizes; expected MxNxK, such as 16x4096x4096", in_quotes(text));
    }
    statements = {{Property::kM, std::string(sizes[0])},
                  {Property::kN, std::string(sizes[1])},
                  {Property::kK, std::string(sizes[2])}};
  }
  if (epilogue) statements.push_back(*epilogue);
  for (const std::string_view word : words(rest, " \t,;|")) {
    Statement statement = contains(word, "=") ? named_statement(word) : bare_statement(word);
    if (std::ranges::count(statements, statement.property, &Statement::property) > 0) {
      fail(Cause::kBadInput, "{} states again what is already stated; keep one", in_quotes(word));
    }
    statements.push_back(std::move(statement));
  }
  return stated_product(statements);
}

bool looks_typed(std::string_view text) {
  const std::string tidy = tidy_typed(text.substr(0, 200));
  const size_t equals = tidy.find('=');
  if (equals != kNowhere && property_named(std::string_view(tidy).substr(0, equals))) return true;
  // "2024 shapes" and "2025-01-31" are titles.
  const size_t after = tidy.find_first_not_of("0123456789 \t");
  const bool word_follows = after != kNowhere && !contains("x*,;|.'_", tidy.substr(after, 1));
  return starts_with_digit(tidy) && (!word_follows || words(tidy.substr(0, after), " \t").size() >= 3);
}

}  // namespace tilehound::sources
