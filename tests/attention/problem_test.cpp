#include <gtest/gtest.h>

#include <limits>

#include "attention/shapes.hpp"
#include "base/error.hpp"
#include "ops/attention/kernel.hpp"
#include "ops/attention/problem.hpp"

namespace tilehound::attention {
namespace {

std::string refusal_of(const std::string& fields) {
  try {
    return "accepted as " + parse_problem("attention:" + fields)->text();
  } catch (const Error& error) {
    EXPECT_EQ(error.cause(), Cause::kBadInput);
    return error.what();
  }
}

TEST(AttentionProblem, ShortTextGetsItsDefaults) {
  const ProblemPtr problem = parse_problem("attention:batch=2,heads=32,kv_heads=8,q=4096,d=128, causal");
  EXPECT_EQ(problem->text(), "attention:batch=2,heads=32,kv_heads=8,q=4096,kv=4096,d=128,dtype=f16,causal");
  EXPECT_EQ(problem->label(), "attention b2 h32/8 q4096 kv4096 d128 f16 causal");
  EXPECT_EQ(problem->flops(), 4.0 * 2 * 32 * 128 * (4096.0 * 4097 / 2));
  EXPECT_EQ(problem->bytes(), 2.0 * 2 * 4096 * 128 * (32 + 8 + 8 + 32));
}

TEST(AttentionProblem, AMaskThatHidesNothingIsNoMask) {
  EXPECT_EQ(parse_problem("attention:heads=8,q=1,kv=900,d=64,causal,bottom_right,window=900")->text(),
            parse_problem("attention:heads=8,q=1,kv=900,d=64")->text());
}

TEST(AttentionProblem, FeaturesAreInItsTextAndKeepItsMask) {
  const std::string text =
      "attention:batch=1,heads=8,kv_heads=8,q=9,kv=9,d=64,dtype=f16,causal,bottom_right,key_ranges,softcap,"
      "sinks";
  EXPECT_EQ(parse_problem(text)->text(), text);
}

TEST(AttentionProblem, APagedOneIsBottomRightAndCountsItsCachesBytes) {
  const ProblemPtr problem =
      parse_problem("attention:heads=8,kv_heads=2,q=4,kv=99,d=64,causal,page=32,cache=e4m3");
  EXPECT_EQ(
      problem->text(),
      "attention:batch=1,heads=8,kv_heads=2,q=4,kv=99,d=64,dtype=f16,causal,bottom_right,page=32,cache=e4m3");
  EXPECT_EQ(problem->bytes(), 64 * (2 * 2 * 8 * 4 + 2 * 2 * 99));
}

TEST(AttentionProblem, BadTextIsRefusedWithItsCause) {
  const std::pair<const char*, const char*> cases[] = {
      {"", "heads is missing"},
      {"heads=8,q=64", "d is missing"},
      {"heads=8,q=64,d=100", "the head size is 100"},
      {"heads=8,q=64,d=264", "the head size is 264"},
      {"heads=8,kv_heads=3,q=64,d=64", "a multiple of kv_heads"},
      {"heads=8,q=0,d=64", "q is 0"},
      {"heads=8,q=99999999999,d=64", "q is 99999999999"},
      {"heads=8,q=64,d=64,dtype=f32", "only f16 or bf16"},
      {"heads=8,q=64,d=64,causal=2", "causal is 2"},
      {"heads=8,q=64,d=64,causal,causal", "causal is given twice"},
      {"heads=8,q=64,d=64,varlen,key_ranges", "do not go with"},
      {"heads=8,q=64,d=64,page=24", "the page size is 24"},
      {"heads=8,q=64,d=64,cache=e4m3", "must be paged"},
      {"heads=8,q=64,d=72,page=16,cache=e4m3", "a multiple of 16"},
      {"heads=8,q=64,d=64,page=16,cache=e5m2", "cache is e5m2"},
      {"heads=8,q=64,d=64,dropout=1", "no \"dropout\""}};
  for (const auto& [fields, cause] : cases) {
    EXPECT_NE(refusal_of(fields).find(cause), std::string::npos) << fields << ": " << refusal_of(fields);
  }
}

TEST(AttentionProblem, TextKeepsEveryVisiblePair) {
  RandomShapes random(1);
  for (int i = 0; i < 500; ++i) {
    Shape shape = random.next();
    shape.queries = random.between(1, 30);
    shape.keys = random.between(1, 30);
    if (shape.mask.before < kMaxLength) shape.mask.before %= 35;
    if (shape.mask.after < kMaxLength) shape.mask.after %= 35;
    const ProblemPtr problem = parse_problem(make_problem(shape)->text());
    ASSERT_EQ(*shape_of(*problem), canonical(shape));

    int pairs = 0;
    for (int query = 0; query < shape.queries; ++query) {
      for (int key = 0; key < shape.keys; ++key) {
        const bool seen = sees(shape.mask, query, shape.queries, key, shape.keys);
        ASSERT_EQ(sees(shape_of(*problem)->mask, query, shape.queries, key, shape.keys), seen)
            << problem->text();
        pairs += seen ? 1 : 0;
      }
    }
    EXPECT_EQ(visible_pairs(shape), pairs) << problem->text();
  }
}

TEST(AttentionCall, WhatTmaCannotDescribeIsRefused) {
  const AttentionParams good = dense_call({.heads = 2, .kv_heads = 1, .queries = 9, .keys = 9});
  const auto reason_after = [&](auto change) {
    AttentionParams call = good;
    change(call);
    return cannot_run(call);
  };
  EXPECT_STREQ(cannot_run(good), nullptr);
  EXPECT_STREQ(reason_after([](auto& call) { call.k_strides.head = 3; }), nullptr);  // Never stepped over.
  EXPECT_STRNE(reason_after([](auto& call) { call.q_strides.head = 4; }), nullptr);
  EXPECT_STRNE(reason_after([](auto& call) { call.v_strides.token = -128; }), nullptr);
  EXPECT_STRNE(reason_after([](auto& call) { call.scale = -1; }), nullptr);
  EXPECT_STRNE(reason_after([](auto& call) { call.scale = std::numeric_limits<float>::quiet_NaN(); }),
               nullptr);
  alignas(16) static const char kBytes[16] = {};
  EXPECT_STRNE(reason_after([](auto& call) { call.k = kBytes + 8; }), nullptr);
}

}  // namespace
}  // namespace tilehound::attention
