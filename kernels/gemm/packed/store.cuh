// The way of the sums into D: straight from registers, or added up first where K is shared. The order is
// fixed, so the bits repeat.
#pragma once

#include "gemm/epilogue.cuh"
#include "gemm/packed/block.cuh"
#include "packed/expand.cuh"
#include "ptx/predicated.cuh"

namespace tilehound::packed {

// A lane's part of a unit is two neighbouring columns of D, in two neighbouring rows.
struct Unit {
  float4 sums;
  float4 ups;  // Of a gated pair.
};

struct ColumnPair {
  ColumnTerms terms[2];
};

struct RowPair {
  RowTerms terms[2];
  u32 c[2][2];
};

// A job's tile of D. Its units are named by their strip of D's columns, and their group of rows.
class Destination {
  static constexpr Dtype kOut = Config::kind.out;

 public:
  __device__ __forceinline__ Destination(const GemmParams& params, const Job& job)
      : epilogue_{params, job.batch, job.group_end},
        row_(job.m + lane_index() % 4 * 2),
        column_(job.n / kHalves + lane_index() / 4 * 2),
        rows_left_(epilogue_.rows() - row_),
        columns_left_(epilogue_.columns() - column_),
        row_bytes_(size_of(kOut) * params.ldd),
        d_(static_cast<char*>(params.d) + row_ * row_bytes_ + size_of(kOut) * i64{column_}) {
    // Does the arithmetic now, while the operands are on their way, and not after the last product.
    asm volatile("" : "+l"(d_), "+r"(rows_left_), "+r"(columns_left_));
  }

  // A copy that the assembler cannot see through. It would compute all addresses before the main loop.
  __device__ __forceinline__ Destination afresh() const {
    Destination copy = *this;
    const int zero = __shfl_sync(~0U, lane_index(), 0);
    copy.row_ += zero;
    copy.rows_left_ += zero;
    copy.row_bytes_ += zero;
    return copy;
  }

  // The same in all lanes.
  __device__ __forceinline__ bool has_rows(int group) const {
    return 8 * group < rows_left_ + lane_index() % 4 * 2;
  }

  __device__ __forceinline__ ColumnPair fetch_columns(const Strips& strips, int strip) const {
    ColumnPair pair;
#pragma unroll
    for (int j = 0; j < 2; ++j) {
      pair.terms[j] = epilogue_.column_terms(column(strip) + j);
      if (is_fp8(kType) || (kLayout.row_scales && kHalves * strip >= strips.slots())) continue;
      const auto factor = [&](int half) {
        return row_factor<kFormat, kType>(strips.address(kHalves * strip + half, 0), epilogue_.params.k,
                                          lane_index() / 4 * 2 + j);
      };
      pair.terms[j].factor = factor(0);
      if constexpr (kGated) pair.terms[j].up_factor = factor(1);
    }
    return pair;
  }

  __device__ __forceinline__ RowPair fetch_rows(int strip, int group) const {
    RowPair pair;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      pair.terms[i] = epilogue_.row_terms(row(group) + i);
#pragma unroll
      for (int j = 0; j < 2; ++j) pair.c[i][j] = epilogue_.c_bits(row(group) + i, column(strip) + j);
    }
    return pair;
  }

  __device__ __forceinline__ void store(int strip, int group, const Unit& unit, const RowPair& rows,
                                        const ColumnPair& columns) const {
    const auto store_row = [&](int i, float2 sums, float2 ups) {
      const float left = epilogue_.combine(sums.x, ups.x, {rows.terms[i], columns.terms[0]}, rows.c[i][0]);
      const float right = epilogue_.combine(sums.y, ups.y, {rows.terms[i], columns.terms[1]}, rows.c[i][1]);
      char* const address = d_ + (8 * group + i) * row_bytes_ + size_of(kOut) * kStripRows * strip;
      const auto inside = [&](int j) {
        return 8 * group + i < rows_left_ && kStripRows * strip + j < columns_left_;
      };
      if constexpr (Config::pairs) {
        ptx::store_pair_if<kOut>(inside(0), address, left, right);
      } else {
        ptx::store_element_if<kOut>(inside(0), address, left);
        ptx::store_element_if<kOut>(inside(1), address + size_of(kOut), right);
      }
    };
    store_row(0, {unit.sums.x, unit.sums.z}, {unit.ups.x, unit.ups.z});
    store_row(1, {unit.sums.y, unit.sums.w}, {unit.ups.y, unit.ups.w});
  }

 private:
  __device__ int row(int group) const { return row_ + 8 * group; }
  __device__ int column(int strip) const { return column_ + kStripRows * strip; }

  Epilogue epilogue_;
  int row_;  // Of this lane, in the tile's first unit.
  int column_;
  int rows_left_;
  int columns_left_;
  i64 row_bytes_;
  char* d_;
};

constexpr int kOwnStrips = Config::strips / kHalves;  // A warp's, of D's columns.

__device__ __forceinline__ Unit unit_of(const Sums& sums, int strip, int group) {
  return {sums.fragment(kHalves * strip, group), sums.fragment(kHalves * strip + kHalves - 1, group)};
}

// Both ways are made before the main loop, and fetch then what they can hold.
class DirectStore {
  static constexpr int kBatch = 4;  // Units whose loads of C are in flight together.

 public:
  __device__ __forceinline__ DirectStore(const Destination& tile, const Strips& strips, int warp)
      : first_(Share(warp).first_slot / kHalves) {
#pragma unroll
    for (int i = 0; i < kOwnStrips; ++i) columns_[i] = tile.fetch_columns(strips, first_ + i);
  }

  __device__ __forceinline__ void finish(const Sums& sums, const Destination& whole, const Strips&) const {
    const Destination tile = whole.afresh();
#pragma unroll
    for (int first = 0; first < kOwnStrips * kTokenGroups; first += kBatch) {
      if (!tile.has_rows(first / kOwnStrips)) break;
      RowPair rows[kBatch];
#pragma unroll
      for (int i = first; i < min(first + kBatch, kOwnStrips * kTokenGroups); ++i)
        rows[i - first] = tile.fetch_rows(first_ + i % kOwnStrips, i / kOwnStrips);
#pragma unroll
      for (int i = first; i < min(first + kBatch, kOwnStrips * kTokenGroups); ++i) {
        const int strip = i % kOwnStrips;
        tile.store(first_ + strip, i / kOwnStrips, unit_of(sums, strip, i / kOwnStrips), rows[i - first],
                   columns_[strip]);
      }
    }
  }

 private:
  int first_;
  ColumnPair columns_[kOwnStrips];
};

// Each warp sends its sums to their owners' buffers, and then finishes some of its own block's units. No
// block writes to an owner that has all its bytes, so that may then exit.
class Reduction {
  static constexpr u32 kSplit = Config::split_k;
  static constexpr u32 kTileStrips = kPlan.slots / kHalves;
  static constexpr int kWarps = kPlan.consumer_warps;

 public:
  __device__ __forceinline__ Reduction(const Destination& tile, const Strips& strips, int warp)
      : warp_(warp), terms_(fetch(tile, strips, own_unit(warp))) {}

  // Called by one thread.
  static __device__ void init_barrier() {
    const u32 units = (kPlan.units + kSplit - 1 - Tiles::own_seat().k) / kSplit;
    ptx::init_barrier(barrier(), 1);
    ptx::arrive_and_expect(barrier(), units * kPlan.parts * kHalves * kFragmentBytes);
  }

  __device__ __forceinline__ void finish(const Sums& sums, const Destination& tile, const Strips& strips) {
    if constexpr (kSplit > 1) ptx::cluster_wait();  // The peers' barriers have been made.
    send(sums);
    kSplit > 1 ? ptx::wait(barrier(), 0) : sync_consumers();
#pragma unroll 1
    for (u32 place = warp_; own_unit(place) < kPlan.units; place += kWarps) {
      const Terms terms = terms_;
      if constexpr (kPlan.own_units > kWarps) terms_ = fetch(tile, strips, own_unit(place + kWarps));
      const u32 unit = own_unit(place);
      tile.store(unit % kTileStrips, unit / kTileStrips, {add_up(place, 0), add_up(place, kHalves - 1)},
                 terms.rows, terms.columns);
    }
    if constexpr (kSplit == 1) sync_consumers();  // The next job fills the buffer again.
  }

 private:
  struct Terms {
    RowPair rows;
    ColumnPair columns;
  };

  static __device__ __forceinline__ Terms fetch(const Destination& tile, const Strips& strips, u32 unit) {
    return {tile.fetch_rows(unit % kTileStrips, unit / kTileStrips),
            tile.fetch_columns(strips, unit % kTileStrips)};
  }

  static __device__ u32 own_unit(u32 place) { return place * kSplit + Tiles::own_seat().k; }
  static __device__ u32 barrier() { return shared_address(kReductionBarrierOffset); }
  static __device__ void sync_consumers() { ptx::sync_group<kSumsShared, 32 * kWarps>(); }

  static __device__ int offset(u32 part, u32 place, int half) {
    return kPlan.reduction_offset + ((part * kPlan.own_units + place) * kHalves + half) * kFragmentBytes +
           16 * lane_index();
  }
  static __device__ float4& in_buffer(int offset) {
    return *reinterpret_cast<float4*>(common::shared_memory + offset);
  }

  __device__ __forceinline__ void send(const Sums& sums) const {
    const Share share(warp_);
    const u32 part = Tiles::own_seat().k * Config::slices + share.slice;
#pragma unroll
    for (int i = 0; i < Config::strips * kTokenGroups; ++i) {
      const int strip = i % Config::strips;
      const u32 unit = i / Config::strips * kTileStrips + share.first_slot / kHalves + strip / kHalves;
      const int target = offset(part, unit / kSplit, strip % kHalves);
      const float4 values = sums.fragment(strip, i / Config::strips);
      if constexpr (kSplit > 1) {
        ptx::send_to_peer(ptx::peer_address(shared_address(target), unit % kSplit), values,
                          ptx::peer_address(barrier(), unit % kSplit));
      } else {
        in_buffer(target) = values;
      }
    }
  }

  static __device__ __forceinline__ float4 add_up(u32 place, int half) {
    float4 total = in_buffer(offset(0, place, half));
#pragma unroll 8
    for (u32 part = 1; part < kPlan.parts; ++part) {
      const float4 next = in_buffer(offset(part, place, half));
      total = {total.x + next.x, total.y + next.y, total.z + next.z, total.w + next.w};
    }
    return total;
  }

  int warp_;
  Terms terms_;
};

}  // namespace tilehound::packed
