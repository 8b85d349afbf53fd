// The inputs of an operator's event in a trace, and the operators that are no products.
#pragma once

#include <algorithm>
#include <functional>
#include <string>
#include <string_view>
#include <vector>

#include "sources/collector.hpp"
#include "sources/json.hpp"

namespace tilehound::sources {

struct TracedInput {
  std::vector<int64_t> sizes;
  std::vector<int64_t> strides;  // Empty in older traces.
  std::string type;
  std::string value;  // Of a scalar, in newer traces.

  int64_t rows() const { return sizes[sizes.size() - 2]; }
  int64_t columns() const { return sizes.back(); }
  bool has_strides() const { return strides.size() == sizes.size(); }

  // PyTorch passes a matrix that lies in any other way, a broadcast one included, as a row-major copy.
  bool column_major() const {
    const int64_t row_stride = strides[strides.size() - 2];
    const bool contiguous =
        (rows() == 1 || row_stride == columns()) && (columns() == 1 || strides.back() == 1);
    return !contiguous && row_stride == 1 && strides.back() >= rows();
  }
};

TracedInput traced_input(const Json& arguments, size_t index);

// Null if the table has none of this name.
template <class Operator, size_t kCount>
const Operator* operator_named(const Operator (&table)[kCount], std::string_view name) {
  const Operator* const place = std::ranges::find(table, name, &Operator::name);
  return place == std::end(table) ? nullptr : place;
}

// Adds one call. Empty if the trace has no sizes for it.
using OtherCall = std::function<void(Collector&)>;

// Names are without "aten::".
bool is_other_operator(std::string_view name);
OtherCall read_other_operator(std::string_view name, const Json& arguments);

}  // namespace tilehound::sources
