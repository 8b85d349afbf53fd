// All the host code of an operation that tilehound does not know.
#include "ops/operation.hpp"

#include "base/hash.hpp"
#include "gpu/grid_launch.hpp"
#include "kernels/rownorm/launch.h"
#include "ops/arguments.hpp"
#include "ops/description.hpp"
#include "ops/trial.hpp"
#include "ops/workbench.hpp"
#include "rownorm.h"

namespace tilehound::rownorm {

extern const Operation kOperation;

namespace {

constexpr int kMaxExtent = 1 << 16;

Launch read_launch(const jit::Cubin& cubin) {
  return read_description<Launch>(
      cubin, sizeof(Launch), [](const Launch& launch) { return all_within({launch.slices}, 1, kThreads); });
}

class Kernels {
 public:
  Kernels(const jit::Cubin& cubin, const gpu::Device& /*device*/)
      : slices_(read_launch(cubin).slices),
        module_(gpu::load_module(cubin.image)),
        sum_(module_, "tilehound_kernel", kThreads),
        combine_(module_, "tilehound_combine", kThreads),
        scale_(module_, "tilehound_finish", kThreads) {}

  size_t scratch_bytes(int rows) const { return sizeof(float) * rows * (slices_ + 1); }

  void launch(Params params, CUstream stream) const {
    void* arguments[] = {&params};
    sum_.launch(int64_t{params.rows} * slices_, false, arguments, stream);
    combine_.launch(params.rows, false, arguments, stream);
    scale_.launch(params.rows, false, arguments, stream);
  }

 private:
  int slices_;
  gpu::Module module_;
  gpu::Function sum_, combine_, scale_;
};

class NormTrial final : public Trial {
 public:
  NormTrial(int rows, int columns, Workbench& workbench)
      : rows_(rows), columns_(columns), workbench_(workbench) {
    reserve(1);
  }

  std::string cannot_run(const jit::Cubin& cubin) override try {
    workbench_.loaded<Kernels>(cubin);
    return "";
  } catch (const Error& error) {
    if (error.cause() == Cause::kOutOfMemory) throw;
    return error.what();
  }

  Usage usage(const jit::Cubin& cubin) override {
    return Usage::of(workbench_.loaded<Kernels>(cubin).scratch_bytes(rows_), 3);
  }

  void fill_operands(int sets) override {
    reserve(sets);
    workbench_.fill_normal({.first = memory_,
                            .elements = 2 * elements() * sets,
                            .type = Dtype::kF32,
                            .seed = workbench_.next_seed()});
  }

  TimedCall call(const jit::Cubin& cubin) override {
    return [this, &kernels = workbench_.loaded<Kernels>(cubin)](int set) {
      kernels.launch(params(set), workbench_.stream());
    };
  }

  std::vector<BaselineChoices> baselines() override { return {}; }

  // One check stands for all.
  std::string check(Check /*check*/, const jit::Cubin& cubin) override {
    fill_operands(1);
    check::Findings* findings = workbench_.clear_findings();
    workbench_.poison(params(0).y, elements() * sizeof(float));
    workbench_.poison(params(0).scratch, workbench_.loaded<Kernels>(cubin).scratch_bytes(rows_));
    call(cubin)(0);
    gpu::launch(workbench_.check_kernel("rownorm/check.cuh", "compare_rows"), workbench_.blocks_for(rows_),
                check::kThreads, workbench_.stream(), params(0), findings);
    const check::Findings found = workbench_.read_findings();
    return found.wrong == 0
               ? ""
               : formatted("Y[{}] is {} instead of {}", found.index, found.found, found.expected);
  }

 private:
  u64 elements() const { return static_cast<u64>(rows_) * columns_; }

  void reserve(int sets) {
    memory_ = reinterpret_cast<float*>(
        workbench_.arena(static_cast<double>(2 * sizeof(float) * elements() * sets)));
  }

  Params params(int set) const {
    float* x = memory_ + 2 * elements() * set;
    return {rows_, columns_, x, x + elements(), reinterpret_cast<float*>(workbench_.workspace())};
  }

  int rows_;
  int columns_;
  Workbench& workbench_;
  float* memory_ = nullptr;
};

class NormProblem final : public Problem {
 public:
  NormProblem(int64_t rows, int64_t columns)
      : rows(static_cast<int>(rows)), columns(static_cast<int>(columns)) {}

  const Operation& operation() const override { return kOperation; }
  std::vector<Value> fields() const override {
    return {{"op", "rownorm"}, {"rows", rows}, {"columns", columns}};
  }
  Signature signature() const override { return {hash_of(Launch{}.version, columns), rows, {rows, columns}}; }
  double flops() const override { return 3.0 * rows * columns; }
  double bytes() const override { return 2.0 * sizeof(float) * rows * columns; }
  ProblemPtr with_tokens(int64_t tokens) const override {
    return std::make_shared<NormProblem>(tokens, columns);
  }

  // A warp adds 32 elements at a step, and each slice costs another.
  std::vector<Candidate> propose(const Target& /*target*/, size_t count) const override {
    const Family& family = find_family("sliced");
    std::vector<Candidate> all;
    for (const int slices : family.knobs[0].values)
      all.push_back({{&family, {slices}}, 5 + 0.01 * (ceil_div(columns, kThreads * slices) + slices)});
    std::ranges::sort(all, {}, &Candidate::predicted_us);
    all.resize(std::min(count, all.size()));
    return all;
  }

  jit::Program program(const gpu::Device& device, const Config& config) const override {
    return instantiate(config, "rownorm/launch.h", "", gpu::architecture(device));
  }
  Config general_config(const gpu::Device& /*device*/) const override { return parse_config("sliced"); }
  std::unique_ptr<Trial> trial(Workbench& workbench) const override {
    return std::make_unique<NormTrial>(rows, columns, workbench);
  }

  int rows;
  int columns;
};

class NormCall final : public Call {
 public:
  explicit NormCall(const rownorm_args& args)
      : problem_(read_extent(args.rows, "rows", kMaxExtent),
                 read_extent(args.columns, "columns", kMaxExtent)),
        pointers_{args.x, args.y} {
    check_pointer(args.x, "x", sizeof(float), Purpose::kLaunch);
    check_pointer(args.y, "y", sizeof(float), Purpose::kLaunch);
  }

  const NormProblem& problem() const override { return problem_; }
  bool empty() const override { return problem_.rows == 0 || problem_.columns == 0; }
  Pointers pointers() const override { return pointers_; }
  // The cost model does not look at the rows.
  ProblemPtr rounded() const override { return problem_.with_tokens(1); }
  uint64_t route_key() const override { return problem_.signature().series; }

 private:
  NormProblem problem_;
  Pointers pointers_;
};

class NormLauncher final : public Launcher {
 public:
  NormLauncher(const jit::Cubin& cubin, const gpu::Device& device) : kernels_(cubin, device) {}

  size_t scratch_bytes(const Call& call) const override {
    return kernels_.scratch_bytes(problem_of(call).rows);
  }

  void launch(const Call& call, const Pointers& at, void* scratch, CUstream stream,
              int /*sm_limit*/) const override {
    kernels_.launch({problem_of(call).rows, problem_of(call).columns, static_cast<const float*>(at[0]),
                     static_cast<float*>(const_cast<void*>(at[1])), static_cast<float*>(scratch)},
                    stream);
  }

 private:
  static const NormProblem& problem_of(const Call& call) {
    return static_cast<const NormCall&>(call).problem();
  }

  Kernels kernels_;
};

class NormSolution final : public Solution {
 public:
  explicit NormSolution(jit::CubinPtr cubin) : cubin_(std::move(cubin)) { read_launch(*cubin_); }

  bool can_run(const Call& /*call*/, const Demands& demands, const gpu::Device& /*device*/) const override {
    return demands.scratch;
  }
  std::unique_ptr<Launcher> load(const gpu::Device& device) const override {
    return std::make_unique<NormLauncher>(*cubin_, device);
  }

 private:
  jit::CubinPtr cubin_;
};

constexpr Field kFields[] = {{"rows", Field::kSize, true}, {"columns", Field::kSize, true}};
constexpr const char* kOperandNames[] = {"x", "y"};

// The build quotes the files under kernels/.
const std::map<std::string, std::string> kKernelFiles{
#include "rownorm_kernels.inc"
};

}  // namespace

const Operation kOperation{
    .name = "rownorm",
    .title = "row normalisation",
    .legend = "Rows are normalised one by one.",
    .baselines = "missing.",
    .tokens = "number of rows",
    .fields = kFields,
    .operands = kOperandNames,
    .make_problem = [](const FieldValues& given) -> ProblemPtr {
      return std::make_shared<NormProblem>(given.size("rows", kMaxExtent), given.size("columns", kMaxExtent));
    },
    .read_call = [](const void* args) -> std::unique_ptr<Call> {
      return std::make_unique<NormCall>(
          read_struct(static_cast<const rownorm_args*>(args), {}, sizeof(rownorm_args), "rownorm_args"));
    },
    .read_solution = [](const jit::CubinPtr& cubin, std::string_view /*config*/)
        -> std::unique_ptr<Solution> { return std::make_unique<NormSolution>(cubin); }};

[[maybe_unused]] const bool kRegistered = (register_operation(kOperation, kKernelFiles), true);

}  // namespace tilehound::rownorm
