// The drop-in's state in one process.
#pragma once

#include <unordered_map>

#include "dropin/gpus.hpp"
#include "dropin/recorder.hpp"

namespace tilehound::dropin {

// Thread-safe. Whatever goes wrong is a warning on standard error, and leaves the call to cuBLAS.
class Server {
 public:
  // Takes its settings from the environment, and opens nothing yet.
  Server();

  // Whether an earlier call with this key had no winner. If so, this one has been counted.
  bool declines(const std::optional<CallKey>& key);

  // Records and counts the call. False if it is still cuBLAS's to run.
  bool serve(const Translation& translation, const std::optional<CallKey>& key);

  // cuBLAS has no function that tells a handle's workspace, so the drop-in follows those that change it.
  void set_workspace(cublasHandle_t handle, const std::optional<vendor::Workspace>& workspace);
  std::optional<vendor::Workspace> workspace(cublasHandle_t handle);

  const Tally& tally() const { return tally_; }
  void print_summary() const;

 private:
  Fate fate_of(const Request& request);

  static constexpr size_t kMaxDeclined = 16384;  // Beyond it, new keys are translated every time.

  runtime::Warnings warnings_;
  Tally tally_;
  AppendOnlyMap<CallKey, Fate> declined_{kMaxDeclined};
  std::optional<Recorder> recorder_;
  Constraints constraints_;
  std::optional<Gpus> gpus_;  // Nothing without a database or constraints.
  std::atomic<bool> announced_ = false;
  std::atomic<bool> escaped_ = false;  // A call has gone to cuBLAS despite the constraints.

  std::mutex mutex_;  // Guards workspaces_.
  std::unordered_map<cublasHandle_t, std::optional<vendor::Workspace>> workspaces_;
};

}  // namespace tilehound::dropin
