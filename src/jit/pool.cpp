#include "jit/pool.hpp"

#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <condition_variable>
#include <deque>
#include <functional>
#include <mutex>
#include <thread>
#include <unordered_map>

#include "base/error.hpp"
#include "base/subprocess.hpp"
#include "jit/nvrtc.hpp"

namespace tilehound::jit {
namespace {

constexpr std::chrono::milliseconds kWatchInterval{50};

// A job travels as fields that end in NUL, which NVRTC's input cannot contain: the source, the options on one
// line each, then each header's name and text.
std::string encode(const Job& job) {
  std::string bytes;
  const auto add = [&](const std::string& field) {
    bytes.append(field, 0, field.find('\0')).push_back('\0');
  };
  add(job.source);
  add(join(job.options, "\n"));
  for (const auto& [name, text] : job.headers->files) {
    add(name);
    add(text);
  }
  return bytes;
}

Job decode_job(std::string_view bytes) {
  const std::vector<std::string_view> fields = split(bytes, '\0');
  const std::vector<std::string_view> options = split(fields.at(1), '\n');
  Headers headers;
  for (size_t i = 2; i + 1 < fields.size(); i += 2) headers.files.emplace(fields[i], fields[i + 1]);
  return {std::string(fields[0]), std::make_shared<const Headers>(std::move(headers)),
          std::vector<std::string>(options.begin(), options.end())};
}

// The future has what `produce` returns or throws.
template <class Produce>
std::shared_future<CubinPtr> at_once(Produce produce) {
  std::packaged_task<CubinPtr()> task(std::move(produce));
  task();
  return task.get_future();
}

}  // namespace

// One child, which is started when needed. One that fails is dropped, so that only its job is lost.
class CompileWorker {
 public:
  CompileWorker(const CompileLimits& limits, const std::atomic<bool>& cancelled)
      : limits_(limits), cancelled_(cancelled) {}

  Compiled run(const Job& job) {
    fail_if_cancelled();
    const std::string request = encode(job);
    // What earlier jobs leaked must not count against this one.
    if (!child_ || child_->resident_bytes() > limits_.bytes / 2 || !child_->send(request)) {
      child_.emplace(std::vector<std::string>{kCompileWorkerCommand});
      child_->send(request);  // If it has died already, receive() says how.
    }
    Compiled compiled = decode_compiled(receive());
    compiled.log = receive();
    return compiled;
  }

 private:
  [[noreturn]] void give_up(const std::string& reason) {
    child_.reset();
    throw Error(Cause::kCompile, reason);
  }

  void fail_if_cancelled() {
    if (cancelled_) give_up("compiling was cancelled");
  }

  std::string receive() {
    using enum Subprocess::Reply::Status;
    // Intervals are counted, so that the time for which the program is suspended is not.
    for (auto waited = kWatchInterval; waited <= limits_.time; waited += kWatchInterval) {
      Subprocess::Reply reply = child_->receive(kWatchInterval);
      if (reply.status == kReceived) return std::move(reply.text);
      if (reply.status == kDied) give_up("the compiler's process " + reply.text);
      if (child_->resident_bytes() > limits_.bytes)
        give_up(formatted("the compiler needed more than {} MiB", limits_.bytes >> 20));
      fail_if_cancelled();
    }
    give_up(formatted("the compiler did not finish in {} s", limits_.time.count()));
  }

  const CompileLimits& limits_;
  const std::atomic<bool>& cancelled_;
  std::optional<Subprocess> child_;
};

struct CompilePool::State {
  using Task = std::packaged_task<void(CompileWorker&)>;

  // Empty once the pool is closing and the queue has run out.
  Task next_task() {
    std::unique_lock lock(mutex);
    ++idle;
    changed.wait(lock, [&] { return closing || !queue.empty(); });
    --idle;
    if (queue.empty()) return {};
    Task task = std::move(queue.front());
    queue.pop_front();
    return task;
  }

  // The life of one thread.
  void serve() {
    CompileWorker worker(limits, closing);
    for (Task task = next_task(); task.valid(); task = next_task()) task(worker);
  }

  // The caller holds the mutex.
  template <class Work>
  auto enqueue(Work work) {
    std::packaged_task<std::invoke_result_t<Work, CompileWorker&>(CompileWorker&)> task(std::move(work));
    const auto future = task.get_future().share();
    if (queue.size() >= idle && threads.size() < jobs) threads.emplace_back([this] { serve(); });
    queue.emplace_back(std::move(task));
    changed.notify_one();
    return future;
  }

  size_t jobs = 1;
  CompileLimits limits;
  std::mutex mutex;  // Guards all below.
  std::condition_variable changed;
  std::unordered_map<std::string, std::shared_future<CubinPtr>> submitted;  // By key.
  std::deque<Task> queue;
  std::vector<std::thread> threads;
  size_t idle = 0;
  std::atomic<bool> closing = false;
};

CompilePool::CompilePool(int jobs, CompileLimits limits)
    : state_(new State{static_cast<size_t>(std::max(jobs, 1)), limits}) {}

CompilePool::~CompilePool() {
  {
    const std::lock_guard lock(state_->mutex);
    state_->closing = true;
  }
  state_->changed.notify_all();
  for (std::thread& thread : state_->threads) thread.join();
}

std::shared_future<CubinPtr> CompilePool::submit(const Program& program) try {
  const Job job = make_job(program);
  const std::string key = job_key(job);
  std::unique_lock lock(state_->mutex);
  if (const auto known = state_->submitted.find(key); known != state_->submitted.end()) return known->second;
  lock.unlock();
  std::optional<Compiled> cached = read_cached(key);
  lock.lock();

  std::shared_future<CubinPtr>& future = state_->submitted[key];
  if (future.valid()) return future;
  // A cached kernel does not queue behind those that must be compiled.
  if (cached) return future = at_once([&] { return cubin_of(std::move(*cached)); });
  return future = state_->enqueue([job, key](CompileWorker& worker) {
    // Another process may have compiled it while it waited here.
    std::optional<Compiled> compiled = read_cached(key);
    if (!compiled) write_cached(key, compiled.emplace(worker.run(job)));
    return cubin_of(std::move(*compiled));
  });
} catch (const Error& error) {
  return at_once([&]() -> CubinPtr { throw error; });
}

std::shared_future<std::string> CompilePool::submit_for_log(const Program& program) {
  const std::lock_guard lock(state_->mutex);
  return state_->enqueue([program](CompileWorker& worker) {
    const Job job = make_job(program);
    const Compiled compiled = worker.run(job);
    write_cached(job_key(job), compiled);
    cubin_of(compiled);
    return compiled.log;
  });
}

int run_compile_worker() {
  // The thread that times kernels must get a core as soon as it wants one.
  constexpr int kNiceness = 5;
  [[maybe_unused]] const int niceness = nice(kNiceness);

  bool is_first = true;
  while (const std::optional<std::string> request = receive_from_parent()) {
    Compiled compiled;
    try {
      const Job job = decode_job(*request);
      if (is_first) {
        // NVRTC opens a library of its own in its first run.
        run_nvrtc({"", job.headers, job.options});
        enter_sandbox();
        is_first = false;
      }
      compiled = run_nvrtc(job);
    } catch (const std::exception& error) {
      compiled = {Compiled::Kind::kFailed, error.what()};
    }
    send_to_parent(encode(compiled));
    send_to_parent(compiled.log);
  }
  return 0;
}

}  // namespace tilehound::jit
