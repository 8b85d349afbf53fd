#include "ops/moe/kernel.hpp"

#include <bit>
#include <limits>

#include "gpu/tensor_map.hpp"
#include "ops/description.hpp"

namespace tilehound::moe {
namespace {

// Offsets in scratch memory. What only the first product reads lies where something later will: after a sort
// the second product's results, or else its input, if a kernel between the two rounds that.
struct ScratchPlan {
  size_t bytes = 0;
  size_t counts = 0;
  size_t pair_rows = 0;
  size_t activated = 0;
  size_t quantised = 0;
  size_t quantised_scales = 0;
  size_t results = 0;
  size_t row_tokens = 0;
  size_t prepared_x = 0;
  size_t x_scales = 0;

  ScratchPlan(const Shape& shape, const MoeLaunch& launch) {
    const bool sorted = launch.most_pairs == 0;
    const bool spread = launch.up.input_box_rows > 0;
    const auto pairs = static_cast<size_t>(shape.pairs());
    const size_t fp8_rows = shape.kind.fp8() ? pairs : 0;
    const size_t x_rows = spread ? pairs : shape.kind.fp8() ? shape.tokens : 0;
    const bool rounds_later = launch.down.prepared != 0;
    counts = take(sorted ? sizeof(MoeCounts) : shape.kind.fp8() ? sizeof(MoeCounts::rows) : 0);
    pair_rows = take(sorted || launch.most_pairs > kMoeWarpPairs ? sizeof(int) * pairs : 0);
    activated = take(shape.kind.fp8() && !rounds_later ? 0 : 2 * pairs * shape.intermediate);
    if (!sorted) results = take(2 * pairs * shape.hidden);
    quantised = take(fp8_rows * shape.intermediate);
    quantised_scales = take(sizeof(float) * fp8_rows * shape.intermediate / kMoeScaleBlock);
    if (sorted) results = bytes;
    const size_t least = std::max(bytes, results + 2 * pairs * shape.hidden);
    if (!sorted && rounds_later) bytes = quantised;
    row_tokens = take(sorted && !spread ? sizeof(int) * pairs : 0);
    prepared_x = take(x_rows * shape.hidden * (shape.kind.fp8() ? 1 : 2));
    x_scales = take(shape.kind.fp8() ? sizeof(float) * x_rows * shape.hidden / kMoeScaleBlock : 0);
    bytes = std::max(bytes, least);
  }

  size_t take(size_t size) {
    constexpr size_t kLine = 128;
    return std::exchange(bytes, bytes + ceil_div(size, kLine) * kLine);
  }
};

MoeParams with_scratch(const Layer& layer, const MoeLaunch& launch, char* scratch) {
  const Shape& shape = layer.shape;
  const ScratchPlan plan(shape, launch);
  MoeParams params = layer.params;
  params.counts = reinterpret_cast<MoeCounts*>(scratch + plan.counts);
  params.row_tokens = reinterpret_cast<int*>(scratch + plan.row_tokens);
  params.pair_rows = reinterpret_cast<int*>(scratch + plan.pair_rows);
  params.up = {shape.up_outputs(),
               shape.hidden,
               params.x_pitch,
               params.x,
               nullptr,
               static_cast<const char*>(layer.gate_up.data),
               layer.gate_up.expert_pitch,
               layer.gate_up.scales,
               layer.gate_up.bias,
               scratch + plan.activated};
  params.down = {shape.hidden,
                 shape.intermediate,
                 2U * shape.intermediate,
                 params.up.output,
                 nullptr,
                 static_cast<const char*>(layer.down.data),
                 layer.down.expert_pitch,
                 layer.down.scales,
                 layer.down.bias,
                 scratch + plan.results};
  const auto take_prepared = [&](MoeProduct& product, size_t values, size_t scales) {
    product.input_pitch = product.k * (shape.kind.fp8() ? 1 : 2);
    product.input = scratch + values;
    product.input_scales = reinterpret_cast<float*>(scratch + scales);
  };
  if (launch.up.prepared != 0) take_prepared(params.up, plan.prepared_x, plan.x_scales);
  if (shape.kind.fp8()) take_prepared(params.down, plan.quantised, plan.quantised_scales);
  return params;
}

// Of `count` matrices, whose elements are bytes.
TensorMap map_of(const Experts& matrices, i64 row_bytes, i64 rows, int count, int box_bytes, int box_rows) {
  const auto sizes = std::bit_cast<std::array<cuuint64_t, 3>>(std::array<i64, 3>{row_bytes, rows, count});
  const auto strides =
      std::bit_cast<std::array<cuuint64_t, 2>>(std::array{matrices.row_pitch, matrices.expert_pitch});
  const auto box = std::bit_cast<std::array<cuuint32_t, 3>>(std::array{box_bytes, box_rows, 1});
  return gpu::encode_tensor_map(matrices.data, Dtype::kE4m3, sizes, strides.data(), box.data());
}

bool is_plausible(const MoeProductLaunch& launch) {
  return all_within({launch.threads, launch.blocks, launch.tile_rows, launch.box_rows}, 1, 1024) &&
         launch.shared_bytes >= 0 && all_within({launch.input_box_rows}, 0, 256) &&
         (launch.box_bytes == 0 || launch.box_bytes == 64 || launch.box_bytes == 128);
}

int pieces_of(int row) { return ceil_div(row / 8, kMoeRowThreads); }

int largest_cluster(const gpu::Device& device) {
  int blocks = gpu::kLargestCluster;
  while (blocks > 1 && device.clusters.at(blocks) == 0) blocks /= 2;
  return blocks;
}

}  // namespace

Layer dense_layer(const Shape& shape) {
  const auto dense = [&](int n, int k) {
    if (const packed::Layout layout(shape.kind.format); shape.kind.is_packed())
      return Experts{.row_pitch = layout.strip_bytes(k), .expert_pitch = layout.matrix_bytes(n, k)};
    const auto bytes = static_cast<i64>(shape.weight_bytes());
    return Experts{.row_pitch = bytes * (shape.kind.transposed != 0 ? n : k), .expert_pitch = bytes * n * k};
  };
  return {shape,
          {.tokens = shape.tokens,
           .experts = shape.experts,
           .top = Divisor(shape.top),
           .limit = std::numeric_limits<float>::infinity(),
           .x_pitch = 2U * shape.hidden},
          dense(shape.up_outputs(), shape.hidden),
          dense(shape.hidden, shape.intermediate)};
}

size_t scratch_bytes(const Shape& shape, const MoeLaunch& launch) { return ScratchPlan(shape, launch).bytes; }

MoeLaunch read_launch(const jit::Cubin& cubin) {
  return read_description<MoeLaunch>(cubin, sizeof(MoeLaunch), [](const MoeLaunch& launch) {
    return launch.most_pairs >= 0 && is_plausible(launch.up) && is_plausible(launch.down);
  });
}

const char* cannot_run(const MoeLaunch& launch, const Shape& shape, const Constraints& constraints) {
  if (constraints.sms > 0) return kNoSmLimit;
  if (constraints.batch_invariant && launch.batch_invariant == 0) return "it is not batch-invariant";
  if (launch.kind != shape.kind) return "it was compiled for another layer";
  return launch.most_pairs > 0 && shape.pairs() > launch.most_pairs ? "it takes fewer tokens" : nullptr;
}

Kernel::Kernel(const jit::Cubin& cubin, const gpu::Device& device)
    : launch_(read_launch(cubin)),
      sms_(device.sms),
      module_(gpu::load_module(cubin.image)),
      prepare_(module_, "tilehound_prepare", kMoeRowThreads),
      sort_alone_(module_, "tilehound_sort", kMoeSortThreads),
      sort_in_cluster_(module_, "tilehound_sort", kMoeSortThreads, 0, largest_cluster(device)),
      up_(module_, "tilehound_kernel", launch_.up.threads, launch_.up.shared_bytes),
      down_(module_, "tilehound_down", launch_.down.threads, launch_.down.shared_bytes),
      combine_(module_, "tilehound_combine", kMoeRowThreads) {
  for (const gpu::Function* function : {&prepare_, &sort_alone_, &up_, &down_, &combine_})
    function->keep_shared_memory_split();
}

int Kernel::launches() const {
  return 3 + int{launch_.most_pairs == 0} + int{launch_.up.prepared != 0} + int{launch_.down.prepared != 0};
}

void Kernel::prepare(MoeParams& params, int second, CUstream stream) const {
  constexpr int kBlocksOnSm = 8;
  const int rows = second != 0 ? params.pairs() : params.tokens;
  const int pieces = pieces_of(second != 0 ? params.down.k : params.up.k);
  // With few rows, its blocks leave room for those of the products on either side.
  const int blocks = std::clamp(ceil_div(rows, 4), std::min(rows, ceil_div(sms_, pieces)),
                                ceil_div(kBlocksOnSm * sms_, pieces));
  void* arguments[] = {&params, &second};
  prepare_.launch(blocks, true, arguments, stream, pieces);
}

void Kernel::multiply(const Layer& layer, MoeParams& params, bool second, CUstream stream) const {
  const MoeProductLaunch& launch = second ? launch_.down : launch_.up;
  const MoeProduct& product = second ? params.down : params.up;
  if (launch.prepared != 0) prepare(params, int{second}, stream);
  const bool transposed = launch_.kind.transposed != 0;
  const auto bytes = static_cast<i64>(layer.shape.weight_bytes());
  MoeMaps maps{};
  if (launch.box_bytes > 0) {
    maps.weights =
        map_of(second ? layer.down : layer.gate_up, bytes * (transposed ? product.n : product.k),
               transposed ? product.k : product.n, params.experts, launch.box_bytes, launch.box_rows);
  }
  if (launch.input_box_rows > 0) {
    maps.input = map_of({product.input, product.input_pitch, product.input_pitch}, product.input_pitch,
                        params.pairs(), 1, 128, launch.input_box_rows);
  }
  const i64 most_jobs = i64{params.pairs()} * ceil_div(product.n, launch.tile_rows);
  void* arguments[] = {&params, &maps};
  (second ? down_ : up_).launch(std::min<i64>(most_jobs, i64{sms_} * launch.blocks), true, arguments, stream);
}

void Kernel::launch(const Layer& layer, void* scratch, CUstream stream) const {
  constexpr int kPairsOfOneBlock = 4096;
  MoeParams params = with_scratch(layer, launch_, static_cast<char*>(scratch));
  void* arguments[] = {&params};
  if (launch_.most_pairs == 0)
    (params.pairs() > kPairsOfOneBlock ? sort_in_cluster_ : sort_alone_).launch(1, true, arguments, stream);
  multiply(layer, params, false, stream);
  multiply(layer, params, true, stream);
  combine_.launch(params.tokens, true, arguments, stream, pieces_of(params.down.n));
}

}  // namespace tilehound::moe
