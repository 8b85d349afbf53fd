#include "runtime/router.hpp"

#include <algorithm>
#include <bit>

namespace tilehound::runtime {
namespace {

// About 2 MiB. Beyond it, calls of new shapes are planned every time, and their kernels are still shared.
constexpr size_t kMaxRoutes = 32768;

int bucket_of(int m) {
  const int64_t step = std::max(8U, std::bit_floor(static_cast<unsigned>(m)) / 2);
  return static_cast<int>(std::min(ceil_div<int64_t>(m, step) * step, gemm::kMaxExtent));
}

// False while it is still running.
bool is_of_no_use(const Build& build, const Call& call, Scratch scratch) {
  return build.finished() && (build.binary() == nullptr || !build.binary()->takes(call, scratch));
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
    if (tuned.binary->takes(call, scratch)) {
      return {tuned.binary, tuned.shape.m == call.params.m ? Source::kWinner : Source::kRange};
    }
  }
  const Miss miss = why_missed(call, covering);
  const auto [build, stand_in, last_resort] = route(call, scratch);
  const Binary* built = build != nullptr ? build->binary() : nullptr;
  if (built != nullptr && built->takes(call, scratch)) return {built, Source::kFirstChoice, miss, build};
  if (stand_in != nullptr) return {stand_in, Source::kStandIn, miss, build};
  return {nullptr, Source::kNone, miss, build};
}

tilehound_winner Router::winner(const Call& call) const {
  if (call.empty()) return {};
  const std::span<const Tuned> covering = catalog_.covering(call.shape());
  for (const Tuned& tuned : covering) {
    if (!tuned.binary->takes(call, Scratch::kAllowed)) continue;
    return {.source = tuned.shape.m == call.params.m ? TILEHOUND_SOURCE_WINNER : TILEHOUND_SOURCE_RANGE,
            .speedup = tuned.speedup_over_default,
            .noise = tuned.noise};
  }
  return {.miss = static_cast<int32_t>(why_missed(call, covering))};
}

// A key is coarser than a call, so a remembered route is checked against the call itself.
Router::Route Router::route(const Call& call, Scratch scratch) {
  const GemmParams& params = call.params;
  const gemm::Alignment alignment = gemm::alignment_of(call.kind, params);
  const Key key{{bucket_of(params.m), params.n, params.k, params.batch, code_of(call.kind),
                 alignment.a << 16 | alignment.b << 8 | alignment.d, static_cast<int>(scratch)}};
  const Route* known = routes_.find(key);
  if (known == nullptr) {
    const Route planned = plan(call, scratch);
    routes_.insert(key, planned);
    return planned;
  }
  const bool build_fits =
      known->build == nullptr || known->last_resort || !is_of_no_use(*known->build, call, scratch);
  const bool stand_in_fits = known->stand_in == nullptr || known->stand_in->takes(call, scratch);
  return build_fits && stand_in_fits ? *known : plan(call, scratch);
}

Router::Route Router::plan(const Call& call, Scratch scratch) const {
  Route route{.stand_in = catalog_.stand_in(call, scratch)};
  if (builder_ == nullptr) return route;
  const Config first = gemm::rank(first_choice_query(call, device_, mode_, scratch), 1).front().config;
  route.build = &builder_->request(call.kind, first);
  if (is_of_no_use(*route.build, call, scratch)) {
    route.build = &builder_->request(call.kind, gemm::general_config(call.kind, device_));
    route.last_resort = true;
  }
  return route;
}

Miss Router::why_missed(const Call& call, std::span<const Tuned> covering) const {
  if (covering.empty()) return catalog_.tuned_at_any_m(call.shape()) ? Miss::kOutOfRange : Miss::kUntuned;
  const bool with_scratch = std::ranges::any_of(
      covering, [&](const Tuned& tuned) { return tuned.binary->takes(call, Scratch::kAllowed); });
  return with_scratch ? Miss::kScratch : Miss::kOperands;
}

}  // namespace tilehound::runtime
