// The products that a program makes of a model's layers.
#pragma once

#include <string>
#include <vector>

#include "sources/quantization.hpp"

namespace tilehound::sources {

// One layer, or several that run as one product.
struct Matrix {
  Layer layer;
  WeightFormat format;
  bool gated = false;    // It is a gate and its up projection.
  std::string epilogue;  // Empty unless its product applies their activation.
};

// `layers` have a matrix each. Servers run Q, K and V as one product, and a gate with its up projection.
// A gated --epilogue goes to those.
std::vector<Matrix> server_matrices(const std::vector<Matrix>& layers, const Options& options);

// Those that tilehound.optimize calls, outside a compiler. `dtype` is the model's.
std::vector<Matrix> optimized_matrices(const std::vector<Matrix>& layers, const Model& model,
                                       const Quantization& quantization, const std::string& dtype);

// Of a product with so many rows. Dynamic ones need scratch memory, so a large input is quantised first.
std::string scales_for(const Matrix& matrix, int64_t rows);

// Whether the last part of a name has one of these between its underscores.
bool has_word(std::string_view name, std::initializer_list<std::string_view> wanted);

}  // namespace tilehound::sources
