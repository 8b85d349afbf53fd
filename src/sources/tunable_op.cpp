// The files of PyTorch's TunableOp, tuned or untuned: an operator and its parameters, then perhaps results.
//   GemmStridedBatchedTunableOp_BFloat16_TN,tn_200_200_128_B_8_ld_3072_3072_200
#include <algorithm>

#include "sources/importers.hpp"
#include "sources/text.hpp"

namespace tilehound::sources {
namespace {

constexpr std::string_view kOperatorMark = "tunableop_";

bool names_operator(std::string_view cell) {
  return contains(cell, kOperatorMark) && !cell.starts_with(kOperatorMark);
}

bool names_parameters(std::string_view cell) {
  return cell.size() > 3 && cell[2] == '_' && is_digit(cell[3]);
}

std::string_view first_cell(const std::vector<std::string_view>& cells, bool (*matches)(std::string_view)) {
  const auto place = std::ranges::find_if(cells, matches);
  return place == cells.end() ? "" : *place;
}

// "bfloat16_tn", or for scaled products "float8_e4m3fn_float8_e5m2_bfloat16_tn".
void set_operator_types(Product& product, std::string_view suffix) {
  std::vector<std::string_view> types = words(suffix, "_");
  if (!types.empty()) types.pop_back();
  std::erase(types, "float8");
  if (types.empty())
    fail(Cause::kBadInput, "the operator names no type; expected GemmTunableOp_Half_TN or its like");
  set_recorded_types(product, types[types.size() > 1 ? 1 : 0], types.front(), types.back());
}

Product tunable_product(std::string_view name, std::string_view parameters) {
  const size_t mark = name.find(kOperatorMark);
  const std::string_view kind = name.substr(0, mark);
  if (mark == kNowhere || !is_one_of(kind, {"gemm", "gemmandbias", "gemmstridedbatched", "scaledgemm"})) {
    fail(Cause::kBadInput, "the operator is {}; expected GemmTunableOp_Half_TN or its like", in_quotes(name));
  }
  const bool batched = kind == "gemmstridedbatched";
  const std::vector<std::string_view> parts = split(parameters, '_');
  const auto size = [&](size_t at) {
    const std::optional<int64_t> value = at < parts.size() ? plain_number(parts[at]) : std::nullopt;
    if (!value || !is_one_of(parts[0], {"tn", "nn", "nt", "tt"}) || (at == 5 && parts[4] != "b")) {
      fail(Cause::kBadInput, "the parameters are {}; expected tn_M_N_K{} or its like", in_quotes(parameters),
           batched ? "_B_COUNT" : "");
    }
    return *value;
  };
  Product product =
      blas_product(size(1), size(2), size(3), parameters.starts_with('t'), parameters.find('t', 1) == 1);
  if (batched) product.batch = size(5);
  // Beta is not recorded, so without a bias the epilogue stays open.
  if (kind == "gemmandbias" || (contains(parameters, "_bias_") && !parameters.ends_with("_none"))) {
    product.epilogue = "bias";
  }
  set_operator_types(product, name.substr(mark + kOperatorMark.size()));
  // Other scales are not told apart, so they stay open.
  if (is_fp8_name(product.dtype) && contains(parameters, "_rw_1")) product.scales = "row";
  return product;
}

}  // namespace

bool is_tunable_op(std::string_view head) {
  const std::string start = lowercase(head.substr(0, 1 << 16));
  return contains(start, kOperatorMark) || contains(start, "pt_version");
}

void read_tunable_op(Input& input, Collector& collector) {
  for (int64_t number = input.line(); const auto raw = input.next_line(); number = input.line()) {
    const std::string line = lowercase(plain_punctuation(*raw));
    if (trimmed(line).starts_with('#')) continue;
    const std::vector<std::string_view> cells = words(line, ",;|\t \"'");
    const std::string_view name = first_cell(cells, names_operator);
    const std::string_view parameters = first_cell(cells, names_parameters);
    if (!name.empty() || !parameters.empty()) {
      collector.attempt(number, [&] { collector.add(tunable_product(name, parameters)); });
    } else if (!cells.empty() && !contains(line, "validator")) {
      collector.warn(formatted("line {} is not an operator, and is skipped: {}", number, in_quotes(*raw)));
    }
  }
  if (!collector.found_anything())
    fail(Cause::kBadInput, "this TunableOp file lists no GEMM; record a longer run");
  collector.warn("TunableOp records no call counts and no beta, so each row counts as one call without C");
}

}  // namespace tilehound::sources
