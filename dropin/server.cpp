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
    const std::filesystem::path database = db::default_path();
    std::error_code error;
    if (std::filesystem::file_size(database, error) == 0 || error) return;
    const std::string mode = environment(kModeVariable);
    gpus_.emplace(runtime::Options{.path = database,
                                   .mode = mode.empty() ? Mode::kMixed : parse_mode(mode),
                                   .compile = runtime::CompilePolicy::kOff,
                                   .cublaslt = true,
                                   .on_warning = say});
  } catch (const Error& error) {
    warnings_.once(error.what());
  }
}

bool Server::serve(const Translation& translation) {
  const Request* request = std::get_if<Request>(&translation);
  const Fate fate = request != nullptr ? fate_of(*request) : std::get<Fate>(translation);
  tally_.count(fate);
  if (!is_served(fate)) return false;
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
    return gpus_ ? gpus_->serve(request) : Fate::kUntuned;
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
