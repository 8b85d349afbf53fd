#include "search/run.hpp"

#include <algorithm>
#include <numeric>
#include <random>

#include "base/error.hpp"

namespace tilehound::search {
namespace {

constexpr size_t kMostInFlight = 32;
// A short budget allows fewer in flight, or it would end with many problems begun and none finished.
constexpr Seconds kBudgetPerProblemInFlight{2};
constexpr double kClosingShare = 0.85;
constexpr std::chrono::milliseconds kPollInterval{100};
// The referee's sample of a short kernel is about this long, so only longer kernels cost more.
constexpr double kSampleUs = 600;

std::vector<double> step_costs(const std::vector<sources::Entry>& entries, const gpu::Device& device) {
  return mapped(entries, [&](const sources::Entry& entry) {
    const bool refused_at_once = entry.problem->bytes() > static_cast<double>(device.memory_bytes);
    return 1 + (refused_at_once ? 0 : limit_us(*entry.problem, device) / kSampleUs);
  });
}

std::string identity_of(const jit::Program& program) {
  return program.architecture + program.headers->hash + program.source;
}

}  // namespace

PendingCubin already_compiled(jit::CubinPtr cubin) {
  std::promise<jit::CubinPtr> promise;
  promise.set_value(std::move(cubin));
  return promise.get_future().share();
}

std::vector<Verdict> screen_pending(referee::Referee& referee, const Problem& problem,
                                    const Objective& objective, const std::vector<PendingCubin>& kernels) {
  std::vector<Verdict> verdicts(kernels.size());
  std::vector<Verdict*> places;
  std::vector<jit::CubinPtr> cubins;
  for (size_t i = 0; i < kernels.size(); ++i) {
    if (!kernels[i].valid()) continue;
    try {
      cubins.push_back(kernels[i].get());
      places.push_back(&verdicts[i]);
    } catch (const Error& error) {
      if (error.cause() != Cause::kCompile) throw;
      verdicts[i].reason = error.what();
    }
  }
  const std::vector<Verdict> screened = referee.screen(problem, objective, cubins);
  for (size_t i = 0; i < places.size(); ++i) *places[i] = screened.at(i);
  return verdicts;
}

Seconds steady_time() { return std::chrono::steady_clock::now().time_since_epoch(); }

bool needs_anchor(const Problem& problem, const gpu::Device& device) {
  constexpr double kLeastAnchoredUs = 20;
  return limit_us(problem, device) >= kLeastAnchoredUs;
}

void require_room(const Problem& problem, const gpu::Device& device) {
  constexpr double kGiB = 1 << 30;
  const auto memory = static_cast<double>(device.memory_bytes);
  if (problem.bytes() <= memory) return;
  fail(Cause::kOutOfMemory,
       "too large for the GPU's memory: its operands take {:.1f} GiB, and {} has {:.1f} GiB",
       problem.bytes() / kGiB, device.name, memory / kGiB);
}

std::vector<size_t> work_order(const std::vector<sources::Entry>& entries, const gpu::Device& device,
                               bool has_budget, const std::vector<double>& gains) {
  std::vector<size_t> order(entries.size());
  std::iota(order.begin(), order.end(), 0);
  if (has_budget) {
    std::ranges::stable_sort(order, std::greater{}, [&](size_t i) {
      if (!gains.empty()) return gains[i];
      return static_cast<double>(entries[i].calls) * limit_us(*entries[i].problem, device);
    });
  } else {
    std::ranges::shuffle(order, std::minstd_rand{});
  }
  return order;
}

Run::Run(const Host& host, const std::vector<sources::Entry>& entries, const gpu::Device& device,
         int candidates, std::optional<Seconds> budget, const std::vector<double>& gains)
    : host_(host),
      start_(host.clock()),
      budget_(budget),
      order_(work_order(entries, device, budget.has_value(), gains)),
      pace_(step_costs(entries, device), candidates, budget, gains) {}

void Run::for_each(const std::function<void(size_t)>& work) {
  for_each(1, [&](size_t entry, size_t /*gpu*/) { work(entry); });
}

void Run::for_each(size_t gpus, const std::function<void(size_t entry, size_t gpu)>& work) {
  gpus_ = std::vector<std::mutex>(gpus);
  std::atomic<size_t> next = 0;
  const auto take_problems = [&](size_t gpu) {
    try {
      for (size_t i = next++; i < order_.size() && !closing(); i = next++) {
        work(order_[i], gpu);
        const std::lock_guard lock(mutex_);
        pace_.finish(order_[i]);
      }
    } catch (...) {
      failed_ = true;
      throw;
    }
  };

  size_t in_flight = kMostInFlight;
  if (budget_) in_flight = std::min(in_flight, 1 + static_cast<size_t>(*budget_ / kBudgetPerProblemInFlight));
  std::vector<std::future<void>> threads(std::min(order_.size(), in_flight * gpus));
  for (size_t i = 0; i < threads.size(); ++i)
    threads[i] = std::async(std::launch::async, take_problems, i % gpus);
  for (const auto& thread : threads) {
    while (thread.wait_for(kPollInterval) != std::future_status::ready) host_.progress(progress());
  }
  for (auto& thread : threads) thread.get();
}

bool Run::past(double share_of_budget) const {
  return failed_ || host_.interrupted() || (budget_ && elapsed() >= *budget_ * share_of_budget);
}

bool Run::stopped() const { return past(1); }

bool Run::closing() const { return past(kClosingShare); }

int Run::width(size_t entry) const {
  const std::lock_guard lock(mutex_);
  return pace_.width(elapsed(), entry);
}

void Run::advance(size_t entry, size_t candidates) {
  const std::lock_guard lock(mutex_);
  pace_.advance(entry, candidates);
}

Progress Run::progress() const {
  const std::lock_guard lock(mutex_);
  const Seconds now = elapsed();
  return {.done = pace_.finished(), .total = order_.size(), .elapsed = now, .left = pace_.time_left(now)};
}

PendingCubin Run::submit(const jit::Program& program) {
  if (!host_.is_cached(program)) {
    const std::lock_guard lock(mutex_);
    submitted_.insert(identity_of(program));
  }
  return host_.compile(program);
}

bool Run::is_compiled(const jit::Program& program) const {
  if (host_.is_cached(program)) return true;
  const std::string identity = identity_of(program);
  const std::lock_guard lock(mutex_);
  return submitted_.contains(identity);
}

size_t Run::new_programs() const {
  const std::lock_guard lock(mutex_);
  return submitted_.size();
}

jit::CubinPtr Run::await(const PendingCubin& cubin, bool (Run::*until)() const) const {
  for (std::chrono::milliseconds wait{0}; cubin.wait_for(wait) != std::future_status::ready;
       wait = kPollInterval) {
    if ((this->*until)()) return nullptr;
  }
  return cubin.get();
}

}  // namespace tilehound::search
