// What cuBLAS writes under CUBLAS_LOGINFO_DBG=1: a line for the function, one for each argument, then the
// time.
//   I! cuBLAS (v13.1.0) function cublasStatus_t cublasGemmEx(cublasHandle_t, ...) called:
//   i!  m: type=int; val=200
//   i! Time: ...
#include <map>

#include "sources/importers.hpp"
#include "sources/text.hpp"

namespace tilehound::sources {
namespace {

constexpr std::string_view kCallMark = "I! cuBLAS (v";

struct LoggedCall {
  std::string function;  // In lower case, without "cublas".
  int64_t line = 0;
  std::map<std::string, std::string, std::less<>> arguments;
  bool garbled = false;  // An argument came twice, so two calls are interleaved.

  // Without an enumerator's number: "CUBLAS_OP_T(1)" is "CUBLAS_OP_T".
  std::string_view value(std::string_view name, std::string_view otherwise = {}) const {
    const auto place = arguments.find(name);
    if (place == arguments.end()) return otherwise;
    return std::string_view(place->second).substr(0, place->second.find('('));
  }
};

// Nothing unless the function is a matrix product.
std::optional<LoggedCall> begin_logged_call(std::string_view line, int64_t number) {
  const std::string function = lowercase(between(line, "_t cublas", '(').value_or(""));
  if (!contains(function, "gemm")) return {};
  return LoggedCall{.function = function, .line = number};
}

void add_logged_argument(LoggedCall& call, std::string_view line) {
  const std::string_view name = between(line, "i!  ", ':').value_or("");
  const size_t value = line.find("val=");
  if (value != kNowhere && is_one_of(name, {"transa", "transb", "m", "n", "k", "Atype", "Btype", "Ctype",
                                            "computeType", "batchCount"})) {
    call.garbled |= !call.arguments.emplace(name, trimmed(line.substr(value + 4))).second;
  }
}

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

std::optional<Product> logged_product(const LoggedCall& call) {
  const bool batched = contains(call.function, "batched");
  const std::optional<int64_t> m = plain_number(call.value("m"));
  const std::optional<int64_t> n = plain_number(call.value("n"));
  const std::optional<int64_t> k = plain_number(call.value("k"));
  const std::optional<int64_t> batch = plain_number(call.value("batchCount", batched ? "" : "1"));
  const std::string_view transa = call.value("transa");
  const std::string_view transb = call.value("transb");
  if (call.garbled || !m || !n || !k || !batch || transa.empty() || transb.empty()) return {};

  Product product = blas_product(*m, *n, *k, transa != "CUBLAS_OP_N", transb != "CUBLAS_OP_N");
  product.batch = *batch;
  const std::string_view type = type_by_letter(call.function.front());
  set_recorded_types(product, call.value("Btype", type), call.value("Atype", type),
                     call.value("Ctype", type));
  set_recorded_compute(product, call.value("computeType"));
  if (batched && !contains(call.function, "strided")) {
    product.obstacle = "batches given as arrays of pointers are not supported";
  }
  return product;
}

}  // namespace

bool is_cublas_log(std::string_view head) { return contains(head, kCallMark); }

void read_cublas_log(Input& input, Collector& collector) {
  SkippedCalls skipped;
  std::optional<LoggedCall> call;
  std::string plain;
  for (int64_t number = input.line(); auto line = input.next_line(); number = input.line()) {
    if (contains(*line, "\u00a0")) line = plain = plain_punctuation(*line);  // Copied from a web page.
    if (contains(*line, kCallMark)) {
      if (call) skipped.note(call->line);
      call = begin_logged_call(*line, number);
    } else if (call && !contains(*line, "i! Time:")) {
      add_logged_argument(*call, *line);
    } else if (call) {
      if (contains(call->function, "grouped")) {
        collector.warn("grouped calls are skipped, since the log does not hold their sizes");
      } else if (const std::optional<Product> product = logged_product(*call)) {
        collector.attempt(call->line, [&] { collector.add(*product); });
      } else {
        skipped.note(call->line);
      }
      call.reset();
    }
  }
  if (call) skipped.note(call->line);
  skipped.report(collector);
  if (!collector.found_anything()) {
    fail(Cause::kBadInput,
         "this cuBLAS log has no whole GEMM call; CUBLASLT_LOG_LEVEL=2 records more of them");
  }
  collector.warn(
      "a cuBLAS log lacks beta and every call with a fused bias; CUBLASLT_LOG_LEVEL=2 records both");
}

}  // namespace tilehound::sources
