#include "ops/gemm/traits.hpp"

#include <algorithm>
#include <bit>

namespace tilehound::gemm {
namespace {

// How many times 2 divides a stride, as far as cache lines and memory channels can tell.
int evenness(int64_t stride) { return std::min(std::countr_zero(static_cast<uint64_t>(stride)), 10); }

int64_t tile_side(const Config& config, std::string_view name) {
  const std::vector<Knob>& knobs = config.family->knobs;
  const auto knob = std::ranges::find(knobs, name, &Knob::name);
  return knob == knobs.end() ? 1 : config.values[knob - knobs.begin()];
}

}  // namespace

void add_common_traits(const Query& query, const Config& config, Profile& profile) {
  const auto& [m, n, k, batch, kind] = query.shape;
  profile.add_log("m", m);
  profile.add_log("n", n);
  profile.add_log("k", k + 1);
  profile.add_log("batch", batch);
  profile.add_flag("a_k_major", kind.a_k_major);
  profile.add_flag("b_k_major", kind.b_k_major);
  profile.add_flag("reads_c", kind.reads_c);
  profile.add("a_evenness", evenness(kind.a_k_major ? k : m));
  profile.add("b_evenness", evenness(kind.b_k_major ? k : n));
  profile.add("d_evenness", evenness(n));

  const int64_t tile_m = tile_side(config, "tile_m");
  const int64_t tile_n = tile_side(config, "tile_n");
  const int64_t rows = ceil_div(m, tile_m);
  const int64_t columns = ceil_div(n, tile_n);
  profile.add_log("tile_rows", rows);
  profile.add_log("tile_columns", columns);
  profile.add_log("m_filled", static_cast<double>(m) / static_cast<double>(rows * tile_m));
  profile.add_log("n_filled", static_cast<double>(n) / static_cast<double>(columns * tile_n));
  profile.add_flag("m_ragged", m % tile_m != 0);
  profile.add_flag("n_ragged", n % tile_n != 0);
  profile.add_flag("k_ragged", k % tile_side(config, "tile_k") != 0);
  profile.add_log("tiles_per_sm",
                  static_cast<double>(rows * columns) * static_cast<double>(batch) / query.device.sms);
}

}  // namespace tilehound::gemm
