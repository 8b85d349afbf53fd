#include "ops/gemm/problem.hpp"

#include <optional>

#include "ops/fields.hpp"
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
    return formatted("gemm:m={},n={},k={},batch={},dtype={},out={},layout={},epilogue={}", shape_.m, shape_.n,
                     shape_.k, shape_.batch, to_string(kind.in), to_string(kind.out), layout_name(kind),
                     epilogue.empty() ? "none" : epilogue);
  }

  std::string label() const override {
    const GemmKind& kind = shape_.kind;
    std::string label = formatted("{}x{}x{} {}", shape_.m, shape_.n, shape_.k, to_string(kind.in));
    if (kind.out != kind.in) label += formatted("->{}", to_string(kind.out));
    label += formatted(" {}", layout_name(kind));
    if (!epilogue_name(kind).empty()) label += formatted(" {}", epilogue_name(kind));
    if (shape_.batch > 1) label += formatted(" batch {}", shape_.batch);
    return label;
  }

  std::vector<Field> fields() const override {
    return {{"op", "gemm"},
            {"m", shape_.m},
            {"n", shape_.n},
            {"k", shape_.k},
            {"batch", shape_.batch},
            {"dtype", std::string(to_string(shape_.kind.in))},
            {"out_dtype", std::string(to_string(shape_.kind.out))},
            {"layout", std::string(layout_name(shape_.kind))},
            {"epilogue", std::string(epilogue_name(shape_.kind))}};
  }

  double flops() const override { return 2 * elements(shape_.m, shape_.n) * static_cast<double>(shape_.k); }

  double bytes() const override {
    const GemmKind& kind = shape_.kind;
    return elements(shape_.m + shape_.n, shape_.k) * size_of(kind.in) +
           elements(shape_.m, shape_.n) * size_of(kind.out) * (kind.reads_c ? 2 : 1);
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
    return static_cast<double>(rows * columns) * static_cast<double>(shape_.batch);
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
      {"m", shape.m}, {"n", shape.n}, {"k", shape.k}, {"batch", shape.batch}};
  for (const auto& [name, size] : sizes) {
    if (size < 1 || size > kMaxExtent)
      fail(Cause::kBadInput, "{} is {}; expected 1 to {}", name, size, kMaxExtent);
  }
  if (const std::string reason = unsupported(shape.kind); !reason.empty())
    throw Error(Cause::kBadInput, reason);
  return std::make_shared<GemmProblem>(shape);
}

ProblemPtr parse_fields(std::string_view fields) {
  Shape shape;
  std::optional<Dtype> out;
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
    } else {
      fail(Cause::kBadInput, "a GEMM has no \"{}\"; it has m, n, k, batch, dtype, out, layout and epilogue",
           name);
    }
  }
  shape.kind.out = out.value_or(shape.kind.in);
  return make_problem(shape);
}

const Shape* shape_of(const Problem& problem) {
  const auto* gemm = dynamic_cast<const GemmProblem*>(&problem);
  return gemm == nullptr ? nullptr : &gemm->shape();
}

}  // namespace tilehound::gemm
