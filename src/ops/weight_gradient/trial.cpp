#include "ops/weight_gradient/trial.hpp"

#include "check/weight_gradient.h"
#include "ops/gemm/groups.hpp"
#include "ops/operand_set.hpp"
#include "ops/weight_gradient/kernel.hpp"

namespace tilehound::weight_gradient {
namespace {

constexpr const char* kGradientChecks = "check/weight_gradient.cuh";
constexpr int kCheckPadding = 8;  // Elements between the rows of a check's operands.

std::byte* bytes_of(const void* operand) { return static_cast<std::byte*>(const_cast<void*>(operand)); }

// Each group's first row, and then the last one's end.
std::vector<int> starts_of(const std::vector<int>& ends, int rows) {
  std::vector<int> starts{0};
  for (const int end : ends) starts.push_back(std::clamp(end, starts.back(), rows));
  return starts;
}

class GradientTrial final : public Trial {
 public:
  GradientTrial(const Shape& shape, Workbench& workbench)
      : shape_(shape), as_product_{.m = shape.rows, .batch = shape.groups}, workbench_(workbench) {
    lay_out(1, kCheckPadding);
  }

  void constrain(const Constraints& constraints) override { constraints_ = constraints; }

  std::string cannot_run(const jit::Cubin& cubin) override try {
    const WeightGradientLaunch& launch = workbench_.loaded<Kernel>(cubin).description();
    if (launch.type != shape_.type) return "it was compiled for another type";
    return keeps(constraints_, launch.cluster) ? "" : "one of its clusters exceeds the SM limit";
  } catch (const Error& error) {
    if (error.cause() == Cause::kOutOfMemory) throw;
    return error.what();
  }

  Usage usage(const jit::Cubin& /*cubin*/) override { return Usage::of(kScratchBytes, 2); }

  void fill_operands(int sets) override {
    lay_out(sets, 0);
    for (const WeightGradientParams& each : calls_) {
      for (const check::Columns& matrix : inputs_of(each)) fill_normal(matrix);
      write(each.group_ends, gemm::typical_group_ends(as_product_));
    }
  }

  TimedCall call(const jit::Cubin& cubin) override {
    return [this, &kernel = workbench_.loaded<Kernel>(cubin)](int set) { launch(kernel, set); };
  }

  std::vector<BaselineChoices> baselines() override { return {}; }

  std::string check(Check check, const jit::Cubin& cubin) override {
    const Kernel& kernel = workbench_.loaded<Kernel>(cubin);
    const bool follows_timing = check == Check::kNewValues || check == Check::kLateWriter;
    if (follows_timing) {  // This gives the kernel something to remember.
      fill_operands(1);
      launch(kernel, 0);
    }
    const auto [arena, bytes] = lay_out(1, follows_timing ? 0 : kCheckPadding);
    const WeightGradientParams& call = calls_[0];
    const auto d_bytes = static_cast<size_t>(2 * shape_.output_elements());
    workbench_.poison(bytes_of(arena), bytes);
    write_inputs(check);

    std::byte* const scratch = workbench_.workspace();
    workbench_.poison(scratch, kScratchBytes);
    const check::Spans watched{{{arena, static_cast<u64>(bytes_of(call.d) - bytes_of(arena))},
                                {bytes_of(call.d) + d_bytes, kGuardBytes},
                                {scratch - kGuardBytes, kGuardBytes},
                                {scratch + kScratchBytes, kGuardBytes}}};
    check::Findings* findings = workbench_.clear_findings();
    workbench_.add_checksums(watched, findings->checksums_before);
    launch(kernel, 0);
    workbench_.add_checksums(watched, findings->checksums_after);
    const bool exact = check == Check::kExact || check == Check::kCancellation;
    run("compare_sums", shape_.output_elements(), call, shape_.type, table_, exact, findings);
    if (std::string fault = describe(workbench_.read_findings()); !fault.empty()) return fault;
    return check != Check::kRandom || repeats(kernel, {call.d, d_bytes}) ? ""
                                                                         : "a second call gave other bits";
  }

 private:
  // Returns the memory of them all.
  check::Span lay_out(int sets, int padding) {
    const auto from = [&](std::byte* start) {
      OperandSet memory(start);
      starts_ = static_cast<int*>(memory.reserve(4.0 * (shape_.groups + 1)));
      table_ = static_cast<check::ExactSum*>(
          memory.reserve(1.0 * shape_.groups * check::kOriginals * check::kOriginals * sizeof *table_));
      calls_.assign(sets, {shape_.rows, shape_.groups, shape_.height, shape_.width});
      for (WeightGradientParams& call : calls_) {
        call.lda = call.height + padding;
        call.ldb = call.width + 2 * padding;
        call.a = memory.reserve(2.0 * call.rows * static_cast<double>(call.lda));
        call.b = memory.reserve(2.0 * call.rows * static_cast<double>(call.ldb));
        call.group_ends = static_cast<int*>(memory.reserve(4.0 * call.groups));
        call.d = memory.reserve(2 * shape_.output_elements());
      }
      return check::Span{start, memory.bytes()};
    };
    return from(workbench_.arena(static_cast<double>(from(nullptr).bytes)));
  }

  std::array<check::Columns, 2> inputs_of(const WeightGradientParams& call) const {
    const auto matrix = [&](const void* data, u64 columns, u64 stride) {
      return check::Columns{bytes_of(data), shape_.type, static_cast<u64>(call.rows), columns, stride};
    };
    return {matrix(call.a, call.height, call.lda), matrix(call.b, call.width, call.ldb)};
  }

  // The extreme ones fall or exceed the rows, or else leave the last rows to no group.
  std::vector<int> ends_for(Check check) {
    if (check == Check::kRandom) return gemm::typical_group_ends(as_product_);
    std::vector<int> ends = gemm::ragged_group_ends(as_product_, workbench_.next_seed());
    if (check == Check::kCancellation) ends.back() += 1000;
    if (check != Check::kExtremes) return ends;
    for (size_t group = 0; group < ends.size(); ++group)
      ends[group] = group % 5 == 3 ? -7 : ends[group] - ends[group] / 8;
    return ends;
  }

  // With the table of their right results.
  void write_inputs(Check check) {
    const WeightGradientParams& call = calls_[0];
    const std::vector<int> ends = ends_for(check);
    const std::vector<int> starts = starts_of(ends, call.rows);
    write(call.group_ends, ends);
    write(starts_, starts);
    for (const check::Columns& matrix : inputs_of(call)) {
      const auto elements = static_cast<double>(matrix.rows * matrix.stride);
      if (check == Check::kExact) {
        run("write_integers", elements, matrix, workbench_.next_seed(), -2, 5, 0);
      } else if (check == Check::kCancellation) {
        run("write_integers", elements, matrix, workbench_.next_seed(), 8, 8, matrix.data == call.a ? 64 : 0);
      } else {
        fill_normal(matrix);
      }
      run("copy_originals", elements, matrix);
      if (check == Check::kExtremes) poison_neighbours(matrix, starts);
    }
    run("sum_originals", 1.0 * call.groups * check::kOriginals * check::kOriginals, call, shape_.type,
        starts_, table_);
  }

  // Every other group that has rows, and the rows of none.
  void poison_neighbours(const check::Columns& matrix, std::vector<int> starts) const {
    const auto poison = [&](u64 first, u64 end) {
      if (end > first)
        workbench_.poison(bytes_of(matrix.data) + 2 * first * matrix.stride,
                          2 * (end - first) * matrix.stride);
    };
    starts.erase(std::unique(starts.begin(), starts.end()), starts.end());
    for (size_t i = 0; i + 2 < starts.size(); i += 2) poison(starts[i], starts[i + 1]);
    poison(starts.back(), matrix.rows);
  }

  bool repeats(const Kernel& kernel, check::Span output) const {
    check::Findings* findings = workbench_.clear_findings();
    workbench_.add_checksums({{output}}, findings->checksums_before);
    launch(kernel, 0);
    workbench_.add_checksums({{output}}, findings->checksums_after);
    const check::Findings found = workbench_.read_findings();
    return found.checksums_before[0] == found.checksums_after[0];
  }

  std::string describe(const check::Findings& found) const {
    if (found.wrong == 0) {
      return std::ranges::equal(found.checksums_before, found.checksums_after)
                 ? ""
                 : "wrote into an input, or past its output or its scratch memory";
    }
    const u64 line = found.index / shape_.width;
    return formatted(
        "{} elements are wrong: group {}'s at ({}, {}) is {} instead of {:.6g}, with {:.3g} allowed",
        found.wrong, line / shape_.height, line % shape_.height, found.index % shape_.width,
        found.unwritten ? "unwritten" : formatted("{:.6g}", found.found), found.expected, found.tolerance);
  }

  void launch(const Kernel& kernel, int set) const {
    kernel.launch(calls_.at(set), workbench_.workspace(), workbench_.stream(), constraints_.sms);
  }

  void run(const char* name, double items, const auto&... arguments) const {
    gpu::launch(workbench_.check_kernel(kGradientChecks, name), workbench_.blocks_for(items), check::kThreads,
                workbench_.stream(), arguments...);
  }

  void fill_normal(const check::Columns& matrix) const {
    workbench_.fill_normal({.first = matrix.data,
                            .elements = matrix.rows * matrix.stride,
                            .type = matrix.type,
                            .seed = workbench_.next_seed()});
  }

  void write(const int* target, const std::vector<int>& values) const {
    upload(target, std::as_bytes(std::span(values)), workbench_);
  }

  Shape shape_;
  gemm::Shape as_product_;  // The forward pass, as far as its groups go.
  Workbench& workbench_;
  Constraints constraints_;
  std::vector<WeightGradientParams> calls_;
  int* starts_ = nullptr;
  check::ExactSum* table_ = nullptr;
};

}  // namespace

std::unique_ptr<Trial> make_trial(const Shape& shape, Workbench& workbench) {
  return std::make_unique<GradientTrial>(shape, workbench);
}

}  // namespace tilehound::weight_gradient
