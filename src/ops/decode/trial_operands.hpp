// A step's operands in the workbench's arena, between guard bands.
#pragma once

#include <vector>

#include "check/decode.h"
#include "check/gemm.h"
#include "ops/decode/problem.hpp"
#include "ops/operand_set.hpp"

namespace tilehound::decode {

// What a call has beyond a plain Llama's, or instead.
struct Variation {
  bool options = false;  // Biases, the heads' norms, a partial rotation of neighbours, a cap, a window, and a
                         // softmax over all experts.
  int vocabulary = 0;
  int ragged_up_to = 0;  // Sequences have at most this many keys, each its own number.
  bool extreme = false;  // Inputs of very different sizes, far positions, and a token without a slot.
  bool checked = false;  // Quantised matrices have dense twins.
};

class Operands : public OperandSet {
 public:
  Operands(const Shape& shape, const Variation& variation, std::byte* start);

  const DecodeParams& call() const { return call_; }

  // The same with the twins in the place of quantised matrices.
  DecodeParams dense_call() const;

  // Everything but the outputs.
  void fill(Workbench& workbench) const;

 private:
  const void* matrix(int n, int k, bool is_packed, float gain = 1);
  void lay_out_matrix(const void*& weights, const float*& scales, int n, int k, float gain = 1);
  const void* norm(int size, float gain = 1);
  void lay_out_layer(DecodeLayer& layer);
  DecodeCursor cursor(int token, u32 random) const;
  std::vector<int> page_table(const std::vector<DecodeCursor>& cursors, u32 seed) const;

  Shape shape_;
  Variation variation_;
  DecodeParams call_;
  std::vector<std::pair<check::DenseGemm, void*>> packed_;  // Each with its twin, or null.
  std::vector<check::Fp8Matrix> fp8_;
};

}  // namespace tilehound::decode
