#include "ops/gemm/problem.hpp"

#include <algorithm>
#include <optional>

#include "ops/fields.hpp"
#include "ops/gemm/groups.hpp"
#include "ops/gemm/space.hpp"
#include "ops/gemm/trial.hpp"

namespace tilehound::gemm {
namespace {

class GemmProblem final : public Problem {
 public:
  explicit GemmProblem(const Shape& shape) : shape_(shape) {}

  const Shape& shape() const { return shape_; }

  std::string text() const override {
    const GemmKind& kind = shape_.kind;
    const std::string_view epilogue = epilogue_name(kind);
    std::string text =
        formatted("gemm:m={},n={},k={},batch={},dtype={},out={},layout={},epilogue={}", shape_.m, shape_.n,
                  shape_.k, shape_.matrices(), to_string(kind.in), to_string(kind.out), layout_name(kind),
                  epilogue.empty() ? "none" : epilogue);
    for (const std::string& assignment : rare_assignments()) text += "," + assignment;
    return text;
  }

  std::string label() const override {
    const GemmKind& kind = shape_.kind;
    std::string label = formatted("{}x{}x{} {}", shape_.m, shape_.n, shape_.k, to_string(kind.in));
    if (kind.out != default_output(kind.in)) label += formatted("->{}", to_string(kind.out));
    label += formatted(" {}", layout_name(kind));
    if (const std::string_view epilogue = epilogue_name(kind); !epilogue.empty()) {
      const bool steps =
          starts_with_step(epilogue) && epilogue.find_first_of("(*/-") == std::string_view::npos;
      label += formatted(" {}{}", steps ? "" : "epilogue=", epilogue);
    }
    if (shape_.matrices() > 1) label += formatted(" batch {}", shape_.batch);
    for (const std::string& assignment : rare_assignments()) label += " " + assignment;
    return label;
  }

  std::vector<Field> fields() const override {
    std::vector<Field> fields = {{"op", "gemm"},
                                 {"m", shape_.m},
                                 {"n", shape_.n},
                                 {"k", shape_.k},
                                 {"batch", shape_.matrices()},
                                 {"dtype", std::string(to_string(shape_.kind.in))},
                                 {"out_dtype", std::string(to_string(shape_.kind.out))},
                                 {"layout", std::string(layout_name(shape_.kind))},
                                 {"epilogue", std::string(epilogue_name(shape_.kind))}};
    std::ranges::move(rare_fields(), std::back_inserter(fields));
    return fields;
  }

  double flops() const override { return 2 * elements(shape_.m, shape_.n) * static_cast<double>(shape_.k); }

  double relative_rate(const gpu::Device& device) const override {
    if (is_fp8(shape_.kind.in)) return 2;
    // GPUs for data centres have few CUDA cores beside their tensor cores.
    const bool few_cores = device.compute == 80 || (device.compute >= 90 && device.compute < 120);
    if (shape_.kind.in == Dtype::kF32 && few_cores) return 1.0 / 14;
    return size_of(shape_.kind.in) == 4 ? 0.5 : 1;
  }

  double bytes() const override {
    const GemmKind& kind = shape_.kind;
    const int64_t weights = kind.grouped ? busy_groups(shape_) : shape_.batch;
    const double b = static_cast<double>(shape_.n * shape_.k) * static_cast<double>(weights);
    return (elements(shape_.m, shape_.k) + b) * size_of(kind.in) +
           elements(shape_.m, kind.output_columns(shape_.n)) * size_of(kind.out) * (kind.reads_c ? 2 : 1);
  }

  int64_t tokens() const override { return shape_.m; }

  ProblemPtr with_tokens(int64_t tokens) const override {
    Shape shape = shape_;
    shape.m = tokens;
    return make_problem(shape);
  }

  std::vector<Candidate> rank(const Target& target, size_t count) const override {
    std::vector<Candidate> ranked = gemm::rank(query(target.device, target.objective), count);
    if (ranked.empty() && count > 0) {
      fail(Cause::kBadInput, "no kernel for {} on {} keeps the constraints ({})", label(), target.device.name,
           describe(target.objective.constraints));
    }
    return ranked;
  }

  std::vector<Candidate> neighbours(const Target& target, const Config& config) const override {
    return gemm::neighbours(query(target.device, target.objective), config);
  }

  std::string objection(const gpu::Device& device, const Config& config) const override {
    return gemm::objection(query(device, {}), config);
  }

  std::string breach(const Target& target, const Config& config) const override {
    return gemm::objection(query(target.device, target.objective), config);
  }

  jit::Program program(const gpu::Device& device, const Config& config) const override {
    return gemm::program(shape_.kind, config, device);
  }

  Config general_config(const gpu::Device& device) const override {
    return gemm::general_config(shape_.kind, device);
  }

  std::unique_ptr<Trial> trial(Workbench& workbench) const override { return make_trial(shape_, workbench); }

 private:
  double elements(int64_t rows, int64_t columns) const {
    return static_cast<double>(rows * columns) * static_cast<double>(shape_.matrices());
  }

  // What only FP8 and grouped problems have.
  std::vector<Field> rare_fields() const {
    const GemmKind& kind = shape_.kind;
    std::vector<Field> fields;
    if (kind.mixed_fp8) fields.emplace_back("b_dtype", std::string(to_string(kind.b_type())));
    if (is_fp8(kind.in)) fields.emplace_back("scales", std::string(to_string(kind.scaling)));
    if (kind.fast_sums) fields.emplace_back("accumulate", "fast");
    if (kind.grouped) fields.emplace_back("groups", shape_.batch);
    return fields;
  }

  std::vector<std::string> rare_assignments() const {
    std::vector<std::string> assignments;
    for (const Field& field : rare_fields()) {
      const auto assign = [&](const auto& value) { return formatted("{}={}", field.first, value); };
      assignments.push_back(std::visit(assign, field.second));
    }
    return assignments;
  }

  Query query(const gpu::Device& device, const Objective& objective) const {
    return {shape_, alignment_of(shape_.kind, dense_call(shape_)),
            device, objective.mode,
            true,   objective.constraints};
  }

  Shape shape_;
};

}  // namespace

ProblemPtr make_problem(const Shape& shape) {
  const std::pair<const char*, int64_t> sizes[] = {
      {"m", shape.m}, {"n", shape.n}, {"k", shape.k}, {shape.kind.grouped ? "groups" : "batch", shape.batch}};
  for (const auto& [name, size] : sizes) {
    if (size < 1 || size > kMaxExtent)
      fail(Cause::kBadInput, "{} is {}; expected 1 to {}", name, size, kMaxExtent);
  }
  if (const std::string reason = unsupported(shape); !reason.empty()) throw Error(Cause::kBadInput, reason);
  return std::make_shared<GemmProblem>(shape);
}

ProblemPtr parse_fields(std::string_view fields) {
  Shape shape;
  std::optional<Dtype> out;
  std::optional<Dtype> b_type;
  std::optional<Scaling> scaling;
  std::optional<int64_t> groups;
  for (const auto& [name, value] : parse_assignments(fields)) {
    if (name == "m") {
      shape.m = parse_number<int64_t>(name, value);
    } else if (name == "n") {
      shape.n = parse_number<int64_t>(name, value);
    } else if (name == "k") {
      shape.k = parse_number<int64_t>(name, value);
    } else if (name == "batch") {
      shape.batch = parse_number<int64_t>(name, value);
    } else if (name == "dtype") {
      shape.kind.in = parse_dtype(value);
    } else if (name == "out") {
      out = parse_dtype(value);
    } else if (name == "layout") {
      set_layout(shape.kind, value);
    } else if (name == "epilogue") {
      set_epilogue(shape.kind, value);
    } else if (name == "b_dtype") {
      b_type = parse_dtype(value);
    } else if (name == "scales") {
      scaling = parse_scaling(value);
    } else if (name == "accumulate") {
      shape.kind.fast_sums = parse_fast_sums(value);
    } else if (name == "groups") {
      groups = parse_number<int64_t>(name, value);
    } else {
      fail(Cause::kBadInput,
           "a GEMM has no \"{}\"; it has m, n, k, batch, dtype, out, layout, epilogue, b_dtype, scales, "
           "accumulate and groups",
           name);
    }
  }
  shape.kind.out = out.value_or(default_output(shape.kind.in));
  shape.kind.scaling = scaling.value_or(default_scaling(shape.kind.in));
  set_b_type(shape.kind, b_type.value_or(shape.kind.in));
  if (groups) set_groups(shape, *groups);
  return make_problem(shape);
}

const Shape* shape_of(const Problem& problem) {
  const auto* gemm = dynamic_cast<const GemmProblem*>(&problem);
  return gemm == nullptr ? nullptr : &gemm->shape();
}

}  // namespace tilehound::gemm
