// What the epilogue reads, fetched before the main loop so that no load is waited for after it.
#pragma once

#include "gemm/hopper/accumulator.cuh"

namespace tilehound::hopper {

// A lane needs the terms of two of wgmma's rows in each 64, and of a quarter of its columns. It keeps only
// every 32nd column's, and gets the others by shuffles. Vectors may have any alignment. Whatever the kind
// lacks costs nothing.
class TileTerms {
  static constexpr int kLaps = ceil_div(kPlan.output_columns, 32);

 public:
  TileTerms() = default;

  __device__ __forceinline__ explicit TileTerms(const Destination& tile) {
#pragma unroll
    for (int i = 0; i < 2 * kPlan.row_blocks; ++i)
      of_rows_[i] = tile.fetch_lines(place_of(0, i / 2 * kBlockFragments) + from_wgmma(i % 2 * 8, 0));
#pragma unroll
    for (int i = 0; i < kLaps; ++i)
      of_columns_[i] = tile.fetch_lines(from_wgmma(0, 32 * i + lane_index() - own_column()));
    if constexpr (kPlan.c_source == kCEarly) {
#pragma unroll
      for (int fragment = 0; fragment < kFragments; ++fragment)
        early_[fragment] = tile.fetch(place_of(0, fragment));
    }
  }

  // The whole warp calls this. A C that comes through the stages is left to the caller.
  __device__ __forceinline__ FragmentTerms of_fragment(int fragment, const Destination& tile) const {
    FragmentTerms terms{};
    if constexpr (kPlan.c_source == kCEarly) terms = early_[fragment];
    if constexpr (kPlan.c_source == kCLate) terms = tile.fetch(place_of(0, fragment));
    const Place place = place_of(0, fragment % kBlockFragments);
    const int row = Config::swap ? place.n : place.m;
    const int column = Config::swap ? place.m : place.n;
#pragma unroll
    for (int j = 0; j < 2; ++j) {
      const LineTerms across = from_lane(of_columns_[column / 32], column % 32 + own_column() + j);
#pragma unroll
      for (int i = j; i < kFragmentValues; i += 2) {
        const LineTerms& down = of_rows_[fragment / kBlockFragments * 2 + row / 8 + i / 2];
        terms.lines[i] =
            Config::swap ? LineTerms{across.row, down.column} : LineTerms{down.row, across.column};
      }
    }
    return terms;
  }

 private:
  static __device__ int own_column() { return lane_index() % 4 * 2; }

  // Of those terms that vary along wgmma's columns.
  static __device__ __forceinline__ LineTerms from_lane(LineTerms terms, int lane) {
    const auto shuffle_if = [&](bool wanted, auto& term) {
      if (wanted) term = __shfl_sync(~0U, term, lane);
    };
    shuffle_if(Config::swap && Epilogue::kLineFactors, terms.row.factor);
    shuffle_if(Config::swap && Epilogue::kRowScales, terms.row.scale);
    shuffle_if(!Config::swap && Epilogue::kLineFactors, terms.column.factor);
    shuffle_if(!Config::swap && Epilogue::kLineFactors && kGated, terms.column.up_factor);
    shuffle_if(!Config::swap && Epilogue::kBias, terms.column.bias);
    shuffle_if(!Config::swap && Epilogue::kBias && kGated, terms.column.up_bias);
    shuffle_if(!Config::swap && Epilogue::kColumnScales, terms.column.scale);
    return terms;
  }

  LineTerms of_rows_[2 * kPlan.row_blocks];
  LineTerms of_columns_[kLaps];
  FragmentTerms early_[kPlan.c_source == kCEarly ? kFragments : 1];
};

}  // namespace tilehound::hopper
