#include "sources/collector.hpp"

#include <algorithm>
#include <array>
#include <utility>

#include "ops/attention_backward/problem.hpp"
#include "ops/gemm/groups.hpp"
#include "ops/gemm/packing.hpp"
#include "ops/gemm/problem.hpp"
#include "ops/operation.hpp"
#include "sources/model.hpp"
#include "sources/text.hpp"

namespace tilehound::sources {
namespace {

constexpr size_t kMaxShapes = 200'000;
constexpr int kMaxErrors = 100;       // For one source.
constexpr size_t kMaxWarnings = 100;  // For one source.

// One token, a decoding batch, a large one, and a prefill chunk.
const std::vector<int64_t> kDefaultTokens = {1, 16, 128, 2048};

bool has_kind(const std::string& dtype) {
  return is_one_of(dtype, {"f16", "bf16", "f32", "tf32", "e4m3", "e5m2"});
}

std::string default_output(const std::string& dtype) {
  return has_kind(dtype) ? std::string(gemm::to_string(gemm::default_output(parse_dtype(dtype)))) : dtype;
}

std::string canonical_dtype(const std::string& spelling) {
  if (spelling.empty()) return "";
  if (std::optional<std::string> known = known_dtype(spelling)) return *std::move(known);
  return std::string(gemm::to_string(parse_dtype(spelling)));
}

std::string canonical_layout(const std::string& spelling) {
  if (spelling.empty()) return "";
  GemmKind kind;
  gemm::set_layout(kind, spelling);
  return std::string(gemm::layout_name(kind));
}

std::string canonical_epilogue(const std::string& spelling) {
  if (spelling.empty()) return "";
  GemmKind kind;
  gemm::set_epilogue(kind, spelling);
  const std::string_view name = gemm::epilogue_name(kind);
  return name.empty() ? "none" : std::string(name);
}

// The gradients of A and of B. Each is stored as its operand is, and that of D is row-major.
std::array<Product, 2> gradients_of(const Product& forward) {
  GemmKind kind;
  gemm::set_layout(kind, forward.layout);
  const int64_t m = *forward.m;
  std::array<Product, 2> gradients = {
      product_of(m, forward.k, forward.n,
                 {.a_k_major = true, .b_k_major = !kind.b_k_major, .d_row_major = kind.a_k_major}),
      product_of(forward.k, forward.n, m,
                 {.a_k_major = !kind.a_k_major, .b_k_major = false, .d_row_major = !kind.b_k_major})};
  for (Product& gradient : gradients) {
    gradient.batch = forward.batch;
    gradient.groups = forward.groups;
    gradient.dtype = forward.dtype;
    gradient.out_dtype = default_output(forward.dtype);
    gradient.epilogue = "none";
    gradient.calls = forward.calls;
    gradient.origin = forward.origin;
    gradient.obstacle = forward.obstacle;
  }
  return gradients;
}

// Of a grouped product, in the layout of its weights. Null if no kernel takes it.
ProblemPtr weight_gradient_of(const Product& forward) try {
  if (!is_one_of(forward.weights, {"", "dense"}) || !is_one_of(forward.layout, {"tn", "nn"})) return nullptr;
  const bool is_tn = forward.layout == "tn";
  return parse_problem(formatted("weight_gradient:rows={},groups={},height={},width={},dtype={}", *forward.m,
                                 forward.groups, is_tn ? forward.n : forward.k, is_tn ? forward.k : forward.n,
                                 forward.dtype));
} catch (const Error&) {
  return nullptr;
}

// Why `product` cannot run, as far as that shows without a GemmKind; empty if nothing does.
std::string obstacle_of(const Product& product) {
  if (!product.obstacle.empty()) return product.obstacle;
  if (product.m == 0 || product.n == 0 || product.k == 0 || product.batch == 0) {
    return "a size is 0, so there is nothing to tune";
  }
  if (!has_kind(product.dtype)) return formatted("{} inputs are not supported", product.dtype);
  if (!has_kind(product.out_dtype)) return formatted("{} output is not supported", product.out_dtype);
  return "";
}

// One line for a terminal, although the text may quote a user's file.
std::string printable(std::string_view text) {
  constexpr size_t kLongest = 1000;
  std::string result(text.substr(0, kLongest));
  std::ranges::replace_if(
      result, [](char c) { return (c & 0xFF) < ' '; }, '?');
  return result;
}

void add_calls(int64_t& total, int64_t calls) { total = std::min(total + calls, kMaxCalls); }

void add_layer(std::vector<std::string>& layers, const std::string& name) {
  if (!name.empty() && std::ranges::count(layers, name) == 0) layers.push_back(name);
}

}  // namespace

Collector::Collector(const Options& options) : options_(options) {
  options_.dtype = canonical_dtype(options.dtype);
  options_.out_dtype = canonical_dtype(options.out_dtype);
  options_.layout = canonical_layout(options.layout);
  options_.epilogue = canonical_epilogue(options.epilogue);
  if (!options.scales.empty()) options_.scales = gemm::to_string(gemm::parse_scaling(options.scales));
  if (!options.accumulate.empty())
    options_.accumulate = gemm::parse_fast_sums(options.accumulate) ? "fast" : "accurate";
  if (options.tensor_parallel < 1) {
    fail(Cause::kBadInput, "--tp is {}; expected 1 or more", options.tensor_parallel);
  }
}

void Collector::begin_source(std::string name) {
  source_ = std::move(name);
  source_warnings_.clear();
  source_errors_ = 0;
  found_anything_ = false;
}

Product Collector::filled_in(Product product) {
  const auto choose = [&](const char* flag, const std::string& stated, const std::string& option,
                          const std::string& otherwise) {
    if (stated.empty()) return option.empty() ? otherwise : option;
    if (!option.empty() && option != stated && product.obstacle.empty()) {
      warn(formatted("{} {} is not applied where the source states its own", flag, option));
    }
    return stated;
  };
  // What has an obstacle may have a type or an epilogue that only its importer knows.
  if (product.obstacle.empty()) {
    product.dtype = canonical_dtype(product.dtype);
    product.out_dtype = canonical_dtype(product.out_dtype);
    product.epilogue = canonical_epilogue(product.epilogue);
  }
  product.dtype = choose("--dtype", product.dtype, options_.dtype, "f16");
  product.out_dtype =
      choose("--out-dtype", product.out_dtype, options_.out_dtype, default_output(product.dtype));
  product.layout = choose("--layout", canonical_layout(product.layout), options_.layout, "tn");
  product.epilogue =
      choose("--epilogue", product.epilogue, product.epilogue_placed ? "" : options_.epilogue, "none");
  if (is_fp8_name(product.dtype)) {
    product.scales = choose("--scales", lowercase(product.scales), options_.scales, "tensor");
    product.accumulate = choose("--accumulate", lowercase(product.accumulate), options_.accumulate, "");
  } else if (!options_.scales.empty() || !options_.accumulate.empty()) {
    warn("--scales and --accumulate apply only to FP8 inputs");
  }
  if (product.groups == 0 && product.batch == 1) product.groups = options_.groups;
  return product;
}

void Collector::add(const Product& stated) {
  Product product = filled_in(stated);
  found_anything_ = true;
  const auto merge_with_gradients = [&] {
    merge(product);
    if (options_.training) merge_gradients(product);
  };
  if (product.m) return merge_with_gradients();

  for (const int64_t tokens : token_counts()) {
    product.m = product.origin.pass.tokens = tokens;
    merge_with_gradients();
    check_limits();
  }
}

void Collector::add(ProblemPtr problem, int64_t calls, const std::string& planned_config,
                    const Origin& origin) {
  found_anything_ = true;
  merge(problem, calls, planned_config, origin);
  if (options_.training) {
    const attention::Shape* forward = attention::shape_of(*problem);
    if (forward != nullptr && attention_backward::unsupported(*forward) == nullptr) {
      merge(attention_backward::backward_of(*problem), calls, "", origin);
    } else {
      warn(formatted("--training adds no gradients of {}", problem->label()));
    }
  }
  check_limits();
}

void Collector::merge_gradients(const Product& forward) {
  auto [of_input, of_weights] = gradients_of(forward);
  if (forward.groups > 0 && obstacle_of(forward).empty()) {
    const ProblemPtr summed = weight_gradient_of(forward);
    if (summed != nullptr && options_.has_kernels(*summed)) {
      merge(of_input);
      return merge(summed, forward.calls, "", forward.origin);
    }
    of_input.obstacle = of_weights.obstacle =
        "the gradients of grouped products need Hopper, dense 16-bit weights, and N and K that are multiples "
        "of 8";
  }
  merge(of_input);
  merge(of_weights);
}

void Collector::add_unsupported(Unsupported problem, const Origin& origin) {
  found_anything_ = true;
  problem.reason = printable(problem.reason);
  std::string key = problem.reason;
  for (const auto& [name, value] : problem.fields)
    key += std::visit([](const auto& item) { return formatted(" {}", item); }, value);
  const auto [place, is_new] = unsupported_index_.try_emplace(key, workload_.unsupported.size());
  if (is_new) workload_.unsupported.push_back({std::move(problem.fields), 0, std::move(problem.reason)});
  Unsupported& known = workload_.unsupported[place->second];
  if (!origin.repeated) add_calls(known.calls, problem.calls);
  add_layer(known.layers, origin.layer);
}

const std::vector<int64_t>& Collector::token_counts() {
  used_tokens_ = true;
  if (!options_.tokens.empty()) return options_.tokens;
  warn("no --tokens given, so M is 1, 16, 128 and 2048");
  return kDefaultTokens;
}

void Collector::merge(const Product& product) {
  if (const std::string reason = obstacle_of(product); !reason.empty())
    return merge_unsupported(product, reason);

  gemm::Shape shape{.m = *product.m, .n = product.n, .k = product.k, .batch = product.batch};
  shape.kind.in = parse_dtype(product.dtype);
  shape.kind.out = parse_dtype(product.out_dtype);
  gemm::set_layout(shape.kind, product.layout);
  gemm::set_epilogue(shape.kind, product.epilogue);
  if (!product.b_dtype.empty()) gemm::set_b_type(shape.kind, parse_dtype(product.b_dtype));
  shape.kind.scaling =
      product.scales.empty() ? gemm::default_scaling(shape.kind.in) : gemm::parse_scaling(product.scales);
  shape.kind.fast_sums = !product.accumulate.empty() && gemm::parse_fast_sums(product.accumulate);
  if (!product.weights.empty()) shape.kind.format = gemm::parse_format(product.weights, shape.kind.in);
  if (product.groups > 0) gemm::set_groups(shape, product.groups);
  if (const std::string reason = gemm::unsupported(shape); !reason.empty()) {
    return merge_unsupported(product, reason);
  }

  merge(gemm::make_problem(shape), product.calls, product.planned_config, product.origin);
}

void Collector::merge(ProblemPtr problem, int64_t calls, const std::string& planned_config,
                      const Origin& origin) {
  const auto [place, is_new] = entry_index_.try_emplace(problem->text(), workload_.entries.size());
  if (is_new) workload_.entries.push_back({std::move(problem), 0});
  Entry& entry = workload_.entries[place->second];
  // Each of a plan's rows for a problem repeats its calls.
  if (planned_config.empty() || entry.planned_configs.empty()) {
    if (!origin.repeated) add_calls(entry.calls, calls);
    if (origin.pass.tokens > 0) add_calls(entry.calls_by_pass[origin.pass], calls);
  }
  if (!planned_config.empty()) entry.planned_configs.push_back(planned_config);
  add_layer(entry.layers, origin.layer);
}

void Collector::merge_unsupported(const Product& product, const std::string& reason) {
  std::vector<Problem::Value> fields = {{"op", "gemm"},
                                        {"m", *product.m},
                                        {"n", product.n},
                                        {"k", product.k},
                                        {"batch", product.batch},
                                        {"dtype", product.dtype},
                                        {"out_dtype", product.out_dtype},
                                        {"layout", product.layout},
                                        {"epilogue", product.epilogue == "none" ? "" : product.epilogue}};
  if (product.groups > 0) fields.emplace_back("groups", product.groups);
  add_unsupported({std::move(fields), product.calls, reason}, product.origin);
}

void Collector::check_limits() const {
  if (workload_.entries.size() + workload_.unsupported.size() > kMaxShapes) {
    fail(Cause::kBadInput, "more than {} distinct shapes, so the rest was not read; split the workload",
         kMaxShapes);
  }
  if (source_errors_ >= kMaxErrors) fail(Cause::kBadInput, "{} errors, so the rest was not read", kMaxErrors);
}

void Collector::error(int64_t line, std::string_view message) {
  workload_.errors.push_back(line > 0 ? formatted("{}:{}: {}", source_, line, printable(message))
                                      : formatted("{}: {}", source_, printable(message)));
  ++source_errors_;
  found_anything_ = true;
}

void Collector::warn(std::string_view message) {
  if (source_warnings_.size() < kMaxWarnings && source_warnings_.emplace(message).second) {
    workload_.warnings.push_back(formatted("{}: {}", source_, message));
  }
}

Workload Collector::finish() {
  if (workload_.errors.empty()) {
    if (!options_.tokens.empty() && !used_tokens_) {
      workload_.warnings.emplace_back("--tokens is not applied, since every problem has its own sizes");
    }
    if (!saw_model_) warn_of_model_options(options_, workload_.warnings);
  }
  return std::move(workload_);
}

}  // namespace tilehound::sources
