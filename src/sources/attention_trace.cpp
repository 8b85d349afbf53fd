// PyTorch's attention operators, as a trace has them.
#include <nlohmann/json.hpp>

#include "sources/attention.hpp"
#include "sources/text.hpp"
#include "sources/trace_operators.hpp"

namespace tilehound::sources {
namespace {

// Inputs 0, 1 and 2 are Q, K and V. The first operator calls one of the others, or else plain products.
struct AttentionOperator {
  std::string_view name;
  size_t mask;     // 0 for none.
  size_t dropout;  // is_causal follows it.
  bool bottom_right = false;
};

constexpr AttentionOperator kAttentionOperators[] = {{"scaled_dot_product_attention", 3, 4},
                                                     {"_scaled_dot_product_flash_attention", 0, 3, true},
                                                     {"_scaled_dot_product_flash_attention_for_cpu", 5, 3},
                                                     {"_scaled_dot_product_efficient_attention", 3, 5},
                                                     {"_scaled_dot_product_cudnn_attention", 3, 5}};

}  // namespace

bool is_other_operator(std::string_view name) { return operator_named(kAttentionOperators, name) != nullptr; }

OtherCall read_other_operator(std::string_view name, const Json& arguments) {
  const AttentionOperator& function = *operator_named(kAttentionOperators, name);
  const auto input = [&](size_t index) { return traced_input(arguments, index); };
  const TracedInput q = input(0);
  const TracedInput k = input(1);
  const TracedInput v = input(2);
  if (std::min({q.sizes.size(), k.sizes.size(), v.sizes.size()}) < 2) return {};
  const auto heads = [](const TracedInput& tensor) {
    return tensor.sizes.size() > 2 ? tensor.sizes.rbegin()[2] : 1;
  };
  const std::string causal = input(function.dropout + 1).value;
  AttentionCall call{{1,
                      heads(q),
                      heads(k),
                      q.rows(),
                      k.rows(),
                      {},
                      attention::make_mask(causal == "True", 0, function.bottom_right)},
                     q.columns(),
                     v.columns(),
                     q.type};
  constexpr int64_t kTooMany = int64_t{1} << 31;
  for (size_t at = 0; at + 3 < q.sizes.size(); ++at)
    call.shape.batch = std::min(call.shape.batch * std::min(q.sizes[at], kTooMany), kTooMany);
  if (causal.empty()) call.obstacle = "the trace does not say whether it is causal";
  if (input(function.dropout).value.find_first_of("123456789") != kNowhere)
    call.obstacle = "dropout is not supported";
  if (function.mask > 0 && !input(function.mask).sizes.empty())
    call.obstacle = "a mask that is a tensor is not supported";
  return [call](Collector& collector) { add_attention_call(call, collector); };
}

}  // namespace tilehound::sources
