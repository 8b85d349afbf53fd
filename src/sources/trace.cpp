// The Chrome trace that PyTorch's profiler exports. With record_shapes=True, each operator's event lists the
// sizes, types and strides of its inputs.
#include <algorithm>
#include <map>
#include <nlohmann/json.hpp>

#include "sources/json.hpp"
#include "sources/text.hpp"
#include "sources/trace_kernels.hpp"
#include "sources/trace_operators.hpp"

namespace tilehound::sources {
namespace {

// An operator that calls the GEMM library itself. aten::linear, aten::matmul and their like only call these.
struct LeafOperator {
  std::string_view name;
  size_t a;  // Which input is A. B follows it, and C precedes it.
  // Which inputs these are in the scaled and grouped operators; 0 for none. A's scale is input 2.
  size_t scale_b = 0;
  size_t bias = 0;
  size_t out_type = 0;
  size_t fast = 0;
};

constexpr LeafOperator kLeafOperators[] = {{"mm", 0},
                                           {"bmm", 0},
                                           {"addmm", 1},
                                           {"addmm_", 1},
                                           {"baddbmm", 1},
                                           {"baddbmm_", 1},
                                           {"_int_mm", 0},
                                           {"_addmm_activation", 1},
                                           {"_scaled_mm", 0, 3, 4, 6, 7},
                                           {"_scaled_mm_v2", 0, 5, 8, 9, 11},
                                           {"_grouped_mm", 0, 0, 3, 4},
                                           {"_scaled_grouped_mm", 0, 3, 5, 7, 8}};

bool is_of_interest(std::string_view name) {
  return operator_named(kLeafOperators, name) != nullptr || is_other_operator(name);
}

// A look at the text, to spare most events the parser.
bool mentions_leaf(std::string_view event) {
  constexpr std::string_view kPrefix = "\"aten::";
  for (size_t at = event.find(kPrefix); at != kNowhere; at = event.find(kPrefix, at + 1)) {
    if (is_of_interest(between(event.substr(at), kPrefix, '"').value_or(""))) return true;
  }
  return false;
}

// For addmm and baddbmm: (C, A, B, [output type,] beta, alpha).
std::string traced_epilogue(const TracedInput& c, const TracedInput& beta, const Product& product) {
  if (is_one_of(beta.value, {"0", "0.", "0.0", "False"})) return "none";
  const bool one_row =
      c.sizes == std::vector{product.n} || (c.sizes == std::vector<int64_t>{1, product.n} && product.m != 1);
  const bool bias = one_row && product.batch == 1 && is_one_of(beta.value, {"", "1", "1.", "1.0", "True"});
  return epilogue_of(!bias, bias);
}

// A ScalarType is traced as PyTorch's number for it.
std::string numbered_type(const TracedInput& input, const std::string& otherwise) {
  constexpr std::pair<std::string_view, const char*> kTypes[] = {
      {"5", "f16"}, {"6", "f32"}, {"15", "bf16"}, {"23", "e5m2"}, {"24", "e4m3"}};
  for (const auto& [number, name] : kTypes) {
    if (input.value == number) return name;
  }
  return otherwise;
}

// Told by their shapes. Empty if they are none of tilehound's.
std::string traced_scales(const std::vector<int64_t>& a, const std::vector<int64_t>& b,
                          const Product& product) {
  const auto without_ones = [](std::vector<int64_t> sizes) {
    std::erase(sizes, 1);
    return sizes;
  };
  const auto are = [&](int64_t a_lines, int64_t blocks, int64_t b_lines) {
    return without_ones(a) == without_ones({product.batch, a_lines, blocks}) &&
           without_ones(b) == without_ones({std::max(product.batch, product.groups), blocks, b_lines});
  };
  const auto blocks_in = [](int64_t size) { return size / 128 + int64_t{size % 128 != 0}; };
  if (are(1, 1, 1)) return "tensor";
  if (are(*product.m, 1, product.n)) return "row";
  return are(*product.m, blocks_in(product.k), blocks_in(product.n)) ? "block" : "";
}

void read_scaled_or_grouped(const LeafOperator& leaf, const Json& arguments, Product& product) {
  const auto input = [&](size_t index) { return traced_input(arguments, index); };
  const TracedInput a = input(0);
  const TracedInput b = input(1);
  const bool grouped = contains(leaf.name, "grouped");
  // Without values in the trace, an output type that was given cannot be read.
  const bool usually_bf16 = leaf.scale_b > 0 && (grouped || input(leaf.out_type).type == "Scalar");
  set_recorded_types(product, a.type, b.type,
                     numbered_type(input(leaf.out_type), usually_bf16 ? "bf16" : a.type));
  product.epilogue = epilogue_of(false, !input(leaf.bias).sizes.empty());
  if (grouped && b.sizes.size() != 3) {
    product.obstacle = "groups that divide N or K are not supported";
    return;
  }
  if (grouped && a.sizes.size() == 2) product.groups = b.sizes[0];
  if (leaf.scale_b == 0 || !is_fp8_name(product.dtype)) return;
  product.accumulate = input(leaf.fast).value == "True" ? "fast" : "accurate";
  product.scales = traced_scales(input(2).sizes, input(leaf.scale_b).sizes, product);
  if (product.scales.empty()) product.obstacle = "scales of these shapes are not supported";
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
  if (leaf.out_type > 0) {
    read_scaled_or_grouped(leaf, arguments, product);
    return product;
  }

  // The overloads with an output type have one scalar more, straight after B.
  const size_t after_b = leaf.a + 2;
  const bool has_out_type =
      traced_input(arguments, after_b + 2 * leaf.a).type == "Scalar" && !leaf.name.starts_with('_');
  const std::string usual_out = leaf.name == "_int_mm" ? "i32" : a.type;
  set_recorded_types(product, a.type, b.type,
                     has_out_type ? numbered_type(traced_input(arguments, after_b), usual_out) : usual_out);
  product.epilogue = leaf.a == 0 ? "none"
                                 : traced_epilogue(traced_input(arguments, 0),
                                                   traced_input(arguments, after_b + has_out_type), product);
  if (leaf.name == "_addmm_activation") {
    const std::string use_gelu = traced_input(arguments, after_b + 2).value;
    if (use_gelu.empty()) product.obstacle = "the trace does not say which activation is fused";
    add_step(product, use_gelu == "True" ? "gelu_tanh" : "relu");
  }
  return product;
}

bool encloses(const HostSpan& outer, const HostSpan& inner) {
  const double middle = inner.start_us + inner.duration_us / 2;  // The ends are rounded.
  return inner.duration_us < outer.duration_us && middle > outer.start_us &&
         middle < outer.start_us + outer.duration_us;
}

// The calls wait for the end of the trace, where the kernels that they ran are known.
class TracedCalls {
 public:
  // Under autocast or a dispatch mode, an operator's event encloses a second one for the call that really
  // runs. That one alone is kept.
  void take(std::string_view name, const Json& event, int64_t line) {
    std::string key(name);
    for (const char* list : {"Input Dims", "Input Strides", "Input type", "Concrete Inputs"})
      key += member(member(event, "args"), list).dump();
    const auto [distinct, is_new] = distinct_.try_emplace(std::move(key));
    if (is_new) {
      distinct->second.line = line;
      if (const LeafOperator* const leaf = operator_named(kLeafOperators, name)) {
        distinct->second.product = traced_product(*leaf, member(event, "args"));
      } else {
        distinct->second.other = read_other_operator(name, member(event, "args"));
      }
    }
    if (!distinct->second.product && !distinct->second.other) {
      ++without_shapes_;
      return;
    }
    Call call{&distinct->second, host_span(event)};
    const auto [latest, is_first] = latest_.try_emplace(call.span.thread, calls_.size());
    if (is_first) return calls_.push_back(std::move(call));
    Call& previous = calls_[latest->second];
    if (encloses(previous.span, call.span)) {
      previous = std::move(call);
    } else if (!encloses(call.span, previous.span)) {
      latest->second = calls_.size();
      calls_.push_back(std::move(call));
    }
  }

  void add_to(Collector& collector, const TracedKernels& kernels) const {
    int64_t on_cpu = 0;
    for (const Call& call : calls_) {
      const Execution execution = kernels.execution_of(call.span);
      on_cpu += execution == Execution::kOnCpu;
      if (execution == Execution::kOnCpu) continue;
      collector.attempt(call.what->line, [&] {
        if (call.what->product) add_product(*call.what->product, execution, collector);
        if (call.what->other) call.what->other(collector);
      });
    }
    if (on_cpu > 0) collector.warn(formatted("calls that ran on the CPU are not counted: {}", on_cpu));
  }

  int64_t without_shapes() const { return without_shapes_; }

 private:
  struct Distinct {
    std::optional<Product> product;
    OtherCall other;
    int64_t line = 0;
  };
  struct Call {
    const Distinct* what;
    HostSpan span;
  };

  static void add_product(Product product, Execution execution, Collector& collector) {
    if (product.layout.empty()) collector.warn("the trace has no strides, so --layout (or tn) is assumed");
    if (product.dtype == "f32" && execution != Execution::kWithoutTf32) {
      const std::string& asked = collector.options().dtype;
      if (execution == Execution::kWithTf32 || asked == "tf32") {
        product.dtype = "tf32";
      } else if (asked != "f32") {
        collector.warn(
            "the trace has no kernels for its f32 products, so it does not say whether they ran in TF32; add "
            "ProfilerActivity.CUDA, or pass --dtype tf32 if they did");
      }
    }
    collector.add(product);
  }

  std::map<std::string, Distinct> distinct_;
  std::vector<Call> calls_;
  std::map<std::string, size_t> latest_;  // Each thread's last call.
  int64_t without_shapes_ = 0;
};

}  // namespace

TracedInput traced_input(const Json& arguments, size_t index) {
  const auto item = [&](std::string_view key) -> const Json& {
    const Json& list = member(arguments, key);
    return list.is_array() && index < list.size() ? list[index] : member(list, "");
  };
  const auto numbers = [](const Json& list) {
    std::vector<int64_t> values;
    const bool of_one_tensor = list.is_array() && list.size() == 1 && list[0].is_array();  // A Tensor[].
    for (const Json& value : of_one_tensor ? list[0] : list) {
      if (!value.is_number_unsigned() || value.get<int64_t>() < 0) return std::vector<int64_t>();
      values.push_back(value.get<int64_t>());
    }
    return values;
  };
  return {numbers(item("Input Dims")), numbers(item("Input Strides")), scalar_text(item("Input type")),
          scalar_text(item("Concrete Inputs"))};
}

void read_trace(ObjectStream& events, Collector& collector) {
  TracedCalls calls;
  TracedKernels kernels;
  while (const std::optional<std::string_view> text = events.next()) {
    if (TracedKernels::may_concern(*text)) {
      try {
        kernels.take(parse_object(*text));
      } catch (const Error&) {  // The profiler does not escape the quotes in a kernel's name.
      }
    }
    if (!mentions_leaf(*text)) continue;
    Json event;
    collector.attempt(events.line(), [&] { event = parse_object(*text); });
    const std::string name = scalar_text(member(event, "name"));
    const bool is_wanted = name.starts_with("aten::") && is_of_interest(name.substr(6));
    // Flow arrows and the GPU's copy of an annotation bear the operator's name too.
    const bool is_operator = is_one_of(scalar_text(member(event, "cat")), {"cpu_op", "Operator", ""});
    if (is_wanted && is_operator && scalar_text(member(event, "ph")) == "X")
      calls.take(name.substr(6), event, events.line());
  }
  calls.add_to(collector, kernels);

  const int64_t without_shapes = calls.without_shapes();
  if (events.unfinished()) collector.warn("the trace ends early; the events before that are read");
  if (!collector.found_anything()) {
    fail(Cause::kBadInput, "this trace has {}; profile with record_shapes=True and ProfilerActivity.CPU",
         without_shapes > 0 ? "matrix products but not their shapes" : "no matrix products on a GPU");
  }
  if (without_shapes > 0) collector.warn(formatted("calls without shapes skipped: {}", without_shapes));
}

}  // namespace tilehound::sources
