// A consumer's accumulators, and where in D each belongs.
#pragma once

#include "gemm/epilogue.cuh"
#include "gemm/hopper/operand.cuh"
#include "ptx/wgmma_tf32.cuh"

namespace tilehound::hopper {

constexpr int kFragments = kPlan.fragments;
constexpr int kBlockFragments = kPlan.columns / 8;  // In each 64 rows.
// A gated pair's fragment is two gates and then their ups, and gives only the first two values.
constexpr int kFragmentValues = kGated ? 2 : 4;

// Where a consumer's operands lie in stage 0.
struct Descriptors {
  u64 rows;
  u64 columns;

  __device__ explicit Descriptors(int tile_warp)
      : rows(RowOperand::descriptor(tile_warp / 4 * kConsumerRows)), columns(ColumnOperand::descriptor(0)) {}

  __device__ __forceinline__ u64 of_columns(u32 stage, int k) const {
    return ptx::moved_descriptor(columns, stage * (kPlan.stage_bytes / 16) + ColumnOperand::step_to(0, k));
  }

  // Starts the product of 64 rows and 32 bytes of K.
  template <int kCount>
  __device__ __forceinline__ void multiply(float (&acc)[kCount], u32 stage, int block, int k,
                                           bool add) const {
    constexpr Dtype kA = Config::kind.in;
    constexpr Dtype kB = Config::kind.b_type();
    const u32 start = stage * (kPlan.stage_bytes / 16);
    const u64 first = ptx::moved_descriptor(rows, start + RowOperand::step_to(block * kWgmmaRows, k));
    const u64 second = of_columns(stage, k);
    if constexpr (is_fp8(kA)) {
      ptx::wgmma_fp8<Config::swap ? kB : kA, Config::swap ? kA : kB>(acc, first, second, add);
    } else if constexpr (size_of(kA) == 4) {
      ptx::wgmma_tf32(acc, first, second, add);
    } else {
      ptx::wgmma<kA, RowOperand::kKMajor, ColumnOperand::kKMajor>(acc, first, second, add);
    }
  }
};

struct Accumulator {
  float acc[kPlan.row_blocks][4 * kBlockFragments];

  // Starts the products of one stage, in the first kColumns. They overwrite `acc`, unless `add`.
  template <int kColumns>
  __device__ __forceinline__ void multiply(const Descriptors& descriptors, u32 stage, bool add) {
    ptx::begin_products();
#pragma unroll
    for (int k = 0; k < Config::tile_k; k += 16) {
#pragma unroll
      for (int block = 0; block < kPlan.row_blocks; ++block)
        descriptors.multiply(reinterpret_cast<float(&)[kColumns / 2]>(acc[block]), stage, block, k,
                             add || k > 0);
    }
    ptx::commit_products();
  }

  __device__ __forceinline__ void wait() {
    ptx::wait_for_products<0>();
#pragma unroll
    for (int i = 0; i < 4 * kFragments; ++i)
      ptx::pin(acc[i / (4 * kBlockFragments)][i % (4 * kBlockFragments)]);
  }

  __device__ __forceinline__ float4 fragment(int index) const {
    if constexpr (kGated && !Config::swap) {
      // wgmma has the gates of two rows in one fragment, and their ups in the next.
      const float* gates = &acc[index / kBlockFragments][index % kBlockFragments / 2 * 8 + index % 2 * 2];
      return make_float4(gates[0], gates[1], gates[4], gates[5]);
    }
    const float* first = &acc[index / kBlockFragments][index % kBlockFragments * 4];
    return make_float4(first[0], first[1], first[2], first[3]);
  }
};

// Rows and columns of D.
struct Place {
  int m;
  int n;

  __device__ Place operator+(Place other) const { return {m + other.m, n + other.n}; }
};

__device__ __forceinline__ Place from_wgmma(int row, int column) {
  return Config::swap ? Place{column, row} : Place{row, column};
}

// From a lane's fragment 0 in warp 0 to that lane's fragment in this warp.
__device__ __forceinline__ Place place_of(u32 warp, u32 fragment) {
  const u32 row = warp / 4 * kConsumerRows + fragment / kBlockFragments * kWgmmaRows + warp % 4 * 16;
  if constexpr (kGated && !Config::swap)
    return from_wgmma(row + fragment % 2 * 8, fragment % kBlockFragments / 2 * 8);
  return from_wgmma(kGated ? row / 2 : row, fragment % kBlockFragments * 8);
}

// Of wgmma's rows in the tile.
__device__ __forceinline__ u32 own_first_row() {
  const u32 warp = threadIdx.x / 32 % kTileWarps;
  return warp / 4 * kConsumerRows + warp % 4 * 16 + lane_index() / 4;
}

__device__ __forceinline__ Place corner_of(const Job& job) { return {job.m, kGated ? job.n / 2 : job.n}; }

// All that the epilogue reads for a fragment's values.
struct FragmentTerms {
  LineTerms lines[kFragmentValues];
  u32 c[kFragmentValues];
};

// A job's tile of D, as seen from this lane's fragment 0 in `warp`. A fragment is two neighbouring columns of
// wgmma's tile, in two rows 8 apart.
class Destination {
  static constexpr Dtype kOut = Config::kind.out;

 public:
  __device__ __forceinline__ Destination(const GemmParams& params, const Job& job, u32 warp)
      : epilogue_{params, job.batch, job.group_end, sibling_of(params, job)},
        origin_(corner_of(job) + place_of(warp, 0) + from_wgmma(lane_index() / 4, lane_index() % 4 * 2)),
        room_{epilogue_.rows() - origin_.m, epilogue_.columns() - origin_.n},
        ldd_(params.ldd),
        d_(static_cast<char*>(params.d) + size_of(kOut) * epilogue_.d_index(origin_.m, origin_.n)),
        up_first_(params.up_first) {
    // Read only after the last product, it would miss the constant cache.
    if constexpr (kLaunch.separate_halves) asm volatile("" : "+r"(up_first_));
  }

  // Does the address arithmetic now, while the operands are on their way, and not after the last product.
  __device__ __forceinline__ void prepare() {
    asm volatile("" : "+l"(d_), "+r"(room_.m), "+r"(room_.n));
    __builtin_assume(__isGlobal(d_));
  }

  // A copy that the assembler cannot see through, thanks to a shuffled zero. Given the original, it would
  // compute the addresses of a large tile's fragments all ahead, and run out of registers.
  __device__ __forceinline__ Destination afresh() const {
    Destination copy = *this;
    if constexpr (kFragments > 8) {
      const int zero = __shfl_sync(~0U, lane_index(), 0);
      copy.origin_ = origin_ + Place{zero, zero};
      copy.room_ = room_ + Place{zero, zero};
      copy.ldd_ += zero;
    }
    return copy;
  }

  // Calls store(destination) with a copy whose order of a gated pair's halves is a constant, so that no sum
  // has to be selected.
  template <class Store>
  __device__ __forceinline__ void with_known_order(Store store) const {
    Destination copy = *this;
    if (kLaunch.separate_halves && up_first_) {
      copy.up_first_ = 1;
      store(copy);
    } else {
      copy.up_first_ = 0;
      store(copy);
    }
  }

  __device__ __forceinline__ bool inside(Place place) const { return place.m < room_.m && place.n < room_.n; }

  __device__ __forceinline__ LineTerms fetch_lines(Place place) const {
    return {epilogue_.row_terms(origin_.m + place.m), epilogue_.column_terms(origin_.n + place.n)};
  }

  __device__ __forceinline__ FragmentTerms fetch(Place fragment) const {
    FragmentTerms terms;
#pragma unroll
    for (int i = 0; i < kFragmentValues; ++i) {
      const Place place = element(fragment, i);
      terms.lines[i] = fetch_lines(place);
      terms.c[i] = epilogue_.c_bits(origin_.m + place.m, origin_.n + place.n);
    }
    return terms;
  }

  __device__ __forceinline__ float4 finish(const FragmentTerms& terms, float4 acc) const {
    const auto value = [&](int i, float sum, float up) {
      return epilogue_.combine(sum, up, terms.lines[i], terms.c[i]);
    };
    if constexpr (kGated) {
      if (kLaunch.separate_halves && up_first_) acc = {acc.z, acc.w, acc.x, acc.y};
      return make_float4(value(0, acc.x, acc.z), value(1, acc.y, acc.w), 0, 0);
    } else {
      return make_float4(value(0, acc.x, 0), value(1, acc.y, 0), value(2, acc.z, 0), value(3, acc.w, 0));
    }
  }

  __device__ __forceinline__ void store(Place fragment, float4 values) const {
    store_neighbours(element(fragment, 0), element(fragment, 1), values.x, values.y);
    if constexpr (!kGated) store_neighbours(element(fragment, 2), element(fragment, 3), values.z, values.w);
  }

 private:
  static __device__ __forceinline__ Place element(Place fragment, int i) {
    return fragment + from_wgmma(i / 2 * 8, i % 2);
  }

  __device__ __forceinline__ i64 index(Place place) const { return place.m * ldd_ + place.n; }

  __device__ __forceinline__ void store_neighbours(Place first, Place second, float x, float y) const {
    if constexpr (Config::swap) {
      if (inside(first)) ptx::store_element<kOut>(d_, index(first), x);
      if (inside(second)) ptx::store_element<kOut>(d_, index(second), y);
    } else {
      if (inside(first)) ptx::store_pair<kOut>(d_, index(first), x, y);
    }
  }

  Epilogue epilogue_;
  Place origin_;
  Place room_;  // What is left of D from the origin on.
  i64 ldd_;
  char* d_;
  int up_first_;
};

}  // namespace tilehound::hopper
