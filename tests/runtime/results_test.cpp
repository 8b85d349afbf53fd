// Every valid call gives the right answer: inputs that broke other libraries, and seeded random ones.
#include <algorithm>
#include <random>

#include "base/format.hpp"
#include "runtime/product.hpp"

namespace tilehound::runtime {
namespace {

using Batches = Placement::Batches;

class GpuResults : public OnGpu {
 protected:
  static void expect_right(const std::vector<Case>& cases) {
    warm_cache(cases);
    expect_right_results(Context(), cases);
  }
};

// Each case in every layout, with the types taking turns.
std::vector<Case> in_all_layouts(const std::vector<Case>& cases) {
  constexpr std::array<std::pair<int32_t, int32_t>, 4> kTypes = {{{TILEHOUND_F16, TILEHOUND_F16},
                                                                  {TILEHOUND_BF16, TILEHOUND_BF16},
                                                                  {TILEHOUND_F16, TILEHOUND_F32},
                                                                  {TILEHOUND_BF16, TILEHOUND_F32}}};
  std::vector<Case> all = cases;
  for (size_t i = 0; i < cases.size(); ++i) {
    for (int32_t layout = 0; layout < 4; ++layout) {
      Case& spec = all.emplace_back(cases[i]);
      spec.layout = layout;
      std::tie(spec.in, spec.out) = kTypes[(i + layout) % kTypes.size()];
    }
  }
  return all;
}

TEST_F(GpuResults, EmptyDimensionsAndZeroFactorsFollowBlas) {
  expect_right(in_all_layouts({
      {16, 16, 0},
      {1, 43200, 0, 10},
      {0, 16, 16},
      {16, 0, 16},
      {16, 16, 16, 0},
      {.m = 33, .n = 40, .k = 0, .alpha = 0, .beta = 2},
      {.m = 33, .n = 40, .k = 64, .alpha = 0, .beta = 2, .in_place = true, .bias = true},
      {.m = 128, .n = 128, .k = 64, .beta = 0, .in_place = true},
  }));
}

TEST_F(GpuResults, OddSizesAndPointers) {
  std::vector<Case> cases = in_all_layouts({
      {1, 105, 107},
      {2, 104, 108},
      {1, 1, 1},
      {1024, 128, 1},
      {128, 1024, 3},
      {1024, 1, 128},
      {.m = 64, .n = 128, .k = 64, .bias = true, .bias_offset = 1},
      {.m = 257, .n = 96, .k = 520, .a = {.padding = 47}},
  });
  for (const int32_t type : {TILEHOUND_F16, TILEHOUND_BF16}) {
    cases.push_back({1024, 128, 1, 1, TILEHOUND_LAYOUT_TT, type, type});
    cases.push_back({128, 1024, 3, 1, TILEHOUND_LAYOUT_TT, type, type});
  }
  // A column slice of a matrix that is 25272 wide, and slices beside it with each other alignment.
  for (const int64_t offset : {21940, 21941, 21942, 21944}) {
    cases.push_back({.m = offset == 21940 ? 2048 : 130, .n = 128, .k = 2400, .a = {offset, 25272 - 2400}});
  }
  expect_right(cases);
}

// Draws calls in groups that differ in all but what chooses the kernel, which keeps down the compiling.
class RandomCalls {
 public:
  std::vector<Case> draw(int groups, int calls_in_group) {
    std::vector<Case> cases;
    for (int group = 0; group < groups; ++group) {
      const bool aligned = group % 5 < 3;
      const Case problem = draw_problem(aligned);
      std::array<int64_t, 3> units{};  // In elements: what divides each pointer and stride of A, B and D.
      for (int64_t& unit : units) unit = aligned ? 8 : pick({1, 1, 2, 4, 8});
      for (int call = 0; call < calls_in_group; ++call) cases.push_back(vary(problem, units));
    }
    return cases;
  }

 private:
  int64_t between(int64_t low, int64_t high) {
    return low + static_cast<int64_t>(random_() % (high - low + 1));
  }
  bool one_in(int count) { return between(1, count) == 1; }
  template <class T>
  T pick(std::initializer_list<T> choices) {
    return choices.begin()[random_() % choices.size()];
  }
  int64_t size_up_to(int bits) { return between(1, int64_t{1} << between(3, bits)); }

  Case draw_problem(bool aligned) {
    Case spec;
    do {
      spec = {pick({8, 16, 32, 48, 64, 96, 128, 256, 384, 1024, 3072}), size_up_to(12), size_up_to(13),
              one_in(3) ? between(2, 5) : 1};
      if (aligned && !one_in(4)) spec.n = (spec.n + 7) / 8 * 8;
    } while (spec.batch * spec.m * spec.n * (spec.k + 64) > 24'000'000 ||
             spec.batch * spec.k * (spec.m + spec.n) > 1'000'000);
    if (one_in(40)) spec.k = 0;
    spec.layout = static_cast<int32_t>(between(0, 3));
    spec.in = pick({TILEHOUND_F16, TILEHOUND_BF16});
    spec.out = one_in(4) ? TILEHOUND_F32 : spec.in;
    spec.alpha = one_in(40) ? 0 : 1;
    spec.beta = one_in(3) ? 1 : 0;
    spec.bias = one_in(3);
    spec.scratch = !one_in(3);
    return spec;
  }

  // The offset is an odd number of units, so the alignment is no better by chance.
  Placement draw_placement(int64_t length, int64_t unit, bool may_share) {
    Placement placement{.offset = unit * (2 * between(0, 8) + 1),
                        .padding = (unit - length % unit) % unit + unit * pick({0, 0, 1, 5}),
                        .gap = unit * between(0, 3)};
    if (one_in(3)) placement.batches = may_share && one_in(2) ? Batches::kShared : Batches::kInterleaved;
    return placement;
  }

  Case vary(Case spec, const std::array<int64_t, 3>& units) {
    spec.m -= between(0, std::max<int64_t>(spec.m / 4, 8) - 1);
    spec.alpha *= pick({1.0F, 1.0F, 0.5F, -2.0F, 0.375F});
    spec.beta *= pick({1.0F, 2.0F, -0.5F});
    spec.in_place = one_in(2);
    const bool a_k_major = spec.layout == TILEHOUND_LAYOUT_TN || spec.layout == TILEHOUND_LAYOUT_NN;
    const bool b_k_major = spec.layout == TILEHOUND_LAYOUT_TN || spec.layout == TILEHOUND_LAYOUT_TT;
    spec.a = draw_placement(a_k_major ? spec.k : spec.m, units[0], true);
    spec.b = draw_placement(b_k_major ? spec.k : spec.n, units[1], true);
    spec.c = draw_placement(spec.n, pick({1, 8}), true);
    spec.d = draw_placement(spec.n, units[2], false);
    spec.bias_offset = between(0, 9);
    return spec;
  }

  std::mt19937_64 random_{2024};
};

std::vector<Case> random_calls() { return RandomCalls().draw(300, 10); }

TEST(RandomCallMix, AllAreValidAndHalfSuitTma) {
  size_t aligned = 0;
  const std::vector<Case> cases = random_calls();
  for (const Case& spec : cases) {
    const gemm::GemmCall call = call_of(args_for_query(spec));
    aligned += call.params.k > 0 && gemm::alignment_of(call.kind(), call.params) == gemm::Alignment{} ? 1 : 0;
  }
  EXPECT_GE(2 * aligned, cases.size());
}

TEST_F(GpuResults, ThreeThousandRandomCalls) { expect_right(random_calls()); }

// Gigabytes of small integers. The period is a prime, so an offset that wraps at a power of two reads others.
class PeriodicMatrix {
 public:
  PeriodicMatrix(int64_t elements, int32_t type, size_t period, CUstream stream)
      : values_(period), memory_(gpu::allocate(2 * std::max<size_t>(elements, period))) {
    std::minstd_rand random(period);
    std::vector<std::byte> bytes(2 * period);
    for (size_t i = 0; i < period; ++i) {
      values_[i] = static_cast<int>(random() % 7) - 3;
      store_element(&bytes[2 * i], type, static_cast<float>(values_[i]));
    }
    const gpu::Driver& driver = gpu::driver();
    const CUdeviceptr start = gpu::address(memory_.get());
    gpu::check(driver.cuMemcpyHtoDAsync(start, bytes.data(), bytes.size(), stream), "uploading a pattern");
    for (size_t done = bytes.size(), all = 2 * elements; done < all; done *= 2) {
      gpu::check(driver.cuMemcpyDtoDAsync(start + done, start, std::min(done, all - done), stream),
                 "repeating it");
    }
    gpu::check(driver.cuStreamSynchronize(stream), "repeating a pattern");
  }

  const void* data() const { return memory_.get(); }
  int operator[](int64_t index) const { return values_[index % values_.size()]; }

  // sums[i] += factor * (*this)[first + i]
  void add_line(int64_t first, int factor, std::vector<int>& sums) const {
    size_t place = first % values_.size();
    for (int& sum : sums) {
      sum += factor * values_[place];
      if (++place == values_.size()) place = 0;
    }
  }

 private:
  std::vector<int> values_;
  gpu::Memory memory_;
};

// B is contiguous in N. Checks sampled rows, and that the row after D's last is untouched.
void expect_huge_product_right(const Case& spec, CUstream stream) {
  SCOPED_TRACE(describe(spec));
  tilehound_gemm_args args = args_for_query(spec);
  const bool a_k_major = spec.layout == TILEHOUND_LAYOUT_NN;
  const size_t row_bytes = 2 * spec.n;
  const PeriodicMatrix a(args.lda * (a_k_major ? spec.m : spec.k), spec.in, 65521, stream);
  const PeriodicMatrix b(spec.k * spec.n, spec.in, 32749, stream);
  const gpu::Memory d = gpu::allocate((spec.m + 1) * row_bytes);
  const gpu::Memory scratch = gpu::allocate(TILEHOUND_MAX_SCRATCH_BYTES);
  gpu::check(gpu::driver().cuMemsetD8Async(gpu::address(d.get()), 0xFF, (spec.m + 1) * row_bytes, stream),
             "filling D");
  args.a = a.data();
  args.b = b.data();
  args.d = d.get();
  args.scratch = scratch.get();
  args.scratch_bytes = TILEHOUND_MAX_SCRATCH_BYTES;
  const Context context;
  SCOPED_TRACE(context.choice(args).config);
  context.gemm(args, stream);

  for (const int64_t row :
       {int64_t{0}, spec.m / 3, spec.m * 4 / 5, spec.m - 129, spec.m - 2, spec.m - 1, spec.m}) {
    std::vector<std::byte> found(row_bytes);
    gpu::check(gpu::driver().cuMemcpyDtoHAsync(found.data(), gpu::address(d.get()) + row * row_bytes,
                                               row_bytes, stream),
               "downloading");
    gpu::check(gpu::driver().cuStreamSynchronize(stream), "running the product");
    std::vector<std::byte> expected(row_bytes, std::byte{0xFF});
    if (row < spec.m) {
      std::vector<int> sums(spec.n);
      for (int64_t k = 0; k < spec.k; ++k)
        b.add_line(k * spec.n, a[a_k_major ? row * args.lda + k : k * args.lda + row], sums);
      for (int64_t i = 0; i < spec.n; ++i)
        store_element(&expected[2 * i], spec.out, static_cast<float>(sums[i]));
    }
    EXPECT_TRUE(found == expected) << "row " << row << " differs from column "
                                   << (std::ranges::mismatch(found, expected).in1 - found.begin()) / 2;
  }
}

TEST_F(GpuResults, OffsetsPastTwoGigabytes) {
  const Case padded{.m = 50257,
                    .n = 768,
                    .k = 32768,
                    .layout = TILEHOUND_LAYOUT_NT,
                    .in = TILEHOUND_BF16,
                    .out = TILEHOUND_BF16,
                    .a = {.padding = 50304 - 50257}};
  Case unpadded = padded;
  unpadded.n = 72;
  unpadded.a = {};
  const std::vector<Case> cases = {padded,
                                   unpadded,
                                   {5326464, 256, 48, 1, TILEHOUND_LAYOUT_NN},
                                   {5326465, 255, 47, 1, TILEHOUND_LAYOUT_NN}};
  warm_cache(cases);
  for (const Case& spec : cases) expect_huge_product_right(spec, stream.get());
}

}  // namespace
}  // namespace tilehound::runtime
