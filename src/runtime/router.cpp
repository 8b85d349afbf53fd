#include "runtime/router.hpp"

#include <algorithm>

namespace tilehound::runtime {
namespace {

// About 2 MiB. Beyond it, calls of new shapes are planned every time, and their kernels are still shared.
constexpr size_t kMaxRoutes = 32768;

// The cost model only estimates register use, so a config that it ranks may not compile. Attempts count from
// 0 through this many ranked configs, and the one after them is the general config.
constexpr int kRankedAttempts = 4;

}  // namespace

template <class Op>
size_t Router<Op>::Key::hash() const {
  auto hash = static_cast<uint64_t>(2 * attempt + static_cast<int>(scratch)) << 32;
  for (const int word : call) hash = (hash ^ (hash >> 32) ^ static_cast<uint32_t>(word)) * 0x9E3779B97F4A7C15;
  return hash >> 32;
}

template <class Op>
Router<Op>::Router(const Catalog<Op>& catalog, Builder<Op>* builder, const gpu::Device& device, Mode mode)
    : catalog_(catalog), builder_(builder), device_(device), mode_(mode), routes_(kMaxRoutes) {}

template <class Op>
Choice<Op> Router<Op>::choose(const Call& call, std::span<const Tuned<Op>> covering, Scratch scratch) {
  for (const Tuned<Op>& tuned : covering) {
    if (catalog_.admits(*tuned.binary, call, scratch)) {
      return {tuned.binary, tuned.shape == call.shape() ? Source::kWinner : Source::kRange};
    }
  }
  const Miss miss = why_missed(call, covering);
  const auto [build, stand_in, last_resort] = route(call, scratch);
  const Binary<Op>* built = build != nullptr ? build->binary() : nullptr;
  if (built != nullptr && catalog_.admits(*built, call, scratch))
    return {built, Source::kFirstChoice, miss, build};
  if (stand_in != nullptr) return {stand_in, Source::kStandIn, miss, build};
  return {nullptr, Source::kNone, miss, build};
}

template <class Op>
tilehound_winner Router<Op>::winner(const Call& call) const {
  if (call.empty()) return {};
  const std::span<const Tuned<Op>> covering = catalog_.covering(call.shape());
  for (const Tuned<Op>& tuned : covering) {
    if (!catalog_.admits(*tuned.binary, call, Scratch::kAllowed)) continue;
    if (Op::tokens(call.shape()) < tuned.lowest_supported_m) return {.miss = TILEHOUND_MISS_OUT_OF_RANGE};
    return {.source = tuned.shape == call.shape() ? TILEHOUND_SOURCE_WINNER : TILEHOUND_SOURCE_RANGE,
            .speedup = tuned.speedup_over_default,
            .noise = tuned.noise};
  }
  return {.miss = static_cast<int32_t>(why_missed(call, covering))};
}

// A key is coarser than a call, so a remembered route is checked against the call itself.
template <class Op>
typename Router<Op>::Route Router<Op>::route(const Call& call, Scratch scratch) {
  Route route = attempt(call, scratch, 0);
  for (int next = 1; route.build != nullptr && route.build->finished() && !route.last_resort; ++next) {
    const Binary<Op>* built = route.build->binary();
    if (built != nullptr && catalog_.admits(*built, call, scratch)) break;
    // What keeps one ranked kernel from a call would keep the next from it too.
    route = attempt(call, scratch, built == nullptr ? next : kRankedAttempts);
  }
  if (route.stand_in != nullptr && !catalog_.admits(*route.stand_in, call, scratch)) {
    route.stand_in = catalog_.stand_in(call, scratch);
  }
  return route;
}

template <class Op>
typename Router<Op>::Route Router<Op>::attempt(const Call& call, Scratch scratch, int number) {
  const Key key{Op::route_key(call), scratch, number};
  if (const Route* known = routes_.find(key)) return *known;
  const Route planned = plan(call, scratch, number);
  routes_.insert(key, planned);
  return planned;
}

template <class Op>
typename Router<Op>::Route Router<Op>::plan(const Call& call, Scratch scratch, int number) const {
  Route route{.stand_in = catalog_.stand_in(call, scratch)};
  if (builder_ == nullptr) return route;
  const Target target{device_, {.mode = mode_, .constraints = catalog_.constraints()}};
  const std::vector<Candidate> ranked = Op::rank(call, target, scratch, number == 0 ? 1 : kRankedAttempts);
  route.last_resort = number >= std::ssize(ranked);
  route.build = &builder_->request(
      call.kind, route.last_resort ? Op::general_config(call.kind, device_) : ranked[number].config);
  return route;
}

template <class Op>
Miss Router<Op>::why_missed(const Call& call, std::span<const Tuned<Op>> covering) const {
  if (covering.empty()) return catalog_.tuned_at_any_m(call.shape()) ? Miss::kOutOfRange : Miss::kUntuned;
  const bool with_scratch = std::ranges::any_of(covering, [&](const Tuned<Op>& tuned) {
    return catalog_.admits(*tuned.binary, call, Scratch::kAllowed);
  });
  return with_scratch ? Miss::kScratch : Miss::kOperands;
}

template class Router<Gemm>;
template class Router<Attention>;

}  // namespace tilehound::runtime
