#include "ops/weight_gradient/kernel.hpp"

#include "gpu/tensor_map.hpp"
#include "ops/description.hpp"

namespace tilehound::weight_gradient {
namespace {

// Sizes and strides are in elements, from the innermost dimension out.
TensorMap describe(const void* data, std::array<int, 3> sizes, std::array<i64, 2> strides, int box_rows) {
  const auto wide = [](i64 value) { return static_cast<cuuint64_t>(value); };
  const cuuint64_t extents[] = {wide(sizes[0]), wide(sizes[1]), wide(sizes[2])};
  const cuuint64_t bytes[] = {wide(2 * strides[0]), wide(2 * strides[1])};
  const cuuint32_t box[] = {64, static_cast<cuuint32_t>(box_rows), 1};
  return gpu::encode_tensor_map(data, Dtype::kF16, extents, bytes, box);
}

RowMaps describe_rows(const WeightGradientLaunch& launch, const void* data, int rows, int columns,
                      i64 stride) {
  return {describe(data, {columns, rows, 1}, {stride, stride}, launch.step_rows),
          describe(data, {columns, launch.step_rows, rows}, {stride, stride}, launch.slice_rows)};
}

}  // namespace

WeightGradientLaunch read_launch(const jit::Cubin& cubin) {
  return read_description<WeightGradientLaunch>(
      cubin, sizeof(WeightGradientLaunch), [](const WeightGradientLaunch& launch) {
        return all_within({launch.threads, launch.tile}, 1, 1024) &&
               all_within({launch.cluster}, 1, gpu::kLargestCluster) &&
               all_within({launch.step_rows, launch.slice_rows, launch.store_rows}, 1, 256) &&
               all_within({launch.shared_bytes}, 0, 1 << 20);
      });
}

Kernel::Kernel(const jit::Cubin& cubin, const gpu::Device& device)
    : launch_(read_launch(cubin)),
      module_(gpu::load_module(cubin.image)),
      prepare_(module_, "tilehound_prepare", 1),
      main_(module_, "tilehound_kernel", launch_.threads, launch_.shared_bytes, launch_.cluster),
      clusters_(main_.resident_clusters(device)) {
  prepare_.keep_shared_memory_split();
}

void Kernel::launch(WeightGradientParams call, void* scratch, CUstream stream, int sm_limit) const {
  call.counter = static_cast<u32*>(scratch);
  const auto input = [&](const void* data, int columns, i64 stride) {
    // TMA cannot describe a matrix without rows. Nothing is read of the one that stands in for it.
    return call.rows > 0 ? describe_rows(launch_, data, call.rows, columns, stride)
                         : describe_rows(launch_, call.d, 1, columns, columns);
  };
  WeightGradientMaps maps{input(call.a, call.height, call.lda), input(call.b, call.width, call.ldb),
                          describe(call.d, {call.width, call.height, call.groups},
                                   {call.width, i64{call.height} * call.width}, launch_.store_rows)};
  const int64_t tiles =
      int64_t{call.groups} * ceil_div(call.height, launch_.tile) * ceil_div(call.width, launch_.tile);
  void* arguments[] = {&call, &maps};
  prepare_.launch(1, false, arguments, stream);
  const int allowed = sm_limit > 0 ? sm_limit / launch_.cluster : clusters_;
  main_.launch(std::min<int64_t>({clusters_, allowed, tiles}), false, arguments, stream);
}

}  // namespace tilehound::weight_gradient
