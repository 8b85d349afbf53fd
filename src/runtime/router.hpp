// Which of tilehound's own kernels a call gets. It needs no GPU.
#pragma once

#include "runtime/append_only_map.hpp"
#include "runtime/builder.hpp"
#include "runtime/catalog.hpp"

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
};

template <class Op>
struct Choice {
  const Binary<Op>* binary = nullptr;  // Null if no kernel is at hand.
  Source source = Source::kNone;
  Miss miss = Miss::kNone;
  const Build<Op>* build = nullptr;  // What was asked of the compiler, if anything.
};

// Thread-safe. For a call like an earlier one, choose() allocates nothing and takes no lock.
template <class Op>
class Router {
 public:
  using Call = typename Op::Call;

  // Without a builder, nothing is compiled.
  Router(const Catalog<Op>& catalog, Builder<Op>* builder, const gpu::Device& device, Mode mode);

  // `covering` is the catalog's for this call.
  Choice<Op> choose(const Call& call, std::span<const Tuned<Op>> covering, Scratch scratch);

  // What choose() would find among the winners, with scratch memory, but only at an M that the winner's
  // measurements support. It compiles nothing.
  tilehound_winner winner(const Call& call) const;

 private:
  // Calls with equal keys share a route. A route never changes, so each attempt has a key of its own.
  struct Key {
    typename Op::RouteKey call;
    Scratch scratch;
    int attempt;

    bool operator==(const Key&) const = default;
    size_t hash() const;
  };

  // For calls that get no winner: the build once it has a binary, and until then the stand-in.
  struct Route {
    const Build<Op>* build = nullptr;
    const Binary<Op>* stand_in = nullptr;
    bool last_resort = false;  // The build is of the general config, and no attempt follows.
  };

  Route route(const Call& call, Scratch scratch);
  Route attempt(const Call& call, Scratch scratch, int number);
  Route plan(const Call& call, Scratch scratch, int number) const;
  Miss why_missed(const Call& call, std::span<const Tuned<Op>> covering) const;

  const Catalog<Op>& catalog_;
  Builder<Op>* builder_;
  const gpu::Device& device_;
  Mode mode_;
  AppendOnlyMap<Key, Route> routes_;
};

}  // namespace tilehound::runtime
