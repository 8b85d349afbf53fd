#include "ops/gemm/trial_operands.hpp"

namespace tilehound::gemm {

OperandLayout::OperandLayout(const Shape& shape, Workbench& workbench)
    : shape_(shape), workbench_(workbench) {
  const GemmKind& kind = shape.kind;
  const auto m = static_cast<double>(shape.m);
  const auto n = static_cast<double>(shape.n);
  const auto k = static_cast<double>(shape.k);
  const auto batch = static_cast<double>(shape.batch);
  const std::array<Dtype, kOperands> types = {kind.in, kind.in, kind.out, kind.out, kind.out};
  const std::array<double, kOperands> elements = {
      batch * m * k, batch * k * n, kind.reads_c ? batch * m * n : 0, kind.bias ? n : 0, batch * m * n};

  // Once the arena has taken this size, every count is small enough to be exact, and to be an integer.
  double payload = 0;
  for (int i = 0; i < kOperands; ++i) payload += elements[i] * size_of(types[i]);
  workbench.arena(payload);

  size_t offset = 0;
  for (int i = 0; i < kOperands; ++i) {
    Region& region = regions_[i];
    region = {.type = types[i], .elements = static_cast<size_t>(elements[i]), .begin = offset};
    offset = region.end = (ceil_div(region.data_end(), kGuardBytes) + 1) * kGuardBytes;
  }
  dense_ = dense_call(shape);
}

std::byte* OperandLayout::address(Operand operand, std::byte* set) const {
  return regions_[operand].elements > 0 ? set + regions_[operand].data() : nullptr;
}

GemmParams OperandLayout::call(std::byte* set) const {
  GemmParams params = dense_;
  params.a = address(kA, set);
  params.b = address(kB, set);
  params.c = address(kC, set);
  params.bias = address(kBias, set);
  params.d = address(kD, set);
  params.scratch = reinterpret_cast<float*>(workbench_.workspace());
  return params;
}

check::DenseGemm OperandLayout::dense_gemm(std::byte* set, float alpha, float beta) const {
  return {.kind = shape_.kind,
          .m = dense_.m,
          .n = dense_.n,
          .k = dense_.k,
          .batch = dense_.batch,
          .alpha = alpha,
          .beta = shape_.kind.reads_c ? beta : 0,
          .a = address(kA, set),
          .b = address(kB, set),
          .c = address(kC, set),
          .bias = address(kBias, set),
          .d = address(kD, set)};
}

void OperandLayout::fill_normal(Operand operand, std::byte* first_set, int sets) const {
  const Region& region = regions_[operand];
  if (region.elements == 0) return;
  workbench_.fill_normal({.first = address(operand, first_set),
                          .elements = region.elements,
                          .copies = static_cast<u64>(sets),
                          .copy_stride = bytes(),
                          .type = region.type,
                          .seed = workbench_.next_seed()});
}

}  // namespace tilehound::gemm
