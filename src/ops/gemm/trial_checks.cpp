#include "ops/gemm/trial_checks.hpp"

#include <algorithm>
#include <cmath>

#include "base/error.hpp"
#include "ops/gemm/groups.hpp"
#include "ops/gemm/trial.hpp"

namespace tilehound::gemm {
namespace {

// Whether the spikes of the cancellation check need whole blocks of K to themselves.
bool has_block_spikes(const GemmKind& kind) {
  return is_fp8(kind.in) || (kind.is_packed() && kind.format != packed::Format::kLossless);
}

// The arena starts with the table of dot products and the true ends of groups. Operand sets follow them.
constexpr size_t kDotProducts = size_t{check::IntegerInputs::kVectors} * check::IntegerInputs::kVectors;
constexpr size_t kDotTableBytes = kDotProducts * sizeof(int);
constexpr size_t kPrivateBytes = kDotTableBytes + kGuardBytes;
static_assert(kMaxGroups * sizeof(int) <= kGuardBytes);

// Up to this K, the exact checks' sums fit the 14 bits of FP8's fast accumulation.
constexpr int64_t kLongestExactFastSum = 32768;

// Each of the first four checks moves the operands by a step of its own. Only the last two then repeat
// addresses, so they are the ones to catch, and name, a kernel that remembers them.
constexpr size_t kAddressStep = 1024;
constexpr size_t kAddressSteps = 4;

// What call_watched() watches, in its order.
constexpr std::array<const char*, check::kMaxSpans> kTrespasses = {
    "wrote into or next to its input A", "wrote into or next to its input B",
    "wrote into or next to its input C", "wrote into or next to its input bias, scales or groups",
    "wrote before the start of D",       "wrote past the end of D",
    "wrote before its scratch memory",   "wrote past its scratch memory"};

}  // namespace

// Sums spread as sqrt(K). Rounding errors add up as a random walk, which the constant covers. Tensor cores
// truncate instead, so each of their steps loses about 2^-24 of the partial sum, always towards zero: that is
// the part that is linear in K.
double accumulation_bound(int64_t k) {
  const auto length = static_cast<double>(k);
  return 0x1p-24 * std::sqrt(length) * (256 + length / 2);
}

double accumulation_bound(const GemmKind& kind, int64_t k) {
  const auto length = static_cast<double>(k);
  // CUDA cores round to nearest, so all of their error is a random walk. Inputs cut to TF32 exceed this at
  // any K.
  if (kind.in == Dtype::kF32)
    return std::min(accumulation_bound(k), 0x1p-24 * std::sqrt(length) * (256 + 12 * std::sqrt(length)));
  if (size_of(kind.in) == 2) return accumulation_bound(k);
  // TF32 loses 2^-9 of a product at most. FP8's tensor cores cut each product to 2^-13 of the partial sum,
  // which with fast accumulation grows as sqrt(K).
  return accumulation_bound(k) + 0x1p-7 * (std::sqrt(length) + 8) + (kind.fast_sums ? 0x1p-9 * length : 0);
}

check::Sample reference_sample(const Shape& shape) {
  constexpr double kTile = check::Sample::kTile;
  const auto m = static_cast<double>(shape.m);
  const auto n = static_cast<double>(shape.kind.output_columns(shape.n));
  const double elements =
      std::max(0x1p34 / static_cast<double>(shape.k) / static_cast<double>(shape.batch), kTile * kTile);
  if (m * n <= elements) return {static_cast<int>(m), static_cast<int>(n)};
  // Rows and columns are thinned alike, but neither to less than a tile, which would save nothing.
  const double rows = std::min(m, std::clamp(std::sqrt(elements * m / n), kTile, elements / kTile));
  return {static_cast<int>(rows), static_cast<int>(std::min(n, elements / std::floor(rows)))};
}

float exact_alpha(int64_t k, double limit) {
  // Eight standard deviations of the widest sums.
  const double largest_sum = 8 * 9 * std::sqrt(static_cast<double>(k));
  float alpha = 1.5F;
  while (alpha * largest_sum > limit) alpha /= 2;
  return alpha;
}

Checker::Checker(const Shape& shape, Workbench& workbench)
    : shape_(shape),
      workbench_(workbench),
      layout_(shape, workbench),
      write_(workbench.check_kernel(check_file(shape), "write_integers")),
      write_late_(workbench.check_kernel(check_file(shape), "write_integers_late")),
      tabulate_(workbench.check_kernel(check_file(shape), "tabulate_dot_products")),
      compare_exactly_(workbench.check_kernel(check_file(shape), "compare_exactly")),
      compare_closely_(workbench.check_kernel(check_file(shape), "compare_closely")),
      compare_with_reference_(workbench.check_kernel(check_file(shape), "compare_with_reference")),
      require_finite_(workbench.check_kernel(check_file(shape), "require_finite")) {
  reserve(1);
}

std::byte* Checker::reserve(int sets) {
  const size_t bytes = kPrivateBytes + sets * layout_.bytes() + kAddressSteps * kAddressStep;
  return workbench_.arena(static_cast<double>(bytes)) + kPrivateBytes;
}

std::string Checker::run(Check check, const Examinee& examinee) {
  std::byte* set = reserve(1);
  switch (check) {
    case Check::kExact:
      return check_integers(/*spikes=*/false, set + kAddressStep, exact_gemm(set + kAddressStep, examinee),
                            examinee);
    case Check::kRandom:
      return check_random(set + 2 * kAddressStep, examinee);
    case Check::kCancellation:
      // Narrow MXFP4 has no scale that is large enough for a spike.
      if (shape_.kind.format == packed::Format::kMxfp4) return "";
      // A single product has nothing to cancel against, and fast accumulation does not promise to.
      if (shape_.k < (has_block_spikes(shape_.kind) ? 3 * kScaleBlock : 2) || shape_.kind.fast_sums)
        return "";
      return check_integers(/*spikes=*/true, set + 3 * kAddressStep,
                            exact_gemm(set + 3 * kAddressStep, examinee), examinee);
    case Check::kExtremes:
      return shape_.kind.formula.empty() ? check_siblings(set + 4 * kAddressStep, examinee)
                                         : check_extremes(set + 4 * kAddressStep, examinee);
    case Check::kNewValues:
      return check_new_values(set, examinee);
    case Check::kLateWriter:
      return check_late_writer(set, examinee);
  }
  fail(Cause::kInternal, "unknown check {}", static_cast<int>(check));
}

// Sums that reach far into an activation's tails, and a gated pair's halves in the other order.
std::string Checker::check_extremes(std::byte* set, const Examinee& examinee) {
  check::DenseGemm gemm = exact_gemm(set, examinee);
  gemm.alpha *= 4;
  gemm.halves_exchanged = examinee.separate_halves;
  const auto enqueue = [&](GemmParams call) {
    if (gemm.halves_exchanged) {
      const i64 half = call.n / 2;
      const i64 in_b = half_of_b(shape_.kind, call);
      call.b = static_cast<const std::byte*>(call.b) + in_b * b_unit(shape_.kind);
      call.up_shift = -2 * in_b;
      if (shape_.kind.bias)
        call.bias = static_cast<const std::byte*>(call.bias) + half * size_of(shape_.kind.out);
      call.up_bias_shift = -2 * half;
    }
    examinee.enqueue(call);
  };
  return check_integers(/*spikes=*/false, set, gemm, {enqueue, examinee.scratch_bytes});
}

// The same product as two siblings, after a first one without columns that has other weights and another
// bias.
std::string Checker::check_siblings(std::byte* set, const Examinee& examinee) {
  const int width = examinee.sibling_width;
  if (width == 0 || shape_.batch > 1 || shape_.n % width != 0 || shape_.n == width) return "";
  const auto enqueue = [&](GemmParams call) {
    const i64 first = call.n / width / 2 * width;
    const auto* b = static_cast<const std::byte*>(call.b);
    const auto* bias = static_cast<const std::byte*>(call.bias);
    call.siblings[0] = {.first = 0, .bias = bias};
    call.siblings[1] = {.first = static_cast<int>(first),
                        .bias = bias == nullptr ? nullptr : bias + first * size_of(shape_.kind.out)};
    call.bias = call.a;
    place_siblings(call, {call.a, b, b + 2 * first * call.ldb});
    examinee.enqueue(call);
  };
  return check_integers(/*spikes=*/false, set, exact_gemm(set, examinee), {enqueue, examinee.scratch_bytes});
}

std::string Checker::check_integers(bool spikes, std::byte* set, const check::DenseGemm& gemm,
                                    const Examinee& examinee) {
  const check::IntegerInputs inputs = new_integers(spikes);
  check::Findings* findings = workbench_.clear_findings();
  poison(set, examinee);
  write_integers(gemm, inputs);
  call_watched(set, gemm, examinee, findings);
  compare_exactly(gemm, inputs, findings);
  return describe_findings();
}

std::string Checker::check_random(std::byte* set, const Examinee& examinee) {
  // Alpha and beta use every bit of a float. Alpha shrinks where the sums would leave fp16's range, or the
  // part of an activation that is curved.
  const double spread = shape_.kind.formula.empty() ? 4096 : 4;
  const double alpha =
      examinee.takes_alpha ? -0.7 * std::min(1.0, spread / std::sqrt(static_cast<double>(shape_.k))) : 1;
  check::DenseGemm gemm = new_gemm(set, static_cast<float>(alpha), 1.3F);
  check::Findings* findings = workbench_.clear_findings();
  poison(set, examinee);
  if (shape_.kind.grouped) write_integers(gemm, new_integers(/*spikes=*/false));  // For the ends of groups.
  layout_.fill_inputs(set, 1);
  if (shape_.kind.is_packed()) gemm = write_weights(gemm, check::Weights::kAwkward);
  call_watched(set, gemm, examinee, findings);

  if (shape_.kind.scaling == Scaling::kDynamic) {
    gpu::launch(workbench_.check_kernel("check/quantise.cuh", "quantise_in_place"),
                workbench_.blocks_for(32.0 * gemm.matrices() * gemm.m), check::kThreads, workbench_.stream(),
                gemm);
    gemm.lda *= 2;
    gemm.stride_a *= 2;
  }
  check::Sample sample = reference_sample(shape_);
  sample.seed = workbench_.next_seed();
  const check::ErrorBound bound{shape_.kind.out, std::abs(alpha) * accumulation_bound(shape_.kind, shape_.k)};
  const double tiles = static_cast<double>(gemm.batch) * ceil_div(sample.rows, check::Sample::kTile) *
                       ceil_div(sample.columns, check::Sample::kTile);
  gpu::launch(compare_with_reference_, workbench_.blocks_for(tiles * check::kThreads), check::kThreads,
              workbench_.stream(), gemm, sample, bound, findings);
  if (sample.rows < gemm.m || sample.columns < gemm.ldd) {
    gpu::launch(require_finite_,
                workbench_.blocks_for(static_cast<double>(layout_[OperandLayout::kD].elements)),
                check::kThreads, workbench_.stream(), gemm, findings);
  }
  return describe_findings();
}

std::string Checker::check_new_values(std::byte* set, const Examinee& examinee) {
  // The first call gives the kernel something to remember, and the second is checked.
  const check::DenseGemm gemm = exact_gemm(set, examinee);
  write_integers(gemm, new_integers(/*spikes=*/false));
  examinee.enqueue(gemm);
  return check_integers(/*spikes=*/false, set, exact_gemm(set, examinee), examinee);
}

std::string Checker::check_late_writer(std::byte* set, const Examinee& examinee) {
  check::DenseGemm gemm = exact_gemm(set, examinee);
  const check::IntegerInputs inputs = gemm.integers = new_integers(/*spikes=*/false);
  check::Findings* findings = workbench_.clear_findings();
  poison(set, examinee);
  // The writer leaves most SMs empty: a block that needs a whole SM could not start early otherwise.
  const unsigned writers = std::max(workbench_.device().sms / 4, 1);
  workbench_.enqueue_at_once([&] {
    gpu::launch(write_late_, writers, shape_.kind.is_packed() ? check::kPackedWriterThreads : 1024,
                workbench_.stream(), gemm, inputs);
    examinee.enqueue(gemm);
  });
  compare_exactly(gemm, inputs, findings);
  return describe_findings();
}

// Each has groups of other sizes.
check::DenseGemm Checker::new_gemm(std::byte* set, float alpha, float beta) {
  check::DenseGemm gemm = layout_.dense_gemm(set, alpha, beta);
  if (shape_.kind.grouped) {
    gemm.true_group_ends = reinterpret_cast<const int*>(reserve(1) - kGuardBytes);
    layout_.copy_group_ends(ragged_group_ends(shape_, workbench_.next_seed()), gemm.true_group_ends);
  }
  return gemm;
}

check::DenseGemm Checker::exact_gemm(std::byte* set, const Examinee& examinee) {
  // A formula may multiply two sums, or saturate.
  const float alpha = shape_.kind.formula.empty() ? exact_alpha(shape_.k) : exact_alpha(shape_.k, 100);
  return new_gemm(set, examinee.takes_alpha ? alpha : 1, -2.0F);
}

check::IntegerInputs Checker::new_integers(bool spikes) {
  return {.seed = workbench_.next_seed(),
          .k = static_cast<int>(shape_.k),
          .spikes = spikes,
          .fp8 = has_block_spikes(shape_.kind),
          .sparse = packed::is_sparse(shape_.kind.format)};
}

check::DenseGemm Checker::write_weights(check::DenseGemm gemm, check::Weights weights) {
  gemm.weights = weights;
  gemm.integers = new_integers(/*spikes=*/false);
  gpu::launch(workbench_.check_kernel(check_file(shape_), "write_random_weights"),
              workbench_.blocks_for(static_cast<double>(gemm.tiling().tiles())), check::kThreads,
              workbench_.stream(), gemm);
  return gemm;
}

void Checker::write_integers(check::DenseGemm gemm, const check::IntegerInputs& inputs) {
  gemm.integers = inputs;
  gpu::launch(write_, workbench_.blocks_for(static_cast<double>(layout_.bytes()) / 4), check::kThreads,
              workbench_.stream(), gemm, inputs);
}

void Checker::compare_exactly(const check::DenseGemm& gemm, const check::IntegerInputs& inputs,
                              check::Findings* findings) {
  // The table is made after the call, out of the examinee's reach.
  std::byte* table = reserve(1) - kPrivateBytes;
  gpu::launch(tabulate_, kDotProducts / check::kThreads, check::kThreads, workbench_.stream(), inputs, table);
  const unsigned blocks = workbench_.blocks_for(static_cast<double>(layout_[OperandLayout::kD].elements));
  const bool exact_sums = !shape_.kind.fast_sums || shape_.k <= kLongestExactFastSum;
  if (exact_sums && shape_.kind.formula.empty()) {
    gpu::launch(compare_exactly_, blocks, check::kThreads, workbench_.stream(), gemm, inputs, table,
                findings);
    return;
  }
  const double sum_error = exact_sums ? 0 : 9 * gemm.alpha * accumulation_bound(shape_.kind, shape_.k);
  gpu::launch(compare_closely_, blocks, check::kThreads, workbench_.stream(), gemm, inputs, table,
              check::ErrorBound{shape_.kind.out, sum_error}, findings);
}

// The inputs' guard bands become NaN too, which exposes a kernel that reads past an edge and multiplies by 0.
void Checker::poison(std::byte* set, const Examinee& examinee) const {
  workbench_.poison(set, layout_.bytes());
  workbench_.poison(workbench_.workspace() - kGuardBytes, examinee.scratch_bytes + 2 * kGuardBytes);
}

void Checker::call_watched(std::byte* set, const check::DenseGemm& gemm, const Examinee& examinee,
                           check::Findings* findings) const {
  const auto between = [&](size_t begin, size_t end) { return check::Span{set + begin, end - begin}; };
  const auto whole = [&](OperandLayout::Operand input) {
    return between(layout_[input].begin, layout_[input].end);
  };
  const OperandLayout::Region& d = layout_[OperandLayout::kD];
  const std::byte* scratch = workbench_.workspace();
  const check::Spans spans = {{whole(OperandLayout::kA),
                               whole(OperandLayout::kB),
                               whole(OperandLayout::kC),
                               between(layout_[OperandLayout::kBias].begin, d.begin),
                               between(d.begin, d.data()),
                               between(d.data_end(), d.end),
                               {scratch - kGuardBytes, kGuardBytes},
                               {scratch + examinee.scratch_bytes, kGuardBytes}}};
  workbench_.add_checksums(spans, findings->checksums_before);
  examinee.enqueue(gemm);
  workbench_.add_checksums(spans, findings->checksums_after);
}

std::string Checker::describe_findings() const {
  const check::Findings findings = workbench_.read_findings();
  for (int i = 0; i < check::kMaxSpans; ++i) {
    if (findings.checksums_before[i] != findings.checksums_after[i])
      return formatted("it {}", kTrespasses[i]);
  }
  if (findings.wrong == 0) return "";

  const int64_t columns = shape_.kind.output_columns(shape_.n);
  const u64 row = findings.index / columns;
  const std::string matrix = shape_.matrices() > 1 ? formatted("{}, ", row / shape_.m) : "";
  std::string fault = findings.unwritten ? "was not written" : formatted("is {:.9g}", findings.found);
  if (!findings.unwritten && !std::isnan(findings.expected)) {
    fault += formatted(" instead of {:.9g}", findings.expected);
    if (findings.tolerance > 0) fault += formatted(" +- {:.3g}", findings.tolerance);
  }
  return formatted("D[{}{}, {}] {}; wrong elements: {} of {}", matrix, row % shape_.m,
                   findings.index % columns, fault, findings.wrong, layout_[OperandLayout::kD].elements);
}

const char* check_file(const Shape& shape) {
  return shape.kind.is_packed() ? "check/packed_gemm.cuh" : "check/gemm.cuh";
}

}  // namespace tilehound::gemm
