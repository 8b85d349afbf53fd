// The process that runs candidates. After an error its context may be ruined; the parent decides whether it
// lives on.
#include <map>
#include <optional>

#include "base/subprocess.hpp"
#include "jit/compiler.hpp"
#include "ops/workbench.hpp"
#include "referee/protocol.hpp"
#include "referee/referee.hpp"
#include "referee/session.hpp"
#include "referee/trace.hpp"

namespace tilehound::referee {
namespace {

std::string vendor_version_if_any() {
  try {
    return vendor::cublas_version();
  } catch (const Error& error) {
    if (error.cause() != Cause::kUnavailable) throw;
    return "";
  }
}

const char* task_name(Task task) {
  constexpr const char* kNames[] = {"open", "screen", "race finalists", "judge", "verify", "quit"};
  return kNames[static_cast<int>(task)];
}

class Worker {
 public:
  Reply answer(Request request) {
    const Phase phase(task_name(request.task));
    try {
      return request.task == Task::kOpen ? open(request.gpu) : run(request);
    } catch (const Error& error) {
      return {.status = Reply::Status::kFailed, .cause = error.cause(), .error = error.what()};
    } catch (const std::exception& error) {
      return {.status = Reply::Status::kFailed, .cause = Cause::kInternal, .error = error.what()};
    }
  }

 private:
  Reply open(int ordinal) {
    track_.emplace(Track{.workbench = workbench_.emplace(ordinal)});
    return {.versions = {gpu::driver_version(), jit::compiler_version(), vendor_version_if_any()}};
  }

  Reply run(Request& request) {
    // First of all: the parent never sends an image again, even if this request fails.
    std::vector<jit::CubinPtr> kernels;
    for (jit::Cubin& sent : request.kernels) {
      jit::CubinPtr& known = cubins_[sent.hash];
      if (!known) known = std::make_shared<jit::Cubin>(std::move(sent));
      kernels.push_back(known);
    }

    auto& on_compile = workbench_.value().on_compile = nullptr;
    Session session(track_.value(), parse_problem(request.problem), request.objective);
    if (request.task == Task::kJudge) session.choose_baselines();
    send_to_parent(encode(Reply{.status = Reply::Status::kStarted}));
    on_compile = [](bool begins) {
      send_to_parent(encode(Reply{.status = begins ? Reply::Status::kCompiling : Reply::Status::kStarted}));
    };

    Reply reply;
    if (request.task == Task::kScreen) reply.verdicts = session.screen(kernels);
    if (request.task == Task::kRace) reply.verdicts = session.race_finalists(kernels);
    if (request.task == Task::kJudge) reply.verdicts = {session.judge(*kernels.at(0), reply.comparison)};
    if (request.task == Task::kVerify) reply.verdicts = {session.verify(*kernels.at(0))};
    return reply;
  }

  std::optional<Workbench> workbench_;
  std::optional<Track> track_;
  std::map<std::string, jit::CubinPtr> cubins_;
};

Request next_request() {
  const Phase phase("wait for the parent");
  const std::optional<std::string> message = receive_from_parent();
  return message ? decode_request(*message) : Request{.task = Task::kQuit};
}

}  // namespace

int run_worker() {
  Worker worker;
  for (Request request = next_request(); request.task != Task::kQuit; request = next_request()) {
    send_to_parent(encode(worker.answer(std::move(request))));
  }
  print_trace_if_asked();
  send_to_parent(encode(Reply{}));
  return 0;
}

}  // namespace tilehound::referee
