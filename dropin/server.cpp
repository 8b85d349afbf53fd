#include "dropin/server.hpp"

#include <unistd.h>

#include <cstdio>

#include "base/files.hpp"
#include "dropin/settings.hpp"

namespace tilehound::dropin {
namespace {

// In one piece, since a server's workers share their standard error.
void say(const char* message, void* /*user_data*/ = nullptr) {
  std::fputs(formatted("tilehound (process {}): {}\n", getpid(), message).c_str(), stderr);
}

}  // namespace

Server::Server() : warnings_(say, nullptr) {
  if (const std::string path = environment(kRecordVariable); !path.empty()) recorder_.emplace(path);
  try {
    constraints_ = serving_constraints();
    std::filesystem::path database = db::default_path();
    std::error_code error;
    if (std::filesystem::file_size(database, error) == 0 || error) database.clear();
    if (database.empty() && !constraints_.any()) return;
    const std::string mode = environment(kModeVariable);
    std::optional<runtime::CompilePolicy> compile;  // Under constraints, an untuned call needs a kernel too.
    if (!constraints_.any()) compile = runtime::CompilePolicy::kOff;
    gpus_.emplace(runtime::Options{.path = database,
                                   .mode = mode.empty() ? Mode::kMixed : parse_mode(mode),
                                   .compile = compile,
                                   .cublaslt = true,
                                   .on_warning = say,
                                   .constraints = constraints_});
  } catch (const Error& error) {
    warnings_.once(error.what());
  }
}

bool Server::declines(const std::optional<CallKey>& key) {
  const Fate* fate = key ? declined_.find(*key) : nullptr;
  if (fate != nullptr) tally_.count(*fate);
  return fate != nullptr;
}

bool Server::serve(const Translation& translation, const std::optional<CallKey>& key) {
  const Request* request = std::get_if<Request>(&translation);
  const Fate fate = request != nullptr ? fate_of(*request) : std::get<Fate>(translation);
  tally_.count(fate);
  if (!is_served(fate)) {
    // A process reads the winners once, so these fates last. The recorder must see every call.
    const bool lasts = fate == Fate::kUntuned || fate == Fate::kOutOfRange || fate == Fate::kSmTarget;
    if (lasts && key && !recorder_) declined_.insert(*key, fate);
    if (constraints_.any() && fate != Fate::kDegenerate && !escaped_.exchange(true)) {
      say(formatted("cuBLAS runs some calls, and does not keep the constraints ({})", describe(constraints_))
              .c_str());
    }
    return false;
  }
  // A server that is killed prints no summary, so this may be the only sign.
  if (!announced_.load(std::memory_order_relaxed) && !announced_.exchange(true)) say("serving tuned GEMMs");
  return true;
}

Fate Server::fate_of(const Request& request) {
  try {
    if (recorder_) recorder_->count(request.call.shape());
  } catch (const Error& error) {
    warnings_.once(error.what());
  }
  try {
    const Fate fate = gpus_ ? gpus_->serve(request) : Fate::kUntuned;
    return fate == Fate::kUntuned && request.sm_target > 0 ? Fate::kSmTarget : fate;
  } catch (const std::exception& error) {
    warnings_.once(formatted("{}; cuBLAS runs such calls", error.what()));
    return Fate::kError;
  }
}

void Server::set_workspace(cublasHandle_t handle, const std::optional<vendor::Workspace>& workspace) {
  const std::lock_guard lock(mutex_);
  workspaces_[handle] = workspace;
}

std::optional<vendor::Workspace> Server::workspace(cublasHandle_t handle) {
  const std::lock_guard lock(mutex_);
  return workspaces_[handle];
}

void Server::print_summary() const {
  if (const std::string summary = tally_.summary(); !summary.empty()) say(summary.c_str());
}

}  // namespace tilehound::dropin
