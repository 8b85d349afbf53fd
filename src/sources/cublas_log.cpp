// What cuBLAS writes under CUBLAS_LOGINFO_DBG=1: a line for the function, one for each argument, then the
// time.
//   I! cuBLAS (v13.1.0) function cublasStatus_t cublasGemmEx(cublasHandle_t, ...) called:
//   i!  m: type=int; val=200
//   i! Time: ...
//   i!Process=754; Thread=1396; GPU=0; ...; MathMode=CUBLAS_DEFAULT_MATH
#include <utility>

#include "sources/logs.hpp"
#include "sources/text.hpp"

namespace tilehound::sources {
namespace {

constexpr std::string_view kCallMark = "I! cuBLAS (v";

// The functions without type arguments have the type in their first letter.
std::string_view type_by_letter(char letter) {
  switch (letter) {
    case 'h':
      return "f16";
    case 's':
      return "f32";
    case 'd':
      return "f64";
    case 'c':
    case 'z':
      return "complex";
    default:
      return "";
  }
}

}  // namespace

bool begins_cublas_call(std::string_view line) { return contains(line, kCallMark); }

std::optional<LoggedCall> CublasCalls::take(std::string_view line, int64_t number) {
  if (begins_cublas_call(line)) {
    std::optional<LoggedCall> last = finish();
    std::string function = lowercase(between(line, "_t cublas", '(').value_or(""));
    if (contains(function, "gemm")) open_ = {.function = std::move(function), .line = number};
    return last;
  }
  if (!open_) return {};
  if (open_->timed) {
    if (const size_t mode = line.find("MathMode="); mode != kNowhere) open_->math_mode = line.substr(mode);
    return finish();
  }
  open_->timed = contains(line, "i! Time:");
  const std::string_view name = between(line, "i!  ", ':').value_or("");
  const size_t value = line.find("val=");
  if (value != kNowhere && is_one_of(name, {"transa", "transb", "m", "n", "k", "Atype", "Btype", "Ctype",
                                            "computeType", "batchCount"})) {
    const std::string_view text = trimmed(line.substr(value + 4));
    // Without an enumerator's number: "CUBLAS_OP_T(1)" is "CUBLAS_OP_T".
    open_->garbled |= !open_->arguments.emplace(name, text.substr(0, text.find('('))).second;
  }
  return {};
}

std::optional<LoggedCall> CublasCalls::finish() {
  const std::optional<Call> call = std::exchange(open_, std::nullopt);
  if (!call) return {};
  return LoggedCall{call->line, call->product(), contains(call->function, "grouped")};
}

std::optional<Product> CublasCalls::Call::product() const {
  const auto value = [&](std::string_view name, std::string_view otherwise = {}) {
    const auto place = arguments.find(name);
    return place == arguments.end() ? otherwise : std::string_view(place->second);
  };
  const bool batched = contains(function, "batched");
  const std::optional<int64_t> m = plain_number(value("m"));
  const std::optional<int64_t> n = plain_number(value("n"));
  const std::optional<int64_t> k = plain_number(value("k"));
  const std::optional<int64_t> batch = plain_number(value("batchCount", batched ? "" : "1"));
  const std::string_view transa = value("transa");
  const std::string_view transb = value("transb");
  if (!timed || garbled || !m || !n || !k || !batch || transa.empty() || transb.empty()) return {};

  Product product = blas_product(*m, *n, *k, transa != "CUBLAS_OP_N", transb != "CUBLAS_OP_N");
  product.batch = *batch;
  const std::string_view type = type_by_letter(function.front());
  set_recorded_types(product, value("Btype", type), value("Atype", type), value("Ctype", type));
  set_recorded_compute(product, value("computeType"));
  if (!contains(value("computeType"), "PEDANTIC")) set_recorded_compute(product, math_mode);
  if (batched && !contains(function, "strided")) {
    product.obstacle = "batches given as arrays of pointers are not supported";
  }
  return product;
}

}  // namespace tilehound::sources
