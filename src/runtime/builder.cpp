#include "runtime/builder.hpp"

#include "jit/compiler.hpp"

namespace tilehound::runtime {

template <class Op>
Builder<Op>::Builder(const gpu::Device& device, bool background, Compile compile, Warnings& warnings)
    : device_(device), compile_(compile), warnings_(warnings) {
  if (background) worker_ = std::jthread([this](const std::stop_token& stop) { work(stop); });
}

template <class Op>
const Build<Op>& Builder<Op>::request(const typename Op::Kind& kind, const Config& config) {
  std::unique_lock lock(mutex_);
  const auto [place, added] = builds_.try_emplace({code_of(kind), to_string(config)}, kind, config);
  Build<Op>& build = place->second;
  if (!in_background()) {
    lock.unlock();
    run(build);
  } else if (added) {
    queue_.push_back(&build);
    queued_.notify_one();
  }
  return build;
}

template <class Op>
void Builder<Op>::run(Build<Op>& build) {
  const std::lock_guard lock(build.running_);
  if (build.finished()) return;
  try {
    build.binary_.emplace(to_string(build.config_),
                          compile_(Op::program(build.kind_, build.config_, device_)));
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

template <class Op>
void Builder<Op>::work(const std::stop_token& stop) {
  std::unique_lock lock(mutex_);
  while (queued_.wait(lock, stop, [&] { return !queue_.empty(); }) && !stop.stop_requested()) {
    Build<Op>& build = *queue_.front();
    queue_.pop_front();
    lock.unlock();
    run(build);
    lock.lock();
  }
}

template class Builder<Gemm>;
template class Builder<Attention>;

}  // namespace tilehound::runtime
