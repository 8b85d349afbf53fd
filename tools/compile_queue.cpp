#include "compile_queue.hpp"

#include <algorithm>

#include "search/strategy.hpp"

namespace tilehound::search {

CompileQueue::Kernel& CompileQueue::kernel_for(const Sheet& sheet, const Config& config) {
  jit::Program program = sheet.problem->program(sheet.target.device, config);
  const auto [place, is_new] = kernels_.try_emplace(program.source);
  Kernel& kernel = place->second;
  if (!is_new) return kernel;
  kernel.program = std::move(program);
  // It needs no compiler, so it must not wait behind those that do.
  if (host_.is_cached(kernel.program)) kernel.cubin = host_.compile(kernel.program);
  return kernel;
}

const std::vector<Candidate>& CompileQueue::random_pool(const Sheet& sheet, size_t size) {
  const Config first = sheet.problem->rank(sheet.target, 1).at(0).config;
  std::vector<Candidate>& pool =
      pools_[sheet.problem->program(sheet.target.device, default_config(*first.family)).source];
  if (pool.empty() && size > 0)
    pool = first_guesses({.method = Method::kRandom}, {}, *sheet.problem, sheet.target, size);
  return pool;
}

void CompileQueue::plan() {
  queue_.clear();
  for (auto& [source, kernel] : kernels_) {
    if (const double demand = std::exchange(kernel.demand, 0); demand > 0 && !kernel.cubin.valid())
      queue_.emplace_back(demand, &kernel);
  }
  std::ranges::stable_sort(queue_, {}, &std::pair<double, Kernel*>::first);
}

void CompileQueue::feed() {
  // Enough to keep the compilers busy, and few enough that a new request need not wait long.
  constexpr size_t kMostCompiling = 48;
  std::erase_if(compiling_, [](const Kernel* kernel) { return kernel->is_ready(); });
  for (; !queue_.empty() && compiling_.size() < kMostCompiling; queue_.pop_back()) {
    Kernel* kernel = queue_.back().second;
    kernel->cubin = host_.compile(kernel->program);
    if (!kernel->is_ready()) compiling_.push_back(kernel);
  }
}

}  // namespace tilehound::search
