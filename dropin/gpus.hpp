// The tuned kernels of each GPU that a process uses.
#pragma once

#include <map>
#include <mutex>
#include <thread>

#include "dropin/translate.hpp"
#include "runtime/append_only_map.hpp"
#include "runtime/engine.hpp"

namespace tilehound::dropin {

// Thread-safe. It frees nothing, since a graph may use a kernel until the process ends.
class Gpus {
 public:
  explicit Gpus(runtime::Options options) : options_(std::move(options)) {}

  // Launches the request in the calling thread's context, if it has a winner there.
  Fate serve(const Request& request);

 private:
  // Unlike a context's address, it is not used again after cudaDeviceReset.
  struct ContextId {
    unsigned long long value = 0;

    bool operator==(const ContextId&) const = default;
    size_t hash() const { return value; }
  };

  struct Opened {
    runtime::Engine* engine = nullptr;
    Fate refusal = Fate::kContext;  // Of every call, if there is no engine.
  };

  Opened open(ContextId context, CUstream stream);
  void* own_workspace(ContextId context, CUstream stream);

  static constexpr size_t kMaxContexts = 1024;

  runtime::Options options_;
  runtime::AppendOnlyMap<ContextId, Opened> contexts_{kMaxContexts};
  std::mutex opening_;
  size_t opened_ = 0;
  std::mutex allocating_;
  // By thread too: two threads' kernels may alternate on one stream.
  std::map<std::tuple<unsigned long long, CUstream, std::thread::id>, void*> workspaces_;
};

}  // namespace tilehound::dropin
