#include "runtime/router.hpp"

#include <algorithm>
#include <bit>

namespace tilehound::runtime {
namespace {

// About 2 MiB. Beyond it, calls of new shapes are planned every time, and their kernels are still shared.
constexpr size_t kMaxRoutes = 32768;

// The cost model only estimates register use, so a config that it ranks may not compile. Attempts count from
// 0 through this many ranked configs, and the one after them is the general config.
constexpr int kRankedAttempts = 4;

int bucket_of(int m) {
  const int64_t step = std::max(8U, std::bit_floor(static_cast<unsigned>(m)) / 2);
  return static_cast<int>(std::min(ceil_div<int64_t>(m, step) * step, gemm::kMaxExtent));
}

}  // namespace

gemm::Query first_choice_query(const Call& call, const gpu::Device& device, Mode mode, Scratch scratch) {
  gemm::Shape shape = call.shape();
  shape.m = bucket_of(call.params.m);
  return {shape, gemm::alignment_of(call.kind, call.params), device, mode, scratch == Scratch::kAllowed};
}

size_t Router::Key::hash() const {
  uint64_t hash = 0;
  for (const int word : words)
    hash = (hash ^ (hash >> 32) ^ static_cast<uint32_t>(word)) * 0x9E3779B97F4A7C15;
  return hash >> 32;
}

Router::Router(const Catalog& catalog, Builder* builder, const gpu::Device& device, Mode mode)
    : catalog_(catalog), builder_(builder), device_(device), mode_(mode), routes_(kMaxRoutes) {}

Choice Router::choose(const Call& call, std::span<const Tuned> covering, Scratch scratch) {
  for (const Tuned& tuned : covering) {
    if (catalog_.admits(*tuned.binary, call, scratch)) {
      return {tuned.binary, tuned.shape.m == call.params.m ? Source::kWinner : Source::kRange};
    }
  }
  const Miss miss = why_missed(call, covering);
  const auto [build, stand_in, last_resort] = route(call, scratch);
  const Binary* built = build != nullptr ? build->binary() : nullptr;
  if (built != nullptr && catalog_.admits(*built, call, scratch))
    return {built, Source::kFirstChoice, miss, build};
  if (stand_in != nullptr) return {stand_in, Source::kStandIn, miss, build};
  return {nullptr, Source::kNone, miss, build};
}

tilehound_winner Router::winner(const Call& call) const {
  if (call.empty()) return {};
  const std::span<const Tuned> covering = catalog_.covering(call.shape());
  for (const Tuned& tuned : covering) {
    if (!catalog_.admits(*tuned.binary, call, Scratch::kAllowed)) continue;
    if (call.params.m < tuned.lowest_supported_m) return {.miss = TILEHOUND_MISS_OUT_OF_RANGE};
    return {.source = tuned.shape.m == call.params.m ? TILEHOUND_SOURCE_WINNER : TILEHOUND_SOURCE_RANGE,
            .speedup = tuned.speedup_over_default,
            .noise = tuned.noise};
  }
  return {.miss = static_cast<int32_t>(why_missed(call, covering))};
}

// A key is coarser than a call, so a remembered route is checked against the call itself.
Router::Route Router::route(const Call& call, Scratch scratch) {
  Route route = attempt(call, scratch, 0);
  for (int next = 1; route.build != nullptr && route.build->finished() && !route.last_resort; ++next) {
    const Binary* built = route.build->binary();
    if (built != nullptr && catalog_.admits(*built, call, scratch)) break;
    // What keeps one ranked kernel from a call would keep the next from it too.
    route = attempt(call, scratch, built == nullptr ? next : kRankedAttempts);
  }
  if (route.stand_in != nullptr && !catalog_.admits(*route.stand_in, call, scratch)) {
    route.stand_in = catalog_.stand_in(call, scratch);
  }
  return route;
}

Router::Route Router::attempt(const Call& call, Scratch scratch, int number) {
  const GemmParams& params = call.params;
  const gemm::Alignment alignment = gemm::alignment_of(call.kind, params);
  const Key key{{bucket_of(params.m), params.n, params.k, params.batch, code_of(call.kind),
                 alignment.c << 24 | alignment.a << 16 | alignment.b << 8 | alignment.d,
                 static_cast<int>(scratch), number}};
  if (const Route* known = routes_.find(key)) return *known;
  const Route planned = plan(call, scratch, number);
  routes_.insert(key, planned);
  return planned;
}

Router::Route Router::plan(const Call& call, Scratch scratch, int number) const {
  Route route{.stand_in = catalog_.stand_in(call, scratch)};
  if (builder_ == nullptr) return route;
  gemm::Query query = first_choice_query(call, device_, mode_, scratch);
  query.constraints = catalog_.constraints();
  const std::vector<Candidate> ranked = gemm::rank(query, kRankedAttempts);
  route.last_resort = number >= std::ssize(ranked);
  route.build = &builder_->request(
      call.kind, route.last_resort ? gemm::general_config(call.kind, device_) : ranked[number].config);
  return route;
}

Miss Router::why_missed(const Call& call, std::span<const Tuned> covering) const {
  if (covering.empty()) return catalog_.tuned_at_any_m(call.shape()) ? Miss::kOutOfRange : Miss::kUntuned;
  const bool with_scratch = std::ranges::any_of(
      covering, [&](const Tuned& tuned) { return catalog_.admits(*tuned.binary, call, Scratch::kAllowed); });
  return with_scratch ? Miss::kScratch : Miss::kOperands;
}

}  // namespace tilehound::runtime
