#include "ops/gemm/trial_operands.hpp"

#include <utility>

namespace tilehound::gemm {
namespace {

double count_scales(const GemmKind& kind, const Scales& scales, int64_t batch) {
  if (!is_fp8(kind.in)) return 0;
  return scales.batch_stride == 0 ? 1 : static_cast<double>(scales.batch_stride) * static_cast<double>(batch);
}

// Of one matrix.
double packed_bytes(const Shape& shape) {
  const int lists = shape.kind.format == packed::Format::kLossless ? 4 * check::kListWordsOfStrip : 0;
  return static_cast<double>(ceil_div<int64_t>(shape.n, packed::kStripRows)) *
         static_cast<double>(dense_call(shape).ldb + lists);
}

}  // namespace

OperandLayout::OperandLayout(const Shape& shape, Workbench& workbench)
    : shape_(shape), workbench_(workbench), dense_(dense_call(shape)) {
  const GemmKind& kind = shape.kind;
  const auto rows = static_cast<double>(shape.m * shape.matrices());
  const auto columns = static_cast<double>(dense_.ldd);
  const auto n = static_cast<double>(shape.n);
  const auto k = static_cast<double>(shape.k);
  const auto batch = static_cast<double>(shape.batch);
  Shape one_group = shape;
  one_group.kind.grouped = false;
  const std::array<std::pair<Dtype, double>, kOperands> operands = {{
      {kind.a_type(), rows * k},
      kind.is_packed() ? std::pair{Dtype::kE4m3, batch * packed_bytes(shape)}
                       : std::pair{kind.b_type(), batch * k * n},
      {kind.out, kind.reads_c ? rows * columns : 0},
      {kind.out, !kind.bias     ? 0
                 : kind.grouped ? batch * n
                                : n},
      {Dtype::kF32, kind.formula.uses(Op::kRowScale) ? rows : 0},
      {Dtype::kF32, kind.formula.uses(Op::kColumnScale) ? columns : 0},
      {Dtype::kF32, count_scales(kind, dense_call(one_group).a_scales, shape.matrices())},
      {Dtype::kF32, count_scales(kind, dense_.b_scales, shape.batch)},
      {Dtype::kF32, kind.grouped ? batch : 0},  // Ints.
      {kind.out, rows * columns},
  }};

  // Once the arena has taken this size, every count is small enough to be exact, and to be an integer.
  double payload = 0;
  for (const auto& [type, elements] : operands) payload += elements * size_of(type);
  workbench.arena(payload);

  size_t offset = 0;
  for (int i = 0; i < kOperands; ++i) {
    Region& region = regions_[i];
    region = {
        .type = operands[i].first, .elements = static_cast<size_t>(operands[i].second), .begin = offset};
    if (i <= kBias || region.elements > 0)
      offset = (ceil_div(region.data_end(), kGuardBytes) + 1) * kGuardBytes;
    region.end = offset;
  }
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
  params.row_scale = reinterpret_cast<const float*>(address(kRowScale, set));
  params.column_scale = reinterpret_cast<const float*>(address(kColumnScale, set));
  params.a_scales.data = reinterpret_cast<const float*>(address(kScalesOfA, set));
  params.b_scales.data = reinterpret_cast<const float*>(address(kScalesOfB, set));
  params.group_ends = reinterpret_cast<const int*>(address(kGroupEnds, set));
  params.scratch = reinterpret_cast<float*>(workbench_.workspace());
  return params;
}

check::DenseGemm OperandLayout::dense_gemm(std::byte* set, float alpha, float beta) const {
  check::DenseGemm gemm{call(set), shape_.kind, regions_[kScalesOfA].elements, regions_[kScalesOfB].elements};
  gemm.alpha = alpha;
  gemm.beta = shape_.kind.reads_c ? beta : 0;
  return gemm;
}

void OperandLayout::fill_normal(Operand operand, std::byte* first_set, int sets) const {
  const Region& region = regions_[operand];
  if (region.elements == 0 || (operand == kB && shape_.kind.is_packed())) return;
  const bool scales = operand == kScalesOfA || operand == kScalesOfB;
  workbench_.fill_normal({.first = address(operand, first_set),
                          .elements = region.elements,
                          .copies = static_cast<u64>(sets),
                          .copy_stride = bytes(),
                          .type = region.type,
                          .seed = workbench_.next_seed(),
                          .mean = scales ? 0.75F : 0,
                          .deviation = scales ? 0.05F : 1});
}

void OperandLayout::fill_inputs(std::byte* first_set, int sets) const {
  for (int input = kA; input < kGroupEnds; ++input) fill_normal(static_cast<Operand>(input), first_set, sets);
}

void OperandLayout::copy_group_ends(const std::vector<int>& ends, const int* target) const {
  // From pageable memory, the copy returns only once the source has been read.
  gpu::check(gpu::driver().cuMemcpyHtoDAsync(gpu::address(target), ends.data(), ends.size() * sizeof(int),
                                             workbench_.stream()),
             "copying the ends of groups");
}

}  // namespace tilehound::gemm
