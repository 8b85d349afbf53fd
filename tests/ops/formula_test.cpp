#include <gtest/gtest.h>

#include <bit>
#include <cmath>
#include <random>
#include <set>

#include "check/formula.h"
#include "check/gemm.h"
#include "ops/gemm/problem.hpp"
#include "support/errors.hpp"

namespace tilehound::gemm {
namespace {

GemmKind kind_with(std::string_view epilogue) {
  GemmKind kind;
  set_epilogue(kind, epilogue);
  return kind;
}

check::Bounded reference_of(std::string_view epilogue, const check::ReferenceTerms& terms) {
  return check::reference_formula(kind_with(epilogue).formula, terms, Dtype::kF32);
}

TEST(Epilogue, HasOneNameHoweverItIsWritten) {
  const std::pair<const char*, const char*> cases[] = {
      {"None", ""},
      {"acc", ""},
      {"bias + acc", "bias"},
      {"residual", "beta"},
      {"bias+beta", "beta+bias"},
      {"GELU_tanh(acc + bias)", "bias+gelu_tanh"},
      {"silu(acc + bias) + residual", "bias+silu+residual"},
      {"silu(gate) * up", "swiglu"},
      {"gelu(gate + gate_bias) * (up + up_bias)", "bias+geglu"},
      {"acc * row_scale * column_scale", "row_scale+column_scale"},
      {"((acc)) - (bias - .50)", "acc-(bias-0.5)"},
      {"max(acc, 0.01 * acc)", "max(acc,0.01*acc)"},
      {"-(acc * 2) / -3e10", "-(acc*2)/-30000000000"}};
  for (const auto& [text, name] : cases) {
    EXPECT_EQ(epilogue_name(kind_with(text)), name);
    EXPECT_EQ(kind_with(name), kind_with(text)) << text;
  }
}

TEST(Epilogue, AFaultComesWithItsPosition) {
  const std::pair<std::string, const char*> cases[] = {
      {"silu(acc + bais)", "has \"bais\" at position 12; expected one of acc, "},
      {"silu(acc + bias", "ends at position 16; expected \")\""},
      {"acc bias", "has \"bias\" at position 5"},
      {"acc + * 2", "has \"*\" at position 7"},
      {"max(acc)", "has \")\" at position 8; expected \",\""},
      {"relu + acc", "has \"+\" at position 6; expected \"(\""},
      {"bias+swish", "has \"swish\" at position 6"},
      {"relu+swiglu", "only bias may come before"},
      {"swiglu+bias", "has \"bias\" at position 8; a gated pair has"},
      {"gate * acc", "has \"acc\" at position 8"},
      {"2 * bias", "expected a use of acc"},
      {"acc * 1e99", "within fp32's range"},
      {"acc; #include <x>", "has \";\" at position 4"},
      {"acc+1+2+3+4+5+6+7", "has \"7\" at position 17; an epilogue has at most 6 numbers"},
      {std::string(40, '-') + "acc", "at most 40 values and operations"},
      {std::string(100'000, '('), "the limit is 400"}};
  for (const auto& each : cases)
    EXPECT_TRUE(fails_with(Cause::kBadInput, each.second, [&] { kind_with(each.first); })) << each.first;
}

// NOLINTNEXTLINE(misc-no-recursion)
std::pair<std::string, double> random_expression(std::mt19937& random, int depth, double acc) {
  if (depth == 0) return random() % 3 == 0 ? std::pair{"bias", -0.75} : std::pair{"acc", acc};
  const auto [x, u] = random_expression(random, depth - 1, acc);
  const auto [y, v] = random_expression(random, static_cast<int>(random() % depth), acc);
  const std::pair<std::string, double> choices[] = {{"(" + x + " + " + y + ")", u + v},
                                                    {"(" + y + " - " + x + ")", v - u},
                                                    {"(" + x + " * " + y + ")", u * v},
                                                    {"(" + x + " / 4)", u / 4},
                                                    {"(-" + x + ")", -u},
                                                    {"min(" + y + ", " + x + ")", std::min(u, v)},
                                                    {"tanh(" + x + ")", std::tanh(u)}};
  return choices[random() % std::size(choices)];
}

TEST(Epilogue, RandomExpressionsKeepTheirValueThroughTheProblemsText) {
  std::mt19937 random(1);  // NOLINT(cert-msc32-c,cert-msc51-cpp)
  for (int i = 0; i < 300; ++i) {
    const auto [text, value] = random_expression(random, 3, 1.25);
    const Shape shape{8, 8, 8, 1, kind_with("acc * " + text)};
    const ProblemPtr read = parse_problem(make_problem(shape)->text());
    ASSERT_EQ(*shape_of(*read), shape) << read->text();
    const check::Bounded found = reference_of(epilogue_name(shape.kind), {.acc = {1.25}, .bias = -0.75});
    ASSERT_NEAR(found.value, 1.25 * value, 1e-12) << text;
  }
}

TEST(Epilogue, AnyJumbleOfTokensIsReadBackOrRefusedWithAPosition) {
  const std::array tokens = {"acc",    "acc", "gate", "up", "bias", "relu", "max(", "silu(",
                             "swiglu", "(",   ")",    ")",  "+",    "+",    "-",    "*",
                             "/",      ",",   "1e-3", ".",  " ",    "\xff"};
  std::mt19937 random(2);  // NOLINT(cert-msc32-c,cert-msc51-cpp)
  int accepted = 0;
  for (int i = 0; i < 5000; ++i) {
    std::string text;
    for (size_t count = 1 + random() % 6; count > 0; --count) text += tokens.at(random() % tokens.size());
    try {
      const GemmKind kind = kind_with(text);
      ASSERT_EQ(kind_with(epilogue_name(kind)), kind) << text;
      ++accepted;
    } catch (const Error& error) {
      ASSERT_NE(std::string_view(error.what()).find(" at position "), std::string_view::npos) << text;
    }
  }
  EXPECT_GT(accepted, 100);
}

TEST(ProblemText, NamesWhatFp8AndGroupsNeed) {
  const std::pair<const char*, const char*> cases[] = {
      {"k=40,dtype=e4m3", "K is 40; FP8 needs"},
      {"k=32,dtype=e4m3,layout=nn", "the tn layout"},
      {"k=32,dtype=e4m3,scales=block,accumulate=fast", "accurately"},
      {"k=32,dtype=e4m3,scales=block,epilogue=swiglu", "multiple of 256"},
      {"k=32,dtype=e4m3,b_dtype=f16", "only FP8 types may differ"},
      {"k=32,scales=row", "are for FP8 inputs"},
      {"k=32,groups=513", "the limit is 512"},
      {"k=32,groups=2,batch=2", "has no batch"}};
  for (const auto& each : cases) {
    EXPECT_TRUE(fails_with(Cause::kBadInput, each.second,
                           [&] { parse_problem(formatted("gemm:m=8,n=32,{}", each.first)); }));
  }
}

TEST(Epilogue, TheReferenceGivesThePublishedValues) {
  const check::ReferenceTerms terms{.acc = {-1}, .up = {3}};
  EXPECT_NEAR(reference_of("gelu", terms).value, -0.158655254, 1e-8);
  EXPECT_NEAR(reference_of("gelu_tanh", terms).value, -0.158808009, 1e-8);
  EXPECT_NEAR(reference_of("swiglu", terms).value, -3 * 0.268941421, 1e-8);
  // The bound tells the two GELUs apart.
  EXPECT_LT(reference_of("gelu", terms).error, 1e-5);
}

TEST(Epilogue, ABackwardStepMultipliesByTheSlopeOfItsActivation) {
  for (const std::string name : {"relu", "gelu", "gelu_tanh", "silu"}) {
    const auto at = [&](double x) { return reference_of(name, {.acc = {x}}).value; };
    for (int step = -100; step < 100; ++step) {
      const double x = step / 16.0 + 0.03;
      ASSERT_NEAR(reference_of(name + "_backward(acc, bias)", {.acc = {3}, .bias = x}).value,
                  3 * (at(x + 1e-5) - at(x - 1e-5)) / 2e-5, 1e-7)
          << name << x;
    }
  }
}

TEST(Epilogue, TheBoundCoversWhatAnErrorInTheSumDoes) {
  for (const char* epilogue : {"gelu", "gelu_tanh", "silu", "sigmoid", "exp", "acc*acc", "1/acc",
                               "max(acc,1)", "gelu_backward(1,acc)", "silu_backward(acc,acc)"}) {
    for (int step = -100; step < 100; ++step) {
      const double sum = step / 16.0 + 0.03;
      const check::Bounded near = reference_of(epilogue, {.acc = {sum, 0.01}});
      for (const double off : {-0.01, 0.01})
        ASSERT_NEAR(reference_of(epilogue, {.acc = {sum + off}}).value, near.value, near.error)
            << epilogue << sum;
    }
  }
  EXPECT_FALSE(std::isfinite(reference_of("1/acc", {.acc = {0.001, 0.01}}).error));
}

// As the referee judges an element whose sum is exact.
bool accepts(std::string_view epilogue, Dtype out, float sum, float found) {
  const check::Bounded exact = check::reference_formula(kind_with(epilogue).formula, {.acc = {sum}}, out);
  return std::abs(found - exact.value) <= check::ErrorBound{out}.rounded(exact.value, exact.error);
}

float rounded_to(Dtype out, float value) {
  if (out == Dtype::kF16) return static_cast<float>(static_cast<_Float16>(value));
  const auto bits = std::bit_cast<uint32_t>(value);
  return out == Dtype::kF32 ? value : std::bit_cast<float>((bits + 0x7FFF + (bits >> 16 & 1)) & 0xFFFF0000);
}

TEST(Epilogue, TheBoundRejectsAnActivationThatIsRightOnlyAbsolutely) {
  // silu(-17) is -7.04e-7, silu(-16) is -1.80e-6, and gelu(-4) is -1.267e-4.
  EXPECT_FALSE(accepts("silu", Dtype::kBf16, -17, 0));
  EXPECT_TRUE(accepts("silu", Dtype::kBf16, -17, -7.04e-7F));
  EXPECT_FALSE(accepts("silu", Dtype::kF32, -16, -16.0F / 2 * (1 + std::tanh(-16.0F / 2))));
  EXPECT_FALSE(accepts("gelu", Dtype::kBf16, -4, 1.04F * -1.267e-4F));
  EXPECT_TRUE(accepts("gelu", Dtype::kBf16, -4, -1.267e-4F));
}

TEST(Epilogue, TheBoundAcceptsHonestFp32OverTheWholeRange) {
  // In two halves, since exp(x) is subnormal before the product is.
  static constexpr auto times_sigmoid = [](float factor, float x) {
    const float half = std::exp(-std::abs(x) / 2);
    return (x < 0 ? factor * half * half : factor) / (1 + half * half);
  };
  const std::pair<const char*, float (*)(float)> activations[] = {
      {"silu", [](float x) { return times_sigmoid(x, x); }},
      {"sigmoid", [](float x) { return times_sigmoid(1, x); }},
      {"gelu", [](float x) { return x / 2 * std::erfc(-x * 0.70710678F); }},
      {"gelu_tanh", [](float x) { return times_sigmoid(x, x * std::fma(x * x, 0.071354816F, 1.5957691F)); }},
      {"tanh", [](float x) { return std::tanh(x); }}};
  for (const auto& [name, activation] : activations) {
    for (const Dtype out : {Dtype::kF16, Dtype::kBf16, Dtype::kF32}) {
      // The steps are finest where the tails fade out.
      for (float size = 1e-37F;
           size<(out == Dtype::kF16 ? 65504 : 1e37F); size *= size> 1 && size < 128 ? 1.02F : 3) {
        for (const float x : {size, -size})
          ASSERT_TRUE(accepts(name, out, x, rounded_to(out, activation(x))))
              << name << "(" << x << ") in " << to_string(out);
      }
    }
  }
}

TEST(GemmKinds, HaveHashesOfTheirOwn) {
  std::set<uint64_t> hashes;
  for (const char* epilogue : {"", "bias", "relu", "acc*2", "acc*3", "swiglu"}) {
    for (const Scaling scaling : {Scaling::kTensor, Scaling::kBlock}) {
      GemmKind kind = kind_with(epilogue);
      kind.scaling = scaling;
      EXPECT_TRUE(hashes.insert(hash_of_kind(kind)).second) << epilogue;
      EXPECT_FALSE(hashes.insert(hash_of_kind(kind)).second) << epilogue;
    }
  }
}

}  // namespace
}  // namespace tilehound::gemm
