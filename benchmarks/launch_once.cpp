// Launches kernels once each, in one process and with nothing around them, for a profiler:
//
//   echo gemm:m=4096,n=4096,k=4096 hopper:tile_n=256,store=2 | ncu -k tilehound_kernel launch_once
//
// Each line of standard input is a problem and its configs.
#include <iostream>
#include <sstream>

#include "base/error.hpp"
#include "jit/compiler.hpp"
#include "ops/problem.hpp"
#include "ops/trial.hpp"
#include "ops/workbench.hpp"

namespace tilehound {
namespace {

void launch_each(const std::string& line, Workbench& workbench) {
  std::istringstream words(line);
  std::string word;
  if (!(words >> word)) return;
  const ProblemPtr problem = parse_problem(word);
  const std::unique_ptr<Trial> trial = problem->trial(workbench);
  trial->fill_operands(1);
  while (words >> word) {
    const jit::CubinPtr cubin = jit::compile(problem->program(workbench.device(), parse_config(word)));
    if (const std::string reason = trial->cannot_run(*cubin); !reason.empty())
      fail(Cause::kBadInput, "{} cannot run {}: {}", word, problem->label(), reason);
    trial->call (*cubin)(0);
    workbench.synchronize();
  }
}

}  // namespace
}  // namespace tilehound

int main() try {
  tilehound::Workbench workbench(0);
  for (std::string line; std::getline(std::cin, line);) tilehound::launch_each(line, workbench);
  return 0;
} catch (const std::exception& error) {
  std::cerr << "launch_once: " << error.what() << '\n';
  return 1;
}
