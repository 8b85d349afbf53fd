// Attention's ladder, and its kernels in words.
#include "ops/attention/guide.hpp"

#include "base/format.hpp"
#include "ops/attention/flash_model.hpp"
#include "ops/attention/kernel.hpp"
#include "ops/attention/problem.hpp"
#include "ops/attention/schedule.hpp"

namespace tilehound::attention {
namespace {

// The most heads that the family can pack, and that share their keys.
int64_t widest_pack(const Shape& shape) {
  int64_t pack = 8;
  while (shape.heads / shape.kv_heads % pack != 0) --pack;
  return pack;
}

class AttentionGuide final : public Guide {
 public:
  Footprint footprint(const Problem& problem, const jit::Cubin& kernel) const override {
    const AttentionLaunch launch = read_launch(kernel);
    const AttentionParams call = dense_call(*shape_of(problem));
    return {.threads = launch.threads,
            .shared_bytes = launch.shared_bytes,
            .cluster = launch.cluster,
            .work = formatted("{} tiles of {} queries x {} heads, each in up to {} steps of {} keys",
                              count_tiles(launch, call), launch.tile_tokens, launch.tile_heads,
                              longest_steps(launch, call), launch.tile_keys)};
  }

  std::vector<LadderStep> ladder(const Problem& problem, const Target& target) const override {
    const Shape& shape = *shape_of(problem);
    LadderBuilder ladder(problem, target);
    ladder.start("fused", "One warpgroup does a step's scores, softmax and values in turn.",
                 "flash:consumers=1,tile_keys=64,stages=2,overlap=0,turns=0,lazy=0,sorted=0");
    ladder.add("deeper pipeline", "K and V load a whole step ahead.", "stages=4");
    ladder.add("two warpgroups", "Twice the queries share each tile of K and V.", "consumers=2");
    ladder.add("longer steps", "More keys share each step's fixed costs.",
               shape.kind.head_size > 128 ? "tile_keys=80" : "tile_keys=128");
    ladder.add("overlap", "A step's first product starts together with the previous step's second.",
               "overlap=1");
    ladder.add("taking turns", "One warpgroup multiplies while the other does its softmax.", "turns=1");
    ladder.add("lazy maxima", "A row's maximum is looked for only when its weights turn out too large.",
               "lazy=1");
    ladder.add("early exponentials", "Some are computed while the second product still runs.", "lead=32");
    ladder.add("TMA stores", "The output leaves through shared memory, in whole rows.", "store=1");
    if (const int64_t pack = widest_pack(shape); pack > 1) {
      ladder.add("packed heads", "Heads that share their keys share a tile.", formatted("pack={}", pack));
    }
    ladder.add("tile order",
               "Under a causal mask, long and short tiles go in pairs, and the last longest first.",
               "sorted=2");
    ladder.add("split keys", "If the last round would leave most SMs idle, its tiles are cut along the keys.",
               "parts=128");
    return ladder.steps();
  }

  std::map<std::string, std::string> standalone_values(const Problem& problem) const override {
    const Shape& shape = *shape_of(problem);
    return {{"shape", formatted(".batch = {}, .heads = {}, .kv_heads = {}, .queries = {}, .keys = {},\n"
                                "      .kind = {{.type = Dtype::{}, .head_size = {}}},\n"
                                "      .mask = {{.before = {}, .after = {}, .bottom_right = {}}},\n"
                                "      .variable_lengths = {}, .features = {}, .page_size = {}",
                                shape.batch, shape.heads, shape.kv_heads, shape.queries, shape.keys,
                                shape.kind.type == Dtype::kBf16 ? "kBf16" : "kF16", shape.kind.head_size,
                                shape.mask.before, shape.mask.after, shape.mask.bottom_right,
                                shape.variable_lengths, initialiser(shape.features), shape.page_size)}};
  }
};

}  // namespace

const Guide& guide() {
  static const AttentionGuide instance;
  return instance;
}

}  // namespace tilehound::attention
