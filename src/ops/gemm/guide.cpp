// The GEMM's ladder, and its kernels in words.
#include "ops/gemm/guide.hpp"

#include "base/error.hpp"
#include "base/format.hpp"
#include "ops/gemm/groups.hpp"
#include "ops/gemm/kernel.hpp"
#include "ops/gemm/problem.hpp"
#include "ops/gemm/space.hpp"
#include "ops/gemm/trial_checks.hpp"

namespace tilehound::gemm {
namespace {

void climb_to_shared_memory(LadderBuilder& ladder) {
  ladder.start(
      "naive", "A thread computes one element, straight from global memory.",
      "simt:tile_m=16,tile_n=16,thread_m=1,thread_n=1,stages=0,pad=0,load_a=1,load_b=1,store=1,band=1");
  ladder.add("register tiling", "A thread keeps 8x8 sums, so each element that it loads serves 8 products.",
             "tile_m=128,tile_n=128,thread_m=8,thread_n=8");
  ladder.add("shared-memory staging",
             "A block loads each element once, in whole sectors, for all its threads.", "stages=1");
  ladder.add("padding", "The rows of a transposed tile begin in different banks, so its stores do not queue.",
             "pad=4");
  ladder.add("double buffering", "The next step loads while this one is multiplied.", "stages=2");
}

void climb_on_cuda_cores(LadderBuilder& ladder, const GemmKind& kind) {
  ladder.add("cp.async", "Copies go straight to shared memory, past the registers.", "async=2");
  ladder.add("deeper pipeline", "Two steps are on their way, not one.", "stages=3");
  ladder.add(
      "wide loads", "One load brings 16 bytes. To be transposed, they go through registers again.",
      kind.a_k_major && kind.b_k_major ? "load_a=4,load_b=4,async=0,stages=2" : "load_a=4,load_b=4,async=1");
  ladder.add("larger register tiles", "16x8 sums a thread need a quarter fewer reads of shared memory.",
             "tile_m=256,thread_m=16");
  ladder.add("wide stores", "One store writes 16 bytes.", "store=4");
}

void climb_on_tensor_cores(LadderBuilder& ladder) {
  ladder.start("tensor cores", "mma.sync multiplies 16x8x16 at once, from swizzled shared memory.",
               "portable:stages=2,load_a=2,load_b=2,store=1,band=1");
  ladder.add("cp.async", "Copies of 16 bytes go straight to shared memory, past the registers.",
             "load_a=16,load_b=16");
  ladder.add("deeper pipeline", "Three steps are on their way, not one.", "stages=4");
}

void climb_on_hopper(LadderBuilder& ladder) {
  ladder.start("TMA and wgmma",
               "One thread asks for whole tiles, and a warpgroup multiplies them where they lie.",
               "hopper:tile_m=128,tile_n=128,consumers=1,stages=4,band=1");
  ladder.add("warp specialisation", "Two warpgroups only multiply, while a third warp only loads.",
             "consumers=2");
  ladder.add("larger tile", "128x256 moves a quarter fewer bytes for each product.", "tile_n=256");
  ladder.add("TMA stores", "The output leaves through shared memory, in whole rows.", "store=1");
  ladder.add("multicast", "Two blocks share each tile of B, which halves its reads from L2.", "cluster_m=2");
}

void climb_with_packed_weights(LadderBuilder& ladder) {
  ladder.start("expanding in registers",
               "Each warp expands the weight straight into the operand of mma.sync.",
               "packed:tile_m=32,tile_n=256,stages=2,wgmma=0,strips=2,pairs=0,band=1");
  ladder.add("deeper pipeline", "Two steps are on their way, not one.", "stages=3");
  ladder.add("wgmma", "Products run while the next weights are expanded.", "wgmma=1");
  ladder.add("larger tile", "An expanded weight meets 128 tokens, not 32.", "tile_m=128");
  ladder.add("paired stores", "One store writes two neighbours.", "pairs=1");
}

class GemmGuide final : public Guide {
 public:
  Footprint footprint(const Problem& problem, const jit::Cubin& kernel) const override {
    const Shape& shape = *shape_of(problem);
    const GemmLaunch launch = read_launch(kernel);
    std::string work =
        formatted("{} x {} tiles of {}x{}, each in {} steps of {}", ceil_div<int64_t>(shape.m, launch.tile_m),
                  ceil_div<int64_t>(shape.n, launch.tile_n), launch.tile_m, launch.tile_n,
                  ceil_div<int64_t>(shape.k, launch.tile_k), launch.tile_k);
    if (launch.cluster_k > 1) work += formatted(", shared by {} blocks", launch.cluster_k);
    if (launch.max_parts > 1)
      work += formatted("; a last wave's are cut into up to {} parts", launch.max_parts);
    return {.threads = launch.threads,
            .shared_bytes = launch.shared_bytes,
            .cluster = launch.cluster_m * launch.cluster_n * launch.cluster_k,
            .work = work};
  }

  std::vector<LadderStep> ladder(const Problem& problem, const Target& target) const override {
    LadderBuilder ladder(problem, target);
    if (shape_of(problem)->kind.is_packed()) {
      climb_with_packed_weights(ladder);
      return ladder.steps();
    }
    const GemmKind& kind = shape_of(problem)->kind;
    if (!is_fp8(kind.in)) climb_to_shared_memory(ladder);
    if (size_of(kind.in) == 4) climb_on_cuda_cores(ladder, kind);
    if (size_of(kind.in) == 2) climb_on_tensor_cores(ladder);
    if (kind.in != Dtype::kF32) climb_on_hopper(ladder);
    ladder.resume();
    ladder.add("tile order", "Tiles go in bands 8 high, so that those in flight share their operands in L2.",
               "band=8");
    ladder.add("split-K", "If the last wave would leave most SMs idle, its tiles are cut along K.",
               ladder.family().name == "hopper" ? "parts=32" : "max_parts=64");
    return ladder.steps();
  }

  std::map<std::string, std::string> standalone_values(const Problem& problem) const override {
    const Shape& shape = *shape_of(problem);
    std::vector<std::string> ends;
    if (shape.kind.grouped) {
      for (const int end : typical_group_ends(shape)) ends.push_back(std::to_string(end));
    }
    return {{"m", std::to_string(shape.m)},
            {"n", std::to_string(shape.n)},
            {"k", std::to_string(shape.k)},
            {"batch", std::to_string(shape.batch)},
            {"kind", kind_source(shape.kind)},
            {"sum_error", formatted("{:.4e}", accumulation_bound(shape.kind, shape.k))},
            {"group_ends", join(ends, ", ")}};
  }
};

}  // namespace

const Guide& guide() {
  static const GemmGuide instance;
  return instance;
}

}  // namespace tilehound::gemm
