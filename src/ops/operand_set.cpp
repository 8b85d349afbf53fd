#include "ops/operand_set.hpp"

#include "gpu/driver.hpp"

namespace tilehound {

void* OperandSet::reserve(double bytes) {
  constexpr double kNoGpuHas = 1e15;  // Keeps an absurd problem's sum an integer.
  const size_t offset = bytes_;
  bytes_ += (ceil_div(static_cast<size_t>(std::min(bytes, kNoGpuHas)), kGuardBytes) + 1) * kGuardBytes;
  return reinterpret_cast<void*>(start_ + offset);
}

void* OperandSet::normal(double elements, Dtype type, float deviation, float mean) {
  void* const first = reserve(elements * size_of(type));
  fills_.push_back({.first = first,
                    .elements = static_cast<u64>(elements),
                    .type = type,
                    .mean = mean,
                    .deviation = deviation});
  return first;
}

void OperandSet::fill_normals(Workbench& workbench) const {
  for (check::NormalFill fill : fills_) {
    fill.seed = workbench.next_seed();
    workbench.fill_normal(fill);
  }
}

void upload(const void* target, std::span<const std::byte> source, const Workbench& workbench) {
  gpu::check(
      gpu::driver().cuMemcpyHtoDAsync(gpu::address(target), source.data(), source.size(), workbench.stream()),
      "writing a trial's operands");
}

}  // namespace tilehound
