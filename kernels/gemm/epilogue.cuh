// What happens to a sum on its way into D. Every family uses it.
#pragma once

#include "gemm/formula.cuh"
#include "gemm/launch.h"
#include "ptx/convert.cuh"

namespace tilehound {

constexpr bool kGated = Config::kind.gated();

// What an element's row, and its column, give the epilogue: just as they were loaded, so that they can be
// fetched long before their use. A factor is an FP8 operand's scale.
struct RowTerms {
  float factor = 1;
  float scale = 0;
};

struct ColumnTerms {
  float factor = 1;
  float up_factor = 1;
  u32 bias = 0;
  u32 up_bias = 0;
  float scale = 0;
};

struct LineTerms {
  RowTerms row;
  ColumnTerms column;
};

// For one matrix of a batch, or one group. Rows and columns are D's; outside D, terms are meaningless, and
// nothing is read. C may be D, so the compiler cannot move a load above a store: finish many sums first, and
// then store them.
struct Epilogue {
  static constexpr Dtype kOut = Config::kind.out;
  static constexpr bool kBias = Config::kind.bias;
  static constexpr bool kTensorFactors = Config::kind.scaling == Scaling::kTensor;
  static constexpr bool kLineFactors = Config::kind.scaling == Scaling::kRow;
  static constexpr bool kRowScales = Config::kind.formula.uses(Op::kRowScale);
  static constexpr bool kColumnScales = Config::kind.formula.uses(Op::kColumnScale);

  const GemmParams& params;
  int batch;
  int group_end = 0;                   // As in Job.
  Sibling sibling{0, 0, params.bias};  // That of the tile.

  __device__ int rows() const { return Config::kind.grouped ? group_end : params.m; }
  __device__ int columns() const { return kGated ? params.n / 2 : params.n; }
  __device__ bool inside(int row, int column) const { return row < rows() && column < columns(); }

  // The value of D[row, column], before rounding. `up` is the other sum of a gated pair.
  __device__ __forceinline__ float finish(float sum, int row, int column, float up = 0) const {
    const u32 c = c_bits(row, column);
    return combine(sum, up, {row_terms(row), column_terms(column)}, c);
  }

  // The same in pieces, for a family that fetches terms ahead.
  __device__ __forceinline__ RowTerms row_terms(int row) const {
    RowTerms terms;
    if constexpr (kTensorFactors) terms.factor = *first_scale(params.a_scales);
    if constexpr (kLineFactors) terms.factor = line_scale(params.a_scales, row, row < params.m);
    if constexpr (kRowScales) {
      const i64 first = Config::kind.grouped ? 0 : i64{batch} * params.m;
      terms.scale = row < params.m ? params.row_scale[first + row] : 0.0F;
    }
    return terms;
  }

  __device__ __forceinline__ ColumnTerms column_terms(int column) const {
    const bool wanted = column < columns();
    ColumnTerms terms;
    if constexpr (kTensorFactors) terms.factor = terms.up_factor = *first_scale(params.b_scales);
    if constexpr (kLineFactors) terms.factor = line_scale(params.b_scales, column, wanted);
    if constexpr (kLineFactors && kGated)
      terms.up_factor = line_scale(params.b_scales, columns() + column, wanted);
    if constexpr (kBias) terms.bias = bias_bits(column, wanted);
    if constexpr (kBias && kGated)
      terms.up_bias = bias_bits(params.up_bias_shift + columns() + column, wanted);
    if constexpr (kColumnScales) terms.scale = wanted ? params.column_scale[column] : 0.0F;
    return terms;
  }

  __device__ __forceinline__ u32 c_bits(int row, int column) const {
    if constexpr (!Config::kind.reads_c) return 0;
    const i64 index = batch * params.stride_c + row * params.ldc + column;
    return inside(row, column) ? ptx::load_bits<kOut>(params.c, index) : 0;
  }

  __device__ __forceinline__ float combine(float sum, float up, const LineTerms& lines, u32 c) const {
    const auto& [row, column] = lines;
    const float factor = params.alpha * row.factor;
    return evaluate({.acc = factor * column.factor * sum,
                     .up = factor * column.up_factor * up,
                     .bias = ptx::from_bits<kOut>(column.bias),
                     .up_bias = ptx::from_bits<kOut>(column.up_bias),
                     .residual = ptx::from_bits<kOut>(c),
                     .row_scale = row.scale,
                     .column_scale = column.scale},
                    params.beta);
  }

  __device__ __forceinline__ void store(float value, int row, int column) const {
    if (inside(row, column)) ptx::store_element<kOut>(params.d, d_index(row, column), value);
  }

  // Two neighbours in a row. Needs an even N and column, and D aligned to a pair.
  __device__ __forceinline__ void store_pair(float left, float right, int row, int column) const {
    if (inside(row, column)) ptx::store_pair<kOut>(params.d, d_index(row, column), left, right);
  }

  __device__ i64 d_index(int row, int column) const {
    return batch * params.stride_d + row * params.ldd + column;
  }

  __device__ const float* first_scale(const Scales& scales) const {
    return scales.data + batch * scales.batch_stride;
  }

  __device__ float line_scale(const Scales& scales, int line, bool wanted) const {
    return wanted ? first_scale(scales)[i64{line} * scales.line_stride] : 0.0F;
  }

  __device__ u32 bias_bits(i64 index, bool wanted) const {
    const i64 first = Config::kind.grouped ? batch * params.stride_bias : -sibling.first;
    const bool exists = !Config::kind.allows_siblings() || sibling.bias != nullptr;
    return wanted && exists ? ptx::load_bits<kOut>(sibling.bias, first + index) : 0;
  }
};

}  // namespace tilehound
