// Looks for races in every GEMM config that wins anywhere in a database, compiled from today's source:
//
//   repeat_winners DATABASE
//
// Each runs 1,000 times on a small shape of several waves, and must give the same bits every time. During the
// second half, another stream holds a third of the SMs. The exit status is 1 if any kernel's bits differed.
#include <algorithm>
#include <iostream>
#include <set>

#include "base/error.hpp"
#include "db/database.hpp"
#include "jit/compiler.hpp"
#include "ops/gemm/kernel.hpp"
#include "ops/gemm/problem.hpp"
#include "ops/gemm/trial_operands.hpp"

namespace tilehound {
namespace {

constexpr int kRepeats = 1000;

// Two waves and a part of a third, with ragged edges, and enough steps to go round any ring of stages.
gemm::Shape several_waves(const GemmLaunch& launch, const gpu::Device& device) {
  constexpr int kRows = 6;
  constexpr int kSteps = 7;
  const int cluster = launch.cluster_m * launch.cluster_n * launch.cluster_k;
  const int resident = device.clusters.at(cluster) * std::max(1, launch.blocks_per_sm);
  const int columns = ceil_div(9 * resident / 4, kRows);
  return {.m = kRows * launch.tile_m * launch.cluster_m - 8,
          .n = columns * launch.tile_n * launch.cluster_n - std::max(8, launch.n_multiple),
          .k = kSteps * launch.tile_k * launch.cluster_k - 8,
          .kind = launch.kind};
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

// How many repeats gave other bits than the first.
int64_t count_deviations(const gemm::Kernel& kernel, Workbench& workbench, const Interference& interference) {
  const gemm::Shape shape = several_waves(kernel.description(), workbench.device());
  const gemm::OperandLayout layout(shape, workbench);
  std::vector<u64> sums(kRepeats + check::kMaxSpans);
  const size_t sum_bytes = sums.size() * sizeof(u64);
  std::byte* const set = workbench.arena(static_cast<double>(layout.bytes() + sum_bytes));
  auto* const device_sums = reinterpret_cast<u64*>(set + layout.bytes());
  layout.fill_inputs(set, 1);
  const GemmParams call = layout.call(set);
  if (const char* reason = gemm::cannot_run(kernel.description(), shape.kind, call))
    fail(Cause::kUnavailable, "a kernel refuses {}: {}", gemm::make_problem(shape)->label(), reason);
  const size_t d_bytes = layout[gemm::OperandLayout::kD].elements * size_of(shape.kind.out);

  gpu::check(gpu::driver().cuMemsetD8Async(gpu::address(device_sums), 0, sum_bytes, workbench.stream()),
             "clearing the checksums");
  for (int repeat = 0; repeat < kRepeats; ++repeat) {
    if (repeat >= kRepeats / 2 && repeat % 20 == 0) {
      workbench.synchronize();
      if (interference.has_ended()) interference.start();
    }
    workbench.poison(call.d, d_bytes);
    kernel.launch(call, workbench.stream());
    workbench.add_checksums({{{call.d, d_bytes}}}, device_sums + repeat);
  }
  workbench.synchronize();
  gpu::check(gpu::driver().cuMemcpyDtoH(sums.data(), gpu::address(device_sums), sum_bytes),
             "reading checksums");
  return kRepeats - std::count(sums.begin(), sums.begin() + kRepeats, sums.front());
}

bool repeat_winners(const char* path) {
  const db::Database database(path, db::Database::Access::kRead);
  Workbench workbench(0);
  const Interference interference(workbench);
  std::set<std::string> seen;
  int unsteady = 0;
  for (const db::Winner& winner : database.winners()) {
    const ProblemPtr problem = parse_problem(winner.key.problem);
    const gemm::Shape* shape = gemm::shape_of(*problem);
    if (shape == nullptr || shape->kind.grouped || winner.key.gpu != workbench.device().name) continue;
    const jit::CubinPtr cubin =
        jit::compile(problem->program(workbench.device(), parse_config(winner.config)));
    if (!seen.insert(cubin->hash).second) continue;
    const gemm::Kernel kernel(*cubin, workbench.device());
    if (const int64_t deviations = count_deviations(kernel, workbench, interference); deviations > 0) {
      std::cout << formatted("{} repeats differ: {} for {}\n", deviations, winner.config, problem->label());
      ++unsteady;
    }
  }
  std::cout << formatted("{}: {} of {} kernels gave the same bits {} times\n", workbench.device().name,
                         seen.size() - unsteady, seen.size(), kRepeats);
  return unsteady == 0;
}

}  // namespace
}  // namespace tilehound

int main(int argc, char** argv) try {
  if (argc != 2) {
    std::cerr << "usage: repeat_winners DATABASE\n";
    return 2;
  }
  return tilehound::repeat_winners(argv[1]) ? 0 : 1;
} catch (const std::exception& error) {
  std::cerr << "repeat_winners: " << error.what() << '\n';
  return 1;
}
