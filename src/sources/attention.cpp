#include "sources/attention.hpp"

#include <algorithm>

#include "ops/attention/problem.hpp"
#include "sources/text.hpp"

namespace tilehound::sources {

bool add_attention_call(const AttentionCall& call, Collector& collector) {
  attention::Shape shape = call.shape;
  const std::string dtype = known_dtype(call.dtype).value_or(call.dtype);
  shape.kind = {dtype == "bf16" ? Dtype::kBf16 : Dtype::kF16,
                static_cast<int>(std::min<int64_t>(call.head_size, kMaxLength))};
  std::string obstacle = call.obstacle.empty() ? attention::unsupported(shape) : call.obstacle;
  if (!is_one_of(dtype, {"f16", "bf16"})) obstacle = formatted("{} attention is not supported", dtype);
  if (call.value_size != call.head_size) obstacle = "low-rank attention is not supported";
  if (obstacle.empty()) {
    collector.add(attention::make_problem(shape), 1, "", call.origin);
  } else {
    collector.add_unsupported({{{"op", "attention"},
                                {"batch", shape.batch},
                                {"heads", shape.heads},
                                {"kv_heads", shape.kv_heads},
                                {"q", shape.queries},
                                {"kv", shape.keys},
                                {"d", call.head_size},
                                {"dtype", dtype}},
                               1,
                               obstacle},
                              call.origin);
  }
  return obstacle.empty();
}

}  // namespace tilehound::sources
