#include "runtime/builder.hpp"

#include "jit/compiler.hpp"

namespace tilehound::runtime {

Builder::Builder(const gpu::Device& device, bool background, Compile compile, Warnings& warnings)
    : device_(device), compile_(compile), warnings_(warnings) {
  if (background) worker_ = std::jthread([this](const std::stop_token& stop) { work(stop); });
}

const Build& Builder::request(const Problem& problem, const Config& config) {
  const jit::Program program = problem.program(device_, config);
  std::unique_lock lock(mutex_);
  const auto [place, added] =
      builds_.try_emplace(program.source, problem.operation(), to_string(config), program);
  Build& build = place->second;
  if (!in_background()) {
    lock.unlock();
    run(build);
  } else if (added) {
    queue_.push_back(&build);
    queued_.notify_one();
  }
  return build;
}

void Builder::run(Build& build) {
  const std::lock_guard lock(build.running_);
  if (build.finished()) return;
  try {
    build.binary_.emplace(build.operation_, build.config_, compile_(build.program_));
    compiled_.fetch_add(1, std::memory_order_relaxed);
    if (const std::string warning = jit::cache_warning();
        !warning.empty() && !warned_of_cache_.exchange(true)) {
      warnings_.once(warning);
    }
  } catch (const std::exception& error) {
    build.failure_ = error.what();
    warnings_.once(formatted("cannot compile a kernel: {}", error.what()));
  }
  build.finished_.store(true, std::memory_order_release);
}

void Builder::work(const std::stop_token& stop) {
  std::unique_lock lock(mutex_);
  while (queued_.wait(lock, stop, [&] { return !queue_.empty(); }) && !stop.stop_requested()) {
    Build& build = *queue_.front();
    queue_.pop_front();
    lock.unlock();
    run(build);
    lock.lock();
  }
}

}  // namespace tilehound::runtime
