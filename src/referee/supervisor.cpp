#include "referee/supervisor.hpp"

#include <algorithm>
#include <numeric>
#include <set>

#include "ops/workbench.hpp"
#include "referee/protocol.hpp"

namespace tilehound::referee {
namespace {

using std::chrono::milliseconds;
using Kernels = std::vector<jit::CubinPtr>;

// For work that is not a candidate's: a context, the check kernels, and cuBLAS from a cold disk.
constexpr milliseconds kSetUpLimit{180'000};
constexpr milliseconds kQuitLimit{2'000};
constexpr std::chrono::seconds kCensusInterval{10};
// A comparison costs about as much as this many kernels' turns, and so does choosing its baselines.
constexpr size_t kTurnsOfBaselines = 8;

// For `turns` kernels that are each far slower than the hardware allows, and sampled many times.
milliseconds allowance(const Problem& problem, const Target& target, size_t turns) {
  const double gap_us = target.objective.mode == Mode::kServer ? target.objective.gap_us : 0;
  const double turn_us = 1000 * limit_us(problem, target.device) + 100 * gap_us;
  constexpr double kDayInMs = 86'400'000;
  return milliseconds(static_cast<int64_t>(std::min(static_cast<double>(turns) * turn_us / 1000, kDayInMs)));
}

class Supervisor final : public Referee {
 public:
  Supervisor(Options options, Surroundings surroundings)
      : options_(std::move(options)), surroundings_(std::move(surroundings)) {
    open_worker();
  }

  // An orderly end lets the worker print its trace.
  ~Supervisor() override {
    if (worker_ && worker_->send(encode(Request{.task = Task::kQuit}))) worker_->receive(kQuitLimit);
  }

  const gpu::Device& device() const override { return surroundings_.device; }
  const Versions& versions() const override { return versions_; }

  std::optional<jit::Program> own_program(const Problem& problem) const override {
    if (problem.slow_checks() == nullptr) return std::nullopt;
    return check_program(problem.slow_checks(), device());
  }

  std::vector<Verdict> screen(const Problem& problem, const Objective& objective,
                              const Kernels& kernels) override {
    return time_kernels(Task::kScreen, problem, objective, kernels);
  }

  Judgement judge(const Problem& problem, const Objective& objective, const Kernels& finalists) override {
    Judgement judgement;
    std::vector<Verdict>& verdicts = judgement.verdicts;
    verdicts = finalists.size() == 1 ? std::vector<Verdict>{{.outcome = Outcome::kTimed}}
                                     : time_kernels(Task::kRace, problem, objective, finalists);
    std::vector<size_t> order(finalists.size());
    std::iota(order.begin(), order.end(), 0);
    std::erase_if(order, [&](size_t i) { return verdicts[i].outcome != Outcome::kTimed; });
    std::sort(order.begin(), order.end(),
              [&](size_t a, size_t b) { return verdicts[a].us < verdicts[b].us; });

    for (const size_t i : order) {
      const Reply reply = run(Task::kJudge, problem, objective, {finalists[i]});
      verdicts[i] = reply.verdicts.at(0);
      if (verdicts[i].outcome != Outcome::kTimed) continue;
      judgement.winner = i;
      judgement.comparison = reply.comparison;
      break;
    }
    return judgement;
  }

  Verdict verify(const Problem& problem, const jit::CubinPtr& kernel) override {
    return run(Task::kVerify, problem, Objective{}, {kernel}).verdicts.at(0);
  }

 private:
  // Kernels share a request, which costs nothing while all behave. If one does not, each runs alone.
  std::vector<Verdict> time_kernels(Task task, const Problem& problem, const Objective& objective,
                                    const Kernels& kernels) {
    if (kernels.empty()) return {};
    const Reply together = run(task, problem, objective, kernels);
    if (together.status == Reply::Status::kDone || kernels.size() == 1) return together.verdicts;
    return mapped(kernels, [&](const jit::CubinPtr& kernel) {
      return run(task, problem, objective, {kernel}).verdicts.at(0);
    });
  }

  // If the kernels bring the worker down, the reply has Status::kFailed, and one verdict that says how.
  Reply run(Task task, const Problem& problem, const Objective& objective, const Kernels& kernels) {
    const Target target{device(), objective};
    const Request request{.task = task, .problem = problem.text(), .objective = objective};
    const milliseconds set_up_limit = kSetUpLimit + allowance(problem, target, kTurnsOfBaselines);
    // An earlier kernel may have left damage that shows only now, so a new worker gets a second try.
    Reply reply = begin(request, kernels, set_up_limit);
    if (reply.status != Reply::Status::kStarted) reply = begin(request, kernels, set_up_limit);
    if (reply.status != Reply::Status::kStarted) fail(reply.cause, "{}", reply.error);

    const size_t turns = task == Task::kJudge ? kTurnsOfBaselines : kernels.size();
    const milliseconds limit = options_.time_limit + allowance(problem, target, turns);
    while (reply.status == Reply::Status::kStarted || reply.status == Reply::Status::kCompiling)
      reply = await(reply.status == Reply::Status::kStarted ? limit : kSetUpLimit);
    if (reply.status == Reply::Status::kDone) warn_of_other_users();
    return reply;
  }

  Reply begin(Request request, const Kernels& kernels, milliseconds limit) {
    if (!worker_) open_worker();
    for (const jit::CubinPtr& kernel : kernels) {
      request.kernels.push_back(
          {sent_.insert(kernel->hash).second ? kernel->image : "", kernel->hash, kernel->config});
    }
    worker_->send(encode(request));  // If the worker is gone, the reply says how it went.
    return await(limit);
  }

  void open_worker() {
    sent_.clear();
    worker_ = surroundings_.start_worker();
    worker_->send(encode(Request{.task = Task::kOpen, .gpu = options_.gpu}));
    try {
      const Reply reply = await(kSetUpLimit);
      if (reply.status != Reply::Status::kDone) fail(reply.cause, "{}", reply.error);
      versions_ = reply.versions;
    } catch (const Error&) {
      worker_.reset();
      throw;
    }
  }

  // Any failure ends the worker, except a lack of memory, which is thrown.
  Reply await(milliseconds limit) {
    const Subprocess::Reply received = worker_->receive(limit);
    Reply reply{.status = Reply::Status::kFailed, .cause = Cause::kGpu};
    Outcome outcome = Outcome::kFault;
    if (received.status == Subprocess::Reply::Status::kReceived) {
      reply = decode_reply(received.text);
    } else if (received.status == Subprocess::Reply::Status::kDied) {
      reply.error = formatted("the referee's worker {}", received.text);
    } else {
      outcome = Outcome::kTimeout;
      reply.error =
          formatted("the GPU had not finished after {:.1f} s", static_cast<double>(limit.count()) / 1000);
    }
    if (reply.status != Reply::Status::kFailed) return reply;
    if (reply.cause == Cause::kOutOfMemory) fail(reply.cause, "{}", reply.error);
    worker_.reset();
    reply.verdicts = {{.outcome = outcome, .reason = reply.error}};
    return reply;
  }

  void warn_of_other_users() {
    const auto now = std::chrono::steady_clock::now();
    if (!options_.warn || now < next_census_) return;
    next_census_ = now + kCensusInterval;
    if (const int others = surroundings_.count_other_users(); others > 0) {
      next_census_ = std::chrono::steady_clock::time_point::max();
      options_.warn(
          formatted("GPU {} is in use by {} other process{}, so times may be wrong; measure on an idle GPU",
                    options_.gpu, others, others == 1 ? "" : "es"));
    }
  }

  Options options_;
  Surroundings surroundings_;
  Versions versions_;
  std::unique_ptr<Channel> worker_;  // Null after a failure, until it is needed again.
  std::set<std::string> sent_;       // The hashes of the cubins that this worker has.
  std::chrono::steady_clock::time_point next_census_;
};

class ProcessChannel final : public Channel {
 public:
  bool send(std::string_view message) override { return process_.send(message); }
  Subprocess::Reply receive(milliseconds limit) override { return process_.receive(limit); }

 private:
  Subprocess process_{std::vector<std::string>{kWorkerCommand}};
};

}  // namespace

std::unique_ptr<Referee> make_supervisor(Options options, Surroundings surroundings) {
  return std::make_unique<Supervisor>(std::move(options), std::move(surroundings));
}

std::unique_ptr<Referee> start_referee(const Options& options) {
  return make_supervisor(options,
                         {.device = gpu::query_device(options.gpu),
                          .start_worker = [] { return std::make_unique<ProcessChannel>(); },
                          .count_other_users = [gpu = options.gpu] { return count_other_users(gpu); }});
}

}  // namespace tilehound::referee
