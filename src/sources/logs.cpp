// A file with the log of cuBLAS, of cuBLASLt, or of both, one after the other or interleaved.
#include "sources/logs.hpp"

#include <algorithm>
#include <unordered_map>

#include "sources/importers.hpp"
#include "sources/text.hpp"

namespace tilehound::sources {
namespace {

// Lines of one kind, which make one warning together.
struct Tally {
  int64_t count = 0;
  int64_t first_line = 0;

  void note(int64_t line) {
    if (count++ == 0) first_line = line;
  }
};

class LogReader {
 public:
  explicit LogReader(Collector& collector) : collector_(collector) {}

  void take(std::string_view line, int64_t number) {
    if (is_cublas_lt_line(line)) {
      has_lt_lines_ = true;
      for (const LoggedCall& call : cublas_lt_calls(line, number)) add_lt_call(call);
      return;
    }
    hold_cublas_call(cublas_.take(line, number));
    if (contains(line, "i!") || begins_cublas_call(line)) return;
    if (is_table(line) || is_tunable_op(line) || contains(line, "\"aten::")) foreign_.note(number);
  }

  void finish() {
    hold_cublas_call(cublas_.finish());
    bool lacks_beta = false;
    for (LoggedCall& call : held_) {
      int64_t& in_lt_log = lt_calls_[key_of(*call.product)];
      const int64_t in_both = std::min(in_lt_log, call.product->calls);
      in_lt_log -= in_both;
      call.product->calls -= in_both;
      if (call.product->calls == 0) continue;
      collector_.attempt(call.line, [&] { collector_.add(*call.product); });
      lacks_beta = true;
    }
    report(incomplete_, "incomplete calls skipped", "");
    report(foreign_, "lines that look like another source",
           "; to read them, put them in a file of their own");
    if (!collector_.found_anything()) {
      fail(Cause::kBadInput, "this {} log has no whole GEMM call; record it with CUBLASLT_LOG_LEVEL=2",
           has_lt_lines_ ? "cuBLASLt" : "cuBLAS");
    }
    if (lacks_beta) {
      collector_.warn(
          "a cuBLAS log lacks beta and every call with a fused bias; CUBLASLT_LOG_LEVEL=2 records both");
    }
  }

 private:
  // What both logs say of a call. Only one of them may show TF32.
  static std::string key_of(const Product& product) {
    return formatted("{} {} {} {} {} {} {}", *product.m, product.n, product.k, product.batch, product.layout,
                     product.dtype == "tf32" ? "f32" : product.dtype, product.out_dtype);
  }

  void add_lt_call(const LoggedCall& call) {
    if (!call.product) return incomplete_.note(call.line);
    collector_.attempt(call.line, [&] { collector_.add(*call.product); });
    if (is_one_of(call.product->epilogue, {"none", "beta"})) ++lt_calls_[key_of(*call.product)];
  }

  // cuBLAS passes its calls on to cuBLASLt, whose record says more. So they wait for the end of the file, and
  // count only as far as cuBLASLt has not logged them.
  void hold_cublas_call(const std::optional<LoggedCall>& call) {
    if (!call) return;
    if (call->grouped)
      return collector_.warn("grouped calls are skipped, since the log does not hold their sizes");
    if (!call->product) return incomplete_.note(call->line);
    const std::string key = key_of(*call->product) + call->product->dtype + call->product->obstacle;
    const auto [place, is_new] = held_index_.try_emplace(key, held_.size());
    if (is_new) return held_.push_back(*call);
    ++held_[place->second].product->calls;
  }

  void report(const Tally& lines, std::string_view what, std::string_view advice) {
    if (lines.count == 0) return;
    collector_.warn(formatted("{}: {}, the first on line {}{}", what, lines.count, lines.first_line, advice));
  }

  Collector& collector_;
  CublasCalls cublas_;
  std::vector<LoggedCall> held_;
  std::unordered_map<std::string, size_t> held_index_;
  std::unordered_map<std::string, int64_t> lt_calls_;  // Those that cuBLAS may have passed on.
  Tally incomplete_;
  Tally foreign_;
  bool has_lt_lines_ = false;
};

}  // namespace

bool is_log(std::string_view head) { return begins_cublas_call(head) || is_cublas_lt_line(head); }

void read_log(Input& input, Collector& collector) {
  LogReader reader(collector);
  for (int64_t number = input.line(); const auto line = input.next_line(); number = input.line()) {
    // Text that is copied from a web page has no-break spaces.
    contains(*line, "\u00a0") ? reader.take(plain_punctuation(*line), number) : reader.take(*line, number);
  }
  reader.finish();
}

}  // namespace tilehound::sources
