// The tuned kernels of each GPU that a process uses.
#pragma once

#include <map>
#include <mutex>
#include <thread>

#include "base/append_only_map.hpp"
#include "dropin/translate.hpp"
#include "runtime/engine.hpp"

namespace tilehound::dropin {

// Thread-safe. It frees nothing, since a graph may use a kernel until the process ends.
class Gpus {
 public:
  explicit Gpus(runtime::Options options) : options_(std::move(options)) {}

  // Launches the request in the calling thread's context, if it has a winner there. Under the options'
  // constraints, which cuBLAS would not keep, it launches every request or throws.
  Fate serve(const Request& request);

 private:
  // Unlike a context's address, it is not used again after cudaDeviceReset.
  using ContextId = unsigned long long;

  // Each SM limit has its own winners.
  struct EngineKey {
    ContextId context = 0;
    int sms = 0;

    bool operator==(const EngineKey&) const = default;
    size_t hash() const { return context * 257 + sms; }
  };

  struct Opened {
    runtime::Engine* engine = nullptr;
    Fate refusal = Fate::kContext;  // Of every call, if there is no engine.
  };

  Opened open(EngineKey key, CUstream stream);
  void* own_workspace(ContextId context, CUstream stream);

  static constexpr size_t kMaxEngines = 1024;

  const runtime::Options options_;
  AppendOnlyMap<EngineKey, Opened> engines_{kMaxEngines};
  std::mutex opening_;
  size_t opened_ = 0;
  std::mutex allocating_;
  // By thread too: two threads' kernels may alternate on one stream.
  std::map<std::tuple<ContextId, CUstream, std::thread::id>, void*> workspaces_;
};

}  // namespace tilehound::dropin
