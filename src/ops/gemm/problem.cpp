#include "ops/gemm/problem.hpp"

#include <algorithm>
#include <iterator>

#include "base/error.hpp"
#include "base/hash.hpp"
#include "ops/gemm/groups.hpp"
#include "ops/gemm/operation.hpp"
#include "ops/gemm/packing.hpp"
#include "ops/gemm/trial.hpp"

namespace tilehound::gemm {
namespace {

// Of A, C or D.
double elements(const Shape& shape, int64_t columns) {
  return static_cast<double>(shape.m * columns) * static_cast<double>(shape.matrices());
}

Alignment dense_alignment(const Shape& shape) { return alignment_of(shape.kind, dense_call(shape)); }

// What only FP8, grouped and packed problems have.
std::vector<Problem::Value> rare_fields(const Shape& shape) {
  const GemmKind& kind = shape.kind;
  std::vector<Problem::Value> fields;
  if (kind.mixed_fp8) fields.emplace_back("b_dtype", std::string(to_string(kind.b_type())));
  if (is_fp8(kind.in)) fields.emplace_back("scales", std::string(to_string(kind.scaling)));
  if (kind.fast_sums) fields.emplace_back("accumulate", "fast");
  if (kind.grouped) fields.emplace_back("groups", shape.batch);
  if (kind.is_packed()) fields.emplace_back("weights", std::string(to_string(kind.format)));
  return fields;
}

std::vector<std::string> rare_assignments(const Shape& shape) {
  std::vector<std::string> assignments;
  for (const Problem::Value& field : rare_fields(shape)) {
    const auto assign = [&](const auto& value) { return formatted("{}={}", field.first, value); };
    assignments.push_back(std::visit(assign, field.second));
  }
  return assignments;
}

}  // namespace

const Operation& GemmProblem::operation() const { return kOperation; }

std::string GemmProblem::text() const {
  const GemmKind& kind = shape_.kind;
  const std::string_view epilogue = epilogue_name(kind);
  std::string text = formatted("gemm:m={},n={},k={},batch={},dtype={},out={},layout={},epilogue={}", shape_.m,
                               shape_.n, shape_.k, shape_.matrices(), to_string(kind.in), to_string(kind.out),
                               layout_name(kind), epilogue.empty() ? "none" : epilogue);
  for (const std::string& assignment : rare_assignments(shape_)) text += "," + assignment;
  return text;
}

std::string GemmProblem::label() const {
  const GemmKind& kind = shape_.kind;
  std::string label = formatted("{}x{}x{} {}", shape_.m, shape_.n, shape_.k, to_string(kind.in));
  if (kind.out != default_output(kind.in)) label += formatted("->{}", to_string(kind.out));
  label += formatted(" {}", layout_name(kind));
  if (const std::string_view epilogue = epilogue_name(kind); !epilogue.empty()) {
    const bool steps = starts_with_step(epilogue) && epilogue.find_first_of("(*/-") == std::string_view::npos;
    label += formatted(" {}{}", steps ? "" : "epilogue=", epilogue);
  }
  if (shape_.matrices() > 1) label += formatted(" batch {}", shape_.batch);
  for (const std::string& assignment : rare_assignments(shape_)) label += " " + assignment;
  return label;
}

std::vector<Problem::Value> GemmProblem::fields() const {
  std::vector<Value> fields = {{"op", "gemm"},
                               {"m", shape_.m},
                               {"n", shape_.n},
                               {"k", shape_.k},
                               {"batch", shape_.matrices()},
                               {"dtype", std::string(to_string(shape_.kind.in))},
                               {"out_dtype", std::string(to_string(shape_.kind.out))},
                               {"layout", std::string(layout_name(shape_.kind))},
                               {"epilogue", std::string(epilogue_name(shape_.kind))}};
  std::ranges::move(rare_fields(shape_), std::back_inserter(fields));
  return fields;
}

double GemmProblem::flops() const { return 2 * elements(shape_, shape_.n) * static_cast<double>(shape_.k); }

double GemmProblem::relative_rate(const gpu::Device& device) const {
  if (packed::is_sparse(shape_.kind.format)) return is_fp8(shape_.kind.in) ? 4 : 2;
  if (is_fp8(shape_.kind.in)) return 2;
  // GPUs for data centres have few CUDA cores beside their tensor cores.
  const bool few_cores = device.compute == 80 || (device.compute >= 90 && device.compute < 120);
  if (shape_.kind.in == Dtype::kF32 && few_cores) return 1.0 / 14;
  return size_of(shape_.kind.in) == 4 ? 0.5 : 1;
}

double GemmProblem::bytes() const {
  const GemmKind& kind = shape_.kind;
  const int64_t weights = kind.grouped ? busy_groups(shape_) : shape_.batch;
  const double b = static_cast<double>(dense_call(shape_).stride_b) * static_cast<double>(weights);
  return elements(shape_, shape_.k) * size_of(kind.in) + b * b_unit(kind) +
         elements(shape_, kind.output_columns(shape_.n)) * size_of(kind.out) * (kind.reads_c ? 2 : 1);
}

Signature GemmProblem::signature() const {
  const auto& [m, n, k, batch, kind] = shape_;
  return {hash_of(hash_of_kind(kind), n, k, batch), m, {m, n, k, batch}};
}

ProblemPtr GemmProblem::with_tokens(int64_t tokens) const {
  Shape shape = shape_;
  shape.m = tokens;
  return make_problem(shape);
}

Query GemmProblem::query(const Target& target) const {
  return {
      shape_, alignment_, target.device, target.objective.mode, target.scratch, target.objective.constraints};
}

std::vector<Candidate> GemmProblem::propose(const Target& target, size_t count) const {
  return gemm::rank(query(target), count);
}

std::vector<Candidate> GemmProblem::neighbours(const Target& target, const Config& config) const {
  return gemm::neighbours(query(target), config);
}

const char* GemmProblem::why_infeasible(const Target& target, const Config& config) const {
  return gemm::cannot_run(query(target), config);
}

jit::Program GemmProblem::program(const gpu::Device& device, const Config& config) const {
  return gemm::program(shape_.kind, config, device);
}

Config GemmProblem::general_config(const gpu::Device& device) const {
  return gemm::general_config(shape_.kind, device);
}

Profile GemmProblem::profile(const Target& target, const Config& config) const {
  return gemm::profile(query(target), config);
}

std::string GemmProblem::genre() const {
  const GemmKind& kind = shape_.kind;
  return formatted("{}-to-{}-bit{}{}{}", bits_of(kind.in), bits_of(kind.out), kind.grouped ? " grouped" : "",
                   kind.gated() ? " gated" : "", kind.is_packed() ? " packed" : "");
}

bool GemmProblem::is_tunable() const {
  Alignment dense = dense_alignment(shape_);
  dense.siblings = alignment_.siblings;  // They are tuned as one wide product.
  return shape_.k > 0 && alignment_ == dense;
}

std::unique_ptr<Trial> GemmProblem::trial(Workbench& workbench) const {
  return make_trial(shape_, workbench);
}

const char* GemmProblem::slow_checks() const { return check_file(shape_); }

ProblemPtr make_problem(const Shape& shape) {
  const std::pair<const char*, int64_t> sizes[] = {
      {"m", shape.m}, {"n", shape.n}, {"k", shape.k}, {shape.kind.grouped ? "groups" : "batch", shape.batch}};
  for (const auto& [name, size] : sizes) {
    if (size < 1 || size > kMaxExtent)
      fail(Cause::kBadInput, "{} is {}; expected 1 to {}", name, size, kMaxExtent);
  }
  if (const std::string reason = unsupported(shape); !reason.empty()) throw Error(Cause::kBadInput, reason);
  return std::make_shared<GemmProblem>(shape, dense_alignment(shape));
}

ProblemPtr problem_of_fields(const FieldValues& given) {
  Shape shape{given.size("m", kMaxExtent), given.size("n", kMaxExtent), given.size("k", kMaxExtent),
              given.size("batch", kMaxExtent, 1)};
  GemmKind& kind = shape.kind;
  kind.in = parse_dtype(given.word("dtype", "f16"));
  kind.out = parse_dtype(given.word("out", to_string(default_output(kind.in))));
  kind.scaling = parse_scaling(given.word("scales", to_string(default_scaling(kind.in))));
  kind.fast_sums = parse_fast_sums(given.word("accumulate", "accurate"));
  set_layout(kind, given.word("layout", "tn"));
  set_epilogue(kind, given.word("epilogue", "none"));
  set_b_type(kind, parse_dtype(given.word("b_dtype", to_string(kind.in))));
  kind.format = parse_format(given.word("weights", "dense"), kind.in);
  if (given.has("groups")) set_groups(shape, given.size("groups", kMaxExtent));
  return make_problem(shape);
}

const Shape* shape_of(const Problem& problem) {
  const auto* gemm = dynamic_cast<const GemmProblem*>(&problem);
  return gemm == nullptr ? nullptr : &gemm->shape();
}

}  // namespace tilehound::gemm
