// Which kernel a call gets. It needs no GPU.
#pragma once

#include "base/append_only_map.hpp"
#include "policy/estimate.hpp"
#include "runtime/builder.hpp"
#include "runtime/catalog.hpp"
#include "tilehound/tilehound.h"

namespace tilehound::runtime {

enum class Source {
  kNone = TILEHOUND_SOURCE_NONE,
  kWinner = TILEHOUND_SOURCE_WINNER,
  kRange = TILEHOUND_SOURCE_RANGE,
  kFirstChoice = TILEHOUND_SOURCE_FIRST_CHOICE,
  kStandIn = TILEHOUND_SOURCE_STAND_IN,
  kCublasLt = TILEHOUND_SOURCE_CUBLASLT,
};

enum class Miss {
  kNone = TILEHOUND_MISS_NONE,
  kUntuned = TILEHOUND_MISS_UNTUNED,
  kOutOfRange = TILEHOUND_MISS_OUT_OF_RANGE,
  kOperands = TILEHOUND_MISS_OPERANDS,
  kScratch = TILEHOUND_MISS_SCRATCH,
  kSlower = TILEHOUND_MISS_SLOWER,
};

struct Choice {
  const Binary* binary = nullptr;  // Null if no kernel is at hand.
  Source source = Source::kNone;
  Miss miss = Miss::kNone;
  const Tuned* tuned = nullptr;            // The winner that supports the call, even if it is slower.
  const VendorSolution* vendor = nullptr;  // What beat the winner of the very problem.
  const Build* build = nullptr;            // What was asked of the compiler, if anything.
};

enum class Scope {
  kAnyKernel,
  // For a caller that can turn to the vendor's library: only a winner that is known to be no slower than
  // that.
  kTunedOnly,
};

// Thread-safe. For a call like an earlier one, choose() allocates nothing and takes no lock.
class Router {
 public:
  // Without a builder, nothing is compiled.
  Router(const Catalog& catalog, Builder* builder, const gpu::Device& device, Mode mode);

  // The call is not empty. Without `scratch`, only kernels that never need any are in the running.
  Choice choose(const Call& call, Scope scope, bool scratch = true,
                int largest_cluster = gpu::kLargestCluster);

  // Only of a first choice.
  std::optional<policy::Estimate> estimate(const Call& call, const Choice& choice) const;
  // Of the first choice that the call would get. Compiles nothing.
  std::optional<policy::Estimate> forecast(const Call& call) const;

 private:
  Target target_of(const Call& call) const;

  // For calls that get no winner: the build once it has a binary, and until then the stand-in.
  struct Route {
    const Build* build = nullptr;
    const Binary* stand_in = nullptr;
    bool last_resort = false;  // The build is of the general config, and no attempt follows.
  };

  Choice choose_untuned(const Call& call, const Demands& demands);
  Route attempt(const Call& call, const Demands& demands, int number);
  Route make_route(const Call& call, const Demands& demands, int number) const;

  const Catalog& catalog_;
  Builder* builder_;
  const gpu::Device& device_;
  Mode mode_;
  // Calls with equal keys share a route. A route never changes, so each attempt has a key of its own.
  AppendOnlyMap<uint64_t, Route> routes_;
};

}  // namespace tilehound::runtime
