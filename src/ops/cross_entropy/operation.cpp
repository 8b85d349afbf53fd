#include "ops/cross_entropy/operation.hpp"

#include "ops/cross_entropy/call.hpp"
#include "ops/cross_entropy/guide.hpp"
#include "ops/cross_entropy/kernel.hpp"
#include "ops/types.hpp"

namespace tilehound::cross_entropy {
namespace {

const CrossEntropyCall& as_own(const Call& call) { return static_cast<const CrossEntropyCall&>(call); }

class CrossEntropyLauncher final : public Launcher {
 public:
  CrossEntropyLauncher(const jit::Cubin& cubin, const gpu::Device& device) : kernel_(cubin, device) {}

  size_t scratch_bytes(const Call& /*call*/) const override { return 0; }

  void launch(const Call& call, const Pointers& at, void* /*scratch*/, CUstream stream,
              int /*sm_limit*/) const override {
    kernel_.launch(as_own(call).params_at(at), stream);
  }

 private:
  Kernel kernel_;
};

class CrossEntropySolution final : public Solution {
 public:
  explicit CrossEntropySolution(jit::CubinPtr cubin)
      : cubin_(std::move(cubin)), type_(read_launch(*cubin_).type) {}

  bool can_run(const Call& call, const Demands& /*demands*/, const gpu::Device& /*device*/) const override {
    return as_own(call).problem().shape().type == type_;
  }

  std::unique_ptr<Launcher> load(const gpu::Device& device) const override {
    return std::make_unique<CrossEntropyLauncher>(*cubin_, device);
  }

 private:
  jit::CubinPtr cubin_;
  Dtype type_;
};

ProblemPtr problem_of_fields(const FieldValues& given) {
  const Shape shape{static_cast<int>(given.size("rows", kMaxExtent)),
                    static_cast<int>(given.size("classes", kMaxExtent)),
                    parse_dtype(given.word("dtype", "f16"))};
  if (const char* reason = unsupported(shape)) fail(Cause::kBadInput, "{}", reason);
  return std::make_shared<CrossEntropyProblem>(shape);
}

constexpr Field kFields[] = {
    {"rows", Field::kSize, true}, {"classes", Field::kSize, true}, {"dtype", Field::kType}};

constexpr const char* kOperandNames[] = {"logits", "labels", "losses", "gradients", "weights"};

}  // namespace

const Operation kOperation{.name = "cross_entropy",
                           .title = "cross-entropy",
                           .legend = "Cross-entropy has rows x classes.",
                           .baselines = "missing: no library has it, so compare it with the hardware limit.",
                           .tokens = "number of rows",
                           .fields = kFields,
                           .operands = kOperandNames,
                           .make_problem = problem_of_fields,
                           .read_call = [](const void* args) -> std::unique_ptr<Call> {
                             return std::make_unique<CrossEntropyCall>(
                                 static_cast<const tilehound_cross_entropy_args*>(args), Purpose::kLaunch);
                           },
                           .read_solution = [](const jit::CubinPtr& cubin,
                                               std::string_view /*config*/) -> std::unique_ptr<Solution> {
                             return std::make_unique<CrossEntropySolution>(cubin);
                           },
                           .guide = guide};

}  // namespace tilehound::cross_entropy
