#include "ops/attention/trial_checks.hpp"

#include <algorithm>

#include "base/error.hpp"
#include "ops/attention/trial.hpp"

namespace tilehound::attention {
namespace {

constexpr const char* kReferenceKernels = "check/attention.cuh";

// Each of the first four checks moves the operands by a step of its own, so that only the last two repeat
// addresses.
constexpr size_t kCheckOffset = 1024;

// What call_watched() watches, in its order.
constexpr std::array<const char*, 7> kWatchedSpans = {"wrote into or next to an input",
                                                      "wrote before the start of O",
                                                      "wrote past the end of O",
                                                      "wrote before the log-sum-exp",
                                                      "wrote past the end of the log-sum-exp",
                                                      "wrote before its scratch memory",
                                                      "wrote past its scratch memory"};

// [batch, token, head, element], as a projection leaves its result.
HeadStrides token_major(const HeadStrides& dense, int64_t heads, int64_t head_size) {
  return {.batch = dense.batch, .head = head_size, .token = heads * head_size};
}

// "2, 7, 130": the indices of the element at `offset`, from the largest stride to the smallest.
std::string place_of(i64 offset, const HeadStrides& strides, bool variable_lengths) {
  std::array<std::pair<i64, const char*>, 3> axes = {
      {{variable_lengths ? 0 : strides.batch, "sequence"}, {strides.head, "head"}, {strides.token, "token"}}};
  std::ranges::stable_sort(axes, std::greater{}, &std::pair<i64, const char*>::first);
  std::string place;
  for (const auto& [stride, name] : axes) {
    if (stride == 0) continue;
    place += formatted("{} {}, ", name, offset / stride);
    offset %= stride;
  }
  return formatted("{}element {}", place, offset);
}

// What the checks need of a Kernel, for a framework's function.
struct PlainCall {
  std::function<void(const AttentionParams&)> enqueue;

  void launch(const AttentionParams& call, CUstream /*stream*/) const { enqueue(call); }
  size_t scratch_bytes(const AttentionParams& /*call*/) const { return 0; }
};

}  // namespace

Checker::Checker(const Shape& shape, Workbench& workbench)
    : shape_(shape),
      workbench_(workbench),
      write_tables_(workbench.check_kernel(kReferenceKernels, "write_tables")),
      write_edges_(workbench.check_kernel(kReferenceKernels, "write_edges")),
      compare_edges_(workbench.check_kernel(kReferenceKernels, "compare_edges")),
      compare_with_reference_(workbench.check_kernel(kReferenceKernels, "compare_with_reference")) {
  const auto queries = static_cast<double>(shape.batch * shape.heads * shape.queries);
  const AttentionFeatures& features = shape.features;
  const int64_t width = features.paged ? ceil_div<int64_t>(shape.keys, shape.page_size) : 0;
  const auto keys =
      static_cast<double>(shape.batch * shape.kv_heads * std::max(shape.keys, width * shape.page_size));
  const double query_bytes = queries * shape.kind.head_size * size_of(shape.kind.type);
  const double key_bytes = keys * shape.kind.head_size * size_of(cache_type(shape.kind, features));
  const auto table = [](bool used, int64_t entries) { return used ? 4 * static_cast<double>(entries) : 0; };
  const std::array<double, kOperands> bytes = {
      query_bytes,
      key_bytes,
      key_bytes,
      table(shape.variable_lengths, shape.batch + 1),
      table(shape.variable_lengths && !features.paged, shape.batch + 1),
      table(features.sinks, shape.heads),
      table(features.key_ranges, 2 * shape.batch),
      table(features.paged, shape.batch),
      table(features.paged, shape.batch * width),
      table(features.paged, 2),
      query_bytes,
      queries * sizeof(float)};
  // Once the arena has taken this size, every count is small enough to be an integer.
  workbench.arena(2 * (query_bytes + key_bytes));
  size_t offset = 0;
  for (int i = 0; i < kOperands; ++i) {
    regions_[i] = {offset, static_cast<size_t>(bytes[i])};
    offset = regions_[i].end();
  }
  reserve(1);
}

void Checker::reserve(int sets) {
  first_set_ = workbench_.arena(static_cast<double>(sets * set_bytes() + 4 * kCheckOffset));
}

AttentionParams Checker::call_on(std::byte* set) const {
  const auto address = [&](Operand operand) -> void* {
    return regions_[operand].bytes > 0 ? set + regions_[operand].data() : nullptr;
  };
  AttentionParams call = dense_call(shape_);
  call.query_starts = static_cast<int*>(address(kQueryStarts));
  call.key_starts = static_cast<int*>(address(kKeyStarts));
  call.sinks = address(kSinks);
  call.key_ranges = static_cast<int*>(address(kKeyRanges));
  call.cache.lengths = static_cast<int*>(address(kKeyLengths));
  call.cache.table = static_cast<int*>(address(kBlockTable));
  call.q = address(kQ);
  call.k = address(kK);
  call.v = address(kV);
  call.o = address(kO);
  call.lse = static_cast<float*>(address(kLogSumExp));
  call.scratch = reinterpret_cast<float*>(workbench_.workspace());
  return call;
}

AttentionParams Checker::timed_call(int set) const {
  AttentionParams call = call_on(first_set_ + set * set_bytes());
  call.lse = nullptr;
  return call;
}

void Checker::fill_normal(std::byte* first_set, int sets) {
  for (const Operand input : {kQ, kK, kV}) {
    const Dtype type = input == kQ ? shape_.kind.type : cache_type(shape_.kind, shape_.features);
    workbench_.fill_normal({.first = first_set + regions_[input].data(),
                            .elements = regions_[input].bytes / size_of(type),
                            .copies = static_cast<u64>(sets),
                            .copy_stride = set_bytes(),
                            .type = type,
                            .seed = workbench_.next_seed()});
  }
}

void Checker::fill_operands(int sets) {
  reserve(sets);
  fill_normal(first_set_, sets);
  for (int set = 0; set < sets && (shape_.variable_lengths || shape_.features != AttentionFeatures{});
       ++set) {
    gpu::launch(write_tables_, 1, check::kThreads, workbench_.stream(),
                check::AttentionCase{shape_.kind, timed_call(set)});
  }
}

check::AttentionCase Checker::new_case(std::byte* set) {
  return {
      shape_.kind, call_on(set), {.ragged = true, .seed = workbench_.next_seed()}, workbench_.next_seed()};
}

std::string Checker::run(Check check, const Kernel& kernel) {
  reserve(1);
  if (check == Check::kCancellation) {
    // Logits in the hundreds, which overflow a naive softmax and keep raising a running one's maximum.
    std::byte* set = first_set_ + 3 * kCheckOffset;
    check::AttentionCase test = new_case(set);
    AttentionParams& call = test.call;
    call.scale *= 40;
    call.sink_type = shape_.kind.type;
    call.q_strides = call.o_strides = token_major(call.q_strides, shape_.heads, shape_.kind.head_size);
    call.v_strides = token_major(call.v_strides, shape_.kv_heads, shape_.kind.head_size);
    if (shape_.features.paged) {  // [page, head, slot, element]
      call.v_strides.token = shape_.kind.head_size;
      call.v_strides.head = call.v_strides.token * shape_.page_size;
      call.cache.value_scale = 0.3F;
      call.cache.key_factor = reinterpret_cast<float*>(set + regions_[kCacheFactors].data());
      call.cache.value_factor = call.cache.key_factor + 1;
    }
    return check_random(set, test, kernel);
  }
  if (check == Check::kRandom || shape_.keys > check::kMaxEdgeKeys) {
    std::byte* set = first_set_ + (check == Check::kRandom ? 2 * kCheckOffset : 0);
    check::AttentionCase test = new_case(set);
    test.call.softcap = std::min(test.call.softcap, 2.0F);  // Low enough to bend normal logits.
    return check_random(set, test, kernel);
  }
  if (check == Check::kExact)
    return check_edges(first_set_ + kCheckOffset, edge_case(first_set_ + kCheckOffset), kernel);
  if (check == Check::kExtremes) {
    // Logits of 10^8 and more, and fewer queries, which under a causal mask leave the last keys unseen.
    std::byte* set = first_set_ + 4 * kCheckOffset;
    check::AttentionCase test = edge_case(set);
    test.call.scale *= 0x1p24F;
    test.call.queries -= test.call.queries / 3;
    std::string fault = check_edges(set, test, kernel);
    if (!fault.empty() || !(shape_.features.softcap || shape_.features.sinks)) return fault;
    // The edges have no cap and no sinks. Here nearly every logit is at the cap, and sinks are far from them.
    test = new_case(set);
    test.call.scale *= 1024;
    test.sinks = check::Sinks::kExtreme;
    return check_random(set, test, kernel);
  }
  if (check == Check::kLateWriter) return check_late_writer(kernel);

  // The first call gives the kernel something to remember, and the second is checked.
  const check::AttentionCase earlier = edge_case(first_set_);
  write_edges(earlier);
  kernel.launch(earlier.call, workbench_.stream());
  return check_edges(first_set_, edge_case(first_set_), kernel);
}

std::string Checker::run_plain(Check check, const std::function<void(const AttentionParams&)>& enqueue) {
  reserve(1);
  std::byte* set = first_set_ + (check == Check::kNewValues ? 0 : kCheckOffset);
  check::AttentionCase test = new_case(set);
  test.call.lse = nullptr;
  return check_random(set, test, PlainCall{enqueue});
}

check::AttentionCase Checker::edge_case(std::byte* set) {
  check::AttentionCase test = new_case(set);
  test.call.scale = check::kEdgeScale;
  test.call.softcap = 0;
  test.sinks = check::Sinks::kAbsent;
  // The calls that are timed have none, so some checks must have none.
  if (set == first_set_) test.call.lse = nullptr;
  return test;
}

void Checker::write_edges(const check::AttentionCase& test) const {
  gpu::launch(write_edges_, workbench_.blocks_for(static_cast<double>(set_bytes()) / 64), check::kThreads,
              workbench_.stream(), test, false);
}

std::string Checker::compare_edges(const check::AttentionCase& test, check::Findings* findings) const {
  gpu::launch(compare_edges_, workbench_.blocks_for(static_cast<double>(regions_[kO].bytes) / 16),
              check::kThreads, workbench_.stream(), test, findings);
  return describe_findings(test.call);
}

std::string Checker::check_edges(std::byte* set, const check::AttentionCase& test, const Kernel& kernel) {
  check::Findings* findings = workbench_.clear_findings();
  poison(set, kernel.scratch_bytes(test.call));
  write_edges(test);
  call_watched(set, test.call, kernel, findings);
  return compare_edges(test, findings);
}

std::string Checker::check_late_writer(const Kernel& kernel) {
  const check::AttentionCase test = edge_case(first_set_);
  check::Findings* findings = workbench_.clear_findings();
  poison(first_set_, kernel.scratch_bytes(test.call));
  // The writer leaves most SMs empty: a block that needs a whole SM could not start early otherwise.
  const unsigned writers = std::max(workbench_.device().sms / 4, 1);
  workbench_.enqueue_at_once([&] {
    gpu::launch(write_edges_, writers, 1024, workbench_.stream(), test, true);
    kernel.launch(test.call, workbench_.stream());
  });
  return compare_edges(test, findings);
}

template <class Examinee>
std::string Checker::check_random(std::byte* set, const check::AttentionCase& test, const Examinee& kernel) {
  check::Findings* findings = workbench_.clear_findings();
  poison(set, kernel.scratch_bytes(test.call));
  fill_normal(set, 1);
  gpu::launch(write_tables_, 1, check::kThreads, workbench_.stream(), test);
  call_watched(set, test.call, kernel, findings);

  // Rows are sampled, so that the reference takes milliseconds. The check of edges sees every row.
  // A plain call does not get that check, so all of its rows are compared here.
  constexpr int64_t kPairs = 1 << 23;
  constexpr int64_t kLeastRows = 256;
  constexpr int64_t kMostRows = 1 << 16;
  const int64_t rows = shape_.batch * shape_.heads * shape_.queries;
  const int64_t stride = std::is_same_v<Examinee, PlainCall>
                             ? 1
                             : ceil_div(rows, std::clamp(kPairs / shape_.keys, kLeastRows, kMostRows));
  gpu::launch(compare_with_reference_,
              workbench_.blocks_for(static_cast<double>(ceil_div(rows, stride) * check::kThreads)),
              check::kThreads, workbench_.stream(), test, static_cast<u64>(stride), findings);
  return describe_findings(test.call);
}

// The inputs' guard bands become NaN too, which exposes a kernel that reads past an edge and multiplies by 0.
void Checker::poison(std::byte* set, size_t scratch_bytes) const {
  workbench_.poison(set, set_bytes());
  workbench_.poison(workbench_.workspace() - kGuardBytes, scratch_bytes + 2 * kGuardBytes);
}

template <class Examinee>
void Checker::call_watched(std::byte* set, const AttentionParams& call, const Examinee& kernel,
                           check::Findings* findings) const {
  const auto before = [&](Operand output) { return check::Span{set + regions_[output].begin, kGuardBytes}; };
  const auto after = [&](Operand output) {
    return check::Span{set + regions_[output].data() + regions_[output].bytes, kGuardBytes};
  };
  const std::byte* scratch = workbench_.workspace();
  const check::Spans spans = {{{set, regions_[kO].begin},
                               before(kO),
                               after(kO),
                               before(kLogSumExp),
                               after(kLogSumExp),
                               {scratch - kGuardBytes, kGuardBytes},
                               {scratch + kernel.scratch_bytes(call), kGuardBytes}}};
  workbench_.add_checksums(spans, findings->checksums_before);
  kernel.launch(call, workbench_.stream());
  workbench_.add_checksums(spans, findings->checksums_after);
}

std::string Checker::describe_findings(const AttentionParams& call) const {
  const check::Findings findings = workbench_.read_findings();
  for (size_t i = 0; i < kWatchedSpans.size(); ++i) {
    if (findings.checksums_before[i] != findings.checksums_after[i])
      return formatted("it {}", kWatchedSpans[i]);
  }
  if (findings.wrong == 0) return "";

  const bool is_log = (findings.index & check::kLogSumExpBit) != 0;
  const std::string place = place_of(static_cast<i64>(findings.index & ~check::kLogSumExpBit),
                                     is_log ? call.lse_strides : call.o_strides, shape_.variable_lengths);
  const std::string fault = findings.unwritten
                                ? "was not written"
                                : formatted("is {:.9g} instead of {:.9g} +- {:.3g}", findings.found,
                                            findings.expected, findings.tolerance);
  return formatted("{}[{}] {}; wrong elements: {}", is_log ? "the log-sum-exp" : "O", place, fault,
                   findings.wrong);
}

const char* check_file() { return kReferenceKernels; }

}  // namespace tilehound::attention
