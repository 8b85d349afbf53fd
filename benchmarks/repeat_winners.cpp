// Looks for races in this GPU model's winners, compiled from today's source:
//
//   repeat_winners [DATABASE]     the default is the shipped winners
//
// Each runs 1,000 times on its own problem, and must give the same bits every time. During the second half,
// another stream holds a third of the SMs. The exit status is 1 if any winner's bits differed.
#include <algorithm>
#include <iostream>
#include <thread>

#include "base/error.hpp"
#include "db/database.hpp"
#include "jit/pool.hpp"
#include "ops/operation.hpp"
#include "ops/trial.hpp"
#include "ops/workbench.hpp"
#include "policy/shipped.hpp"

namespace tilehound {
namespace {

constexpr int kRepeats = 1000;

struct Winner {
  ProblemPtr problem;
  Objective objective;
  Config config;
};

std::vector<Winner> shipped_winners(const gpu::Device& device) {
  std::vector<Winner> winners;
  for (const std::string_view line : split(policy::shipped_file(policy::table_name(device)), '\n')) {
    if (const std::vector<std::string_view> words = split(line, ' '); words.size() == 3)
      winners.push_back({parse_problem(words[0]), parse_objective(words[1]), parse_config(words[2])});
  }
  return winners;
}

std::vector<Winner> stored_winners(const char* path, const gpu::Device& device) {
  std::vector<Winner> winners;
  for (const db::Winner& each : db::Database(path, db::Database::Access::kRead).winners()) {
    if (each.key.gpu == device.name)
      winners.push_back(
          {parse_problem(each.key.problem), parse_objective(each.key.objective), parse_config(each.config)});
  }
  return winners;
}

// Blocks that take an SM's shared memory for themselves, and end after 3 ms.
class Interference {
 public:
  explicit Interference(Workbench& workbench)
      : device_(workbench.device()), kernel_(workbench.check_kernel("check/workbench.cuh", "wait_for_host")) {
    gpu::check(gpu::driver().cuFuncSetAttribute(kernel_, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
                                                device_.shared_per_block),
               "reserving shared memory");
    gpu::check(gpu::driver().cuMemsetD32Async(gpu::address(gate_.get()), 0, 1, stream_.get()),
               "closing a gate");
  }

  void start() const {
    const void* gate = gate_.get();
    u32 ticket = 1;
    void* arguments[] = {&gate, &ticket};
    gpu::check(gpu::driver().cuLaunchKernel(kernel_, device_.sms / 3, 1, 1, 1, 1, 1, device_.shared_per_block,
                                            stream_.get(), arguments, nullptr),
               "launching the other stream's kernel");
  }

  bool has_ended() const { return gpu::driver().cuStreamQuery(stream_.get()) == CUDA_SUCCESS; }

 private:
  const gpu::Device& device_;
  CUfunction kernel_;
  gpu::Stream stream_ = gpu::make_stream();
  gpu::Memory gate_ = gpu::allocate(sizeof(u32));
};

// How many repeats gave other bits than the first, or wrote nothing.
int64_t count_deviations(const TimedCall& call, const std::vector<check::Span>& outputs, Workbench& workbench,
                         const Interference& interference) {
  using Sums = std::array<u64, check::kMaxSpans>;
  std::vector<Sums> sums(kRepeats + 1);  // The last are those without a call.
  const size_t sum_bytes = sums.size() * sizeof(Sums);
  const gpu::Memory device_sums = gpu::allocate(sum_bytes);
  gpu::check(gpu::driver().cuMemsetD8Async(gpu::address(device_sums.get()), 0, sum_bytes, workbench.stream()),
             "clearing the checksums");
  check::Spans spans;
  std::ranges::copy(outputs, spans.span);

  for (int repeat = 0; repeat <= kRepeats; ++repeat) {
    if (repeat >= kRepeats / 2 && repeat % 20 == 0) {
      workbench.synchronize();
      if (interference.has_ended()) interference.start();
    }
    for (const auto& [begin, bytes] : outputs) workbench.poison(const_cast<void*>(begin), bytes);
    if (repeat < kRepeats) call(0);
    workbench.add_checksums(spans, reinterpret_cast<Sums*>(device_sums.get())[repeat].data());
  }
  workbench.synchronize();
  gpu::check(gpu::driver().cuMemcpyDtoH(sums.data(), gpu::address(device_sums.get()), sum_bytes),
             "reading checksums");
  return sums.front() == sums.back() ? kRepeats : kRepeats - std::ranges::count(sums, sums.front());
}

bool repeat_winners(const char* path) {
  Workbench workbench(0);
  const gpu::Device& device = workbench.device();
  const std::vector<Winner> winners =
      path != nullptr ? stored_winners(path, device) : shipped_winners(device);
  if (winners.empty()) fail(Cause::kBadInput, "there is no winner for {}", device.name);
  jit::CompilePool pool(static_cast<int>(std::thread::hardware_concurrency()) - 2);
  const auto cubins = mapped(
      winners, [&](const Winner& each) { return pool.submit(each.problem->program(device, each.config)); });

  const Interference interference(workbench);
  size_t steady = 0;
  size_t untested = 0;
  for (size_t i = 0; i < winners.size(); ++i) {
    const auto& [problem, objective, config] = winners[i];
    const jit::Cubin& cubin = *cubins[i].get();
    const std::unique_ptr<Trial> trial = problem->trial(workbench);
    trial->constrain(objective.constraints);
    if (const std::string reason = trial->cannot_run(cubin); !reason.empty())
      fail(Cause::kUnavailable, "{} refuses {}: {}", to_string(config), problem->label(), reason);
    trial->fill_operands(1);
    const std::vector<check::Span> outputs = trial->outputs(0);
    if (outputs.empty()) {
      ++untested;
    } else if (const int64_t deviations =
                   count_deviations(trial->call(cubin), outputs, workbench, interference);
               deviations > 0) {
      std::cout << formatted("{} repeats differ: {} for {}", deviations, to_string(config), problem->label())
                << std::endl;
    } else {
      ++steady;
    }
  }
  std::cout << formatted(
      "{}: {} of {} winners gave the same bits {} times; {} are of operations that this does not test\n",
      device.name, steady, winners.size(), kRepeats, untested);
  return steady + untested == winners.size();
}

}  // namespace
}  // namespace tilehound

int main(int argc, char** argv) try {
  if (argc > 1 && std::string_view(argv[1]) == tilehound::jit::kCompileWorkerCommand)
    return tilehound::jit::run_compile_worker();
  if (argc > 2) {
    std::cerr << "usage: repeat_winners [DATABASE]\n";
    return 2;
  }
  return tilehound::repeat_winners(argv[1]) ? 0 : 1;
} catch (const std::exception& error) {
  std::cerr << "repeat_winners: " << error.what() << '\n';
  return 1;
}
