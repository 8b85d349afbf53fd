// The Chrome trace that PyTorch's profiler exports. With record_shapes=True, each operator's event lists the
// sizes, types and strides of its inputs.
#include <algorithm>
#include <map>
#include <nlohmann/json.hpp>

#include "sources/json.hpp"
#include "sources/text.hpp"

namespace tilehound::sources {
namespace {

constexpr size_t kMaxOpenThreads = 10'000;

// An operator that calls the GEMM library itself. aten::linear, aten::matmul and their like only call these.
struct LeafOperator {
  std::string_view name;
  size_t a;  // Which input is A. B follows it, and C precedes it.
  std::string_view obstacle = {};
};

constexpr LeafOperator kLeafOperators[] = {{"mm", 0},
                                           {"bmm", 0},
                                           {"addmm", 1},
                                           {"addmm_", 1},
                                           {"baddbmm", 1},
                                           {"baddbmm_", 1},
                                           {"_int_mm", 0},
                                           {"_addmm_activation", 1, "a fused activation is not supported"},
                                           {"_scaled_mm", 0},
                                           {"_grouped_mm", 0, "grouped products are not supported"},
                                           {"_scaled_mm_v2", 0},
                                           {"_scaled_grouped_mm", 0, "grouped products are not supported"}};

const LeafOperator* leaf_named(std::string_view name) {
  const auto* const place = std::ranges::find(kLeafOperators, name, &LeafOperator::name);
  return place == std::end(kLeafOperators) ? nullptr : place;
}

// A look at the text, to spare most events the parser.
bool mentions_leaf(std::string_view event) {
  constexpr std::string_view kPrefix = "\"aten::";
  for (size_t at = event.find(kPrefix); at != kNowhere; at = event.find(kPrefix, at + 1)) {
    if (leaf_named(between(event.substr(at), kPrefix, '"').value_or(""))) return true;
  }
  return false;
}

struct TracedInput {
  std::vector<int64_t> sizes;
  std::vector<int64_t> strides;  // Empty in older traces.
  std::string type;
  std::string value;  // Of a scalar, in newer traces.

  int64_t rows() const { return sizes[sizes.size() - 2]; }
  int64_t columns() const { return sizes.back(); }
  bool has_strides() const { return strides.size() == sizes.size(); }

  // PyTorch passes a matrix that lies in any other way, a broadcast one included, as a row-major copy.
  bool column_major() const {
    const int64_t row_stride = strides[strides.size() - 2];
    const bool contiguous =
        (rows() == 1 || row_stride == columns()) && (columns() == 1 || strides.back() == 1);
    return !contiguous && row_stride == 1 && strides.back() >= rows();
  }
};

TracedInput traced_input(const Json& arguments, size_t index) {
  const auto item = [&](std::string_view key) -> const Json& {
    const Json& list = member(arguments, key);
    return list.is_array() && index < list.size() ? list[index] : member(list, "");
  };
  const auto numbers = [](const Json& list) {
    std::vector<int64_t> values;
    for (const Json& value : list) {
      if (!value.is_number_unsigned() || value.get<int64_t>() < 0) return std::vector<int64_t>();
      values.push_back(value.get<int64_t>());
    }
    return values;
  };
  return {numbers(item("Input Dims")), numbers(item("Input Strides")), scalar_text(item("Input type")),
          scalar_text(item("Concrete Inputs"))};
}

// For addmm and baddbmm: (C, A, B, [output type,] beta, alpha).
std::string traced_epilogue(const TracedInput& c, const TracedInput& beta, const Product& product) {
  if (is_one_of(beta.value, {"0", "0.", "0.0", "False"})) return "none";
  const bool one_row =
      c.sizes == std::vector{product.n} || (c.sizes == std::vector<int64_t>{1, product.n} && product.m != 1);
  const bool bias = one_row && product.batch == 1 && is_one_of(beta.value, {"", "1", "1.", "1.0", "True"});
  return epilogue_of(!bias, bias);
}

// Nothing if the event has no shapes.
std::optional<Product> traced_product(const LeafOperator& leaf, const Json& arguments) {
  const TracedInput a = traced_input(arguments, leaf.a);
  const TracedInput b = traced_input(arguments, leaf.a + 1);
  if (a.sizes.size() < 2 || b.sizes.size() < 2) return {};
  Product product{.m = a.rows(), .n = b.columns(), .k = a.columns()};
  if (a.has_strides() && b.has_strides()) {
    product = product_of(a.rows(), b.columns(), a.columns(),
                         {.a_k_major = !a.column_major(), .b_k_major = b.column_major()});
  }
  if (a.sizes.size() == 3) product.batch = a.sizes[0];

  // The overloads with an output type have one scalar more, straight after B. 6 is PyTorch's number for f32.
  const size_t after_b = leaf.a + 2;
  const bool has_out_type =
      traced_input(arguments, after_b + 2 * leaf.a).type == "Scalar" && !leaf.name.starts_with('_');
  const bool wide_out = has_out_type && traced_input(arguments, after_b).value == "6";
  const bool scaled = contains(leaf.name, "scaled");  // Its output type is not in a fixed place.
  set_recorded_types(product, a.type, b.type, wide_out ? "f32" : leaf.name == "_int_mm" ? "i32" : a.type);
  if (scaled) product.out_dtype = "other";
  product.epilogue = leaf.a == 0 ? "none"
                                 : traced_epilogue(traced_input(arguments, 0),
                                                   traced_input(arguments, after_b + has_out_type), product);
  if (!leaf.obstacle.empty()) product.obstacle = leaf.obstacle;
  if (scaled && product.obstacle.empty())
    product.obstacle = formatted("{} inputs are not supported", product.dtype);
  return product;
}

struct TracedCall {
  Product product;
  int64_t line = 0;
  double start_us = 0;
  double duration_us = 0;

  bool encloses(const TracedCall& other) const {
    const double middle = other.start_us + other.duration_us / 2;  // The ends are rounded.
    return other.duration_us < duration_us && middle > start_us && middle < start_us + duration_us;
  }
};

// Under autocast or a dispatch mode, an operator's event encloses a second one for the call that really runs.
// So each thread's latest call is held back until the next shows whether it was such a wrapper.
class InnermostCalls {
 public:
  explicit InnermostCalls(Collector& collector) : collector_(collector) {}

  void take(const std::string& thread, TracedCall call) {
    if (held_.size() >= kMaxOpenThreads) flush();
    const auto [place, is_first] = held_.try_emplace(thread, call);
    if (is_first || call.encloses(place->second)) return;
    if (!place->second.encloses(call)) count(place->second);
    place->second = std::move(call);
  }

  void flush() {
    for (const auto& [thread, call] : held_) count(call);
    held_.clear();
  }

 private:
  void count(const TracedCall& call) {
    if (call.product.layout.empty())
      collector_.warn("the trace has no strides, so --layout (or tn) is assumed");
    collector_.attempt(call.line, [&] { collector_.add(call.product); });
  }

  Collector& collector_;
  std::map<std::string, TracedCall> held_;
};

double microseconds(const Json& value) { return value.is_number() ? value.get<double>() : 0; }

}  // namespace

void read_trace(ObjectStream& events, Collector& collector) {
  InnermostCalls calls(collector);
  int64_t without_shapes = 0;
  while (const std::optional<std::string_view> text = events.next()) {
    if (!mentions_leaf(*text)) continue;
    Json event;
    collector.attempt(events.line(), [&] { event = parse_object(*text); });
    const std::string name = scalar_text(member(event, "name"));
    const LeafOperator* const leaf = name.starts_with("aten::") ? leaf_named(name.substr(6)) : nullptr;
    // Flow arrows and the GPU's copy of an annotation bear the operator's name too.
    const bool is_operator = is_one_of(scalar_text(member(event, "cat")), {"cpu_op", "Operator", ""});
    if (!leaf || !is_operator || scalar_text(member(event, "ph")) != "X") continue;

    if (std::optional<Product> product = traced_product(*leaf, member(event, "args"))) {
      calls.take(scalar_text(member(event, "pid")) + " " + scalar_text(member(event, "tid")),
                 {*std::move(product), events.line(), microseconds(member(event, "ts")),
                  microseconds(member(event, "dur"))});
    } else {
      ++without_shapes;
    }
  }
  calls.flush();

  if (events.unfinished()) collector.warn("the trace ends early; the events before that are read");
  if (!collector.found_anything()) {
    fail(Cause::kBadInput, "this trace has {}; profile with record_shapes=True and ProfilerActivity.CPU",
         without_shapes > 0 ? "matrix products but not their shapes" : "no matrix products");
  }
  if (without_shapes > 0)
    collector.warn(formatted("matrix products without shapes skipped: {}", without_shapes));
}

}  // namespace tilehound::sources
