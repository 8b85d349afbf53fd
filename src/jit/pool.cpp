#include "jit/pool.hpp"

#include <unistd.h>

#include <algorithm>
#include <condition_variable>
#include <deque>
#include <mutex>
#include <thread>
#include <unordered_map>

#include "base/error.hpp"
#include "base/subprocess.hpp"
#include "jit/cache.hpp"

namespace tilehound::jit {
namespace {

// A kernel takes about a second. This only frees a worker from a compiler that will never finish.
constexpr std::chrono::seconds kCompileLimit{300};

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

// Starts the child if there is none, and drops one that fails, so that only this job is lost.
Compiled run_in_child(std::optional<Subprocess>& child, const Job& job) {
  const std::string request = encode(job);
  if (!child || !child->send(request)) {
    child.emplace(std::vector<std::string>{kCompileWorkerCommand});
    child->send(request);  // If it has died already, receive() says how.
  }
  const Subprocess::Reply reply = child->receive(kCompileLimit);
  if (reply.status == Subprocess::Reply::Status::kReceived) return decode_compiled(reply.text);
  child.reset();
  if (reply.status == Subprocess::Reply::Status::kTimedOut) {
    fail(Cause::kCompile, "the compiler did not finish in {} s", kCompileLimit.count());
  }
  fail(Cause::kCompile, "the compiler's process {}", reply.text);
}

template <class Produce>
void fulfil(std::promise<CubinPtr>& promise, const Produce& produce) {
  try {
    promise.set_value(produce());
  } catch (...) {
    promise.set_exception(std::current_exception());
  }
}

}  // namespace

struct CompilePool::State {
  struct Task {
    Job job;
    std::string key;
    std::promise<CubinPtr> result;
  };

  // Nothing once the pool is closing.
  std::optional<Task> next_task() {
    std::unique_lock lock(mutex);
    ++idle;
    changed.wait(lock, [&] { return closing || !queue.empty(); });
    --idle;
    if (closing) return std::nullopt;
    Task task = std::move(queue.front());
    queue.pop_front();
    return task;
  }

  // The life of one thread, which feeds one child.
  void serve() {
    std::optional<Subprocess> child;
    while (std::optional<Task> task = next_task()) {
      fulfil(task->result, [&] {
        // Another process may have compiled it while it waited here.
        if (std::optional<Compiled> cached = read_cached(task->key)) return cubin_of(std::move(*cached));
        Compiled compiled = run_in_child(child, task->job);
        write_cached(task->key, compiled);
        return cubin_of(std::move(compiled));
      });
    }
  }

  void enqueue(Task task) {
    const std::lock_guard lock(mutex);
    if (queue.size() >= idle && threads.size() < jobs) threads.emplace_back([this] { serve(); });
    queue.push_back(std::move(task));
    changed.notify_one();
  }

  size_t jobs = 1;
  std::mutex mutex;  // Guards all below.
  std::condition_variable changed;
  std::unordered_map<std::string, std::shared_future<CubinPtr>> submitted;  // By key.
  std::deque<Task> queue;
  std::vector<std::thread> threads;
  size_t idle = 0;
  bool closing = false;
};

CompilePool::CompilePool(int jobs) : state_(std::make_unique<State>()) { state_->jobs = std::max(jobs, 1); }

CompilePool::~CompilePool() {
  std::deque<State::Task> abandoned;
  {
    const std::lock_guard lock(state_->mutex);
    state_->closing = true;
    abandoned.swap(state_->queue);
  }
  state_->changed.notify_all();
  for (State::Task& task : abandoned) {
    task.result.set_exception(std::make_exception_ptr(Error(Cause::kCompile, "compiling was cancelled")));
  }
  for (std::thread& thread : state_->threads) thread.join();
}

std::shared_future<CubinPtr> CompilePool::submit(const Program& program) {
  State::Task task;
  std::shared_future<CubinPtr> future = task.result.get_future().share();
  try {
    task.job = make_job(program);
    task.key = job_key(task.job);
  } catch (const Error&) {
    task.result.set_exception(std::current_exception());
    return future;
  }
  {
    const std::lock_guard lock(state_->mutex);
    const auto [entry, is_new] = state_->submitted.emplace(task.key, future);
    if (!is_new) return entry->second;
  }
  // A cached kernel does not queue behind those that must be compiled.
  if (std::optional<Compiled> cached = read_cached(task.key)) {
    fulfil(task.result, [&] { return cubin_of(std::move(*cached)); });
  } else {
    state_->enqueue(std::move(task));
  }
  return future;
}

int run_compile_worker() {
  // The thread that times kernels must get a core as soon as it wants one.
  constexpr int kNiceness = 5;
  [[maybe_unused]] const int niceness = nice(kNiceness);

  while (const std::optional<std::string> request = receive_from_parent()) {
    Compiled compiled;
    try {
      compiled = run_nvrtc(decode_job(*request));
    } catch (const std::exception& error) {
      compiled = {Compiled::Kind::kFailed, error.what()};
    }
    send_to_parent(encode(compiled));
  }
  return 0;
}

}  // namespace tilehound::jit
