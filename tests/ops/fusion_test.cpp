// Fused epilogues, FP8, groups and 32-bit inputs, in every family that takes them.
#include <numeric>

#include "base/format.hpp"
#include "ops/compiled_cases.hpp"
#include "ops/gemm/groups.hpp"
#include "ops/gemm/kernel.hpp"
#include "ops/gemm/trial_baselines.hpp"
#include "support/gpu.hpp"

namespace tilehound::gemm {
namespace {

// Ragged, and of more than one wave.
const std::vector<const char*> kEpilogueProblems = {
    "m=1300,n=4104,k=520,dtype=bf16,epilogue=bias+gelu_tanh",
    "m=2100,n=4360,k=200,epilogue=bias+silu+residual",
    "m=13,n=1032,k=2000,dtype=bf16,epilogue=bias+gelu+residual",
    "m=200,n=520,k=136,batch=3,layout=nn,epilogue=row_scale+column_scale+relu",
    "m=77,n=107,k=105,out=f32,layout=nt,epilogue=min(exp(acc/4),2)-abs(tanh(-acc))*sigmoid(bias)",
    "m=300,n=520,k=264,dtype=bf16,layout=nn,epilogue=gelu_backward(acc,residual)",
    "m=2100,n=4400,k=264,dtype=bf16,epilogue=swiglu",
    "m=24,n=2064,k=2048,epilogue=bias+geglu_tanh+residual",
    "m=200,n=20048,k=128,dtype=bf16,epilogue=swiglu+residual",
    "m=150,n=272,k=72,batch=2,out=f32,epilogue=bias+reglu+column_scale",
    "m=70,n=214,k=105,layout=nn,epilogue=swiglu"};

const std::vector<const char*> kGroupedProblems = {
    "m=3268,n=1032,k=264,dtype=bf16,groups=6", "m=100,n=768,k=512,dtype=bf16,groups=128,layout=nn",
    "m=4000,n=1536,k=256,dtype=bf16,groups=40,epilogue=bias+swiglu",
    "m=9000,n=776,k=136,groups=8,epilogue=row_scale+residual", "m=50,n=33,k=17,groups=512,out=f32"};

const std::vector<const char*> kFp8Problems = {
    "m=16,n=32,k=32,dtype=e4m3",
    "m=1500,n=4104,k=1168,dtype=e4m3,scales=block",
    "m=21,n=904,k=4096,dtype=e4m3,scales=block,out=f32,epilogue=residual",
    "m=300,n=1000,k=656,batch=2,dtype=e5m2,b_dtype=e4m3,scales=row,out=f16,epilogue=bias",
    "m=700,n=2056,k=2048,dtype=e5m2,accumulate=fast",
    "m=333,n=1280,k=640,dtype=e4m3,scales=block,epilogue=swiglu+residual",
    "m=2000,n=776,k=512,dtype=e4m3,scales=block,groups=9",
    "m=90,n=1056,k=400,dtype=e4m3,scales=row,groups=30,epilogue=swiglu",
    "m=500,n=256,k=384,dtype=e4m3,groups=4"};

const std::vector<const char*> kDynamicProblems = {
    "m=21,n=1000,k=1152,dtype=e4m3,scales=dynamic,epilogue=bias+residual",
    "m=1001,n=2304,k=640,batch=2,dtype=e4m3,scales=dynamic,out=f16,epilogue=swiglu",
    "m=150,n=776,k=512,dtype=e4m3,scales=dynamic,groups=9"};

const std::vector<const char*> kFloatProblems = {"m=2100,n=2308,k=300,dtype=tf32,epilogue=bias+gelu",
                                                 "m=300,n=4100,k=1004,dtype=tf32,layout=nn,epilogue=beta",
                                                 "m=1500,n=1004,k=333,batch=2,dtype=tf32,layout=nt",
                                                 "m=2,n=1032,k=2000,dtype=f32,epilogue=bias",
                                                 "m=19,n=5000,k=516,dtype=f32,layout=nn,epilogue=beta"};

// The model's first choices, and then random feasible configs of each family.
std::vector<Case> cases_of(const std::vector<const char*>& problems, const gpu::Device& device, size_t chosen,
                           int drawn) {
  RandomCases random(5);
  std::vector<Case> cases;
  for (const char* fields : problems) {
    const ProblemPtr problem = parse_problem(formatted("gemm:{}", fields));
    for (const Candidate& each : problem->rank({device, {}}, chosen)) cases.push_back({problem, each.config});
    for (const auto& [family, count] : {std::pair{"hopper", drawn}, {"portable", ceil_div(drawn, 4)}}) {
      for (int attempt = 0, found = 0; attempt < 5000 && found < count; ++attempt) {
        const Config config = random.config(find_family(family));
        if (!problem->cannot_implement({device}, config).empty()) continue;
        cases.push_back({problem, config});
        ++found;
      }
    }
  }
  return cases;
}

class Fusion : public ::testing::TestWithParam<const std::vector<const char*>*> {};
class GpuFusion : public Fusion {};

TEST_P(Fusion, WhatTheModelsAcceptCompilesAndAcceptsTheCall) {
  const gpu::Device device = gpu::named_device("h100");
  for_each_compiled(cases_of(*GetParam(), device, 1, 1), device,
                    [](const Case& each, const jit::CubinPtr& cubin) {
                      const Shape& shape = *shape_of(*each.problem);
                      EXPECT_STREQ(cannot_run(read_launch(*cubin), shape.kind, dense_call(shape)), nullptr);
                    });
}

TEST_P(GpuFusion, PassesTheReferee) {
  TILEHOUND_REQUIRE_GPU();
  if ((GetParam() == &kFp8Problems || GetParam() == &kDynamicProblems) &&
      shared_referee().device().compute != 90)
    GTEST_SKIP() << "FP8 needs sm_90";
  expect_right(cases_of(*GetParam(), shared_referee().device(), 2, 4));
}

const auto kKinds = ::testing::Values(&kEpilogueProblems, &kGroupedProblems, &kFp8Problems, &kDynamicProblems,
                                      &kFloatProblems);
INSTANTIATE_TEST_SUITE_P(Kinds, Fusion, kKinds);
INSTANTIATE_TEST_SUITE_P(Gpu, GpuFusion, kKinds);

// What needs more than one tile for each block, or more stages than a ring has.
std::vector<Case> long_cases() {
  std::vector<Case> cases;
  const auto add = [&](const char* fields, std::initializer_list<const char*> configs) {
    for (const char* knobs : configs)
      cases.push_back(
          {parse_problem(formatted("gemm:{}", fields)), parse_config(formatted("hopper:{}", knobs))});
  };
  add("m=5000,n=2312,k=1168,dtype=e4m3,scales=block",
      {"tile_m=256,stages=3,store=3,cluster_n=2", "tile_m=192,consumers=3,store=3,parts=32",
       "tile_m=64,consumers=1,tile_k=128,store=3", "tile_m=48,tile_k=128,swap=1,store=3"});
  // Fewer steps than chunks.
  add("m=5001,n=2304,k=128,dtype=e4m3,scales=row,out=f32,epilogue=bias", {"store=3"});
  add("m=9000,n=1280,k=400,dtype=e4m3,scales=block,groups=7,epilogue=bias+swiglu", {"store=3"});
  add("m=21,n=20000,k=1152,dtype=e4m3,scales=dynamic,epilogue=residual",
      {"tile_m=8,swap=1,store=1", "tile_m=8,tile_n=64,tile_k=256,consumers=1,swap=1,split_k=4",
       "tile_m=24,swap=1,pdl=3"});
  add("m=40,n=2304,k=512,dtype=e4m3,scales=dynamic,groups=30", {"tile_m=8,tile_k=128,swap=1,cluster_m=2"});
  add("m=3000,n=2000,k=1004,dtype=tf32,layout=nt,epilogue=beta",
      {"tile_m=256,store=1,cluster_m=2", "tile_n=96,store=1", "tile_m=64,swap=1,split_k=2"});
  add("m=3000,n=2000,k=1004,dtype=tf32,layout=tt", {"tile_n=256,store=1", "tile_m=32,swap=1,store=2"});
  return cases;
}

TEST(LongCases, AreFeasible) {
  for (const auto& [problem, config] : long_cases())
    EXPECT_EQ(problem->cannot_implement({gpu::named_device("h100")}, config), "") << to_string(config);
}

TEST(GpuLongCases, PassTheReferee) {
  TILEHOUND_REQUIRE_GPU();
  if (shared_referee().device().compute != 90) GTEST_SKIP() << "they are the Hopper family's";
  expect_right(long_cases());
}

TEST(GpuGroups, TrimmedTilesPassTheReferee) {
  TILEHOUND_REQUIRE_GPU();
  if (shared_referee().device().compute != 90) GTEST_SKIP() << "trim is the Hopper family's";
  std::vector<Case> cases;
  for (const char* fields : kGroupedProblems) {
    const ProblemPtr problem = parse_problem(formatted("gemm:{}", fields));
    for (const char* knobs :
         {"tile_m=256,trim=32,store=1", "tile_m=256,trim=32,store=2,cluster_n=2",
          "tile_m=192,trim=16,store=1,cluster_m=2,cluster_n=2",
          "tile_m=96,trim=32,store=2,tile_k=128,stages=3", "tile_m=128,trim=16,store=1,turns=1",
          "tile_m=48,trim=16,cluster_n=4", "tile_m=160,trim=16,store=1,lag=3,persistent=0"}) {
      const Config config = parse_config(formatted("hopper:swap=1,{}", knobs));
      if (problem->cannot_implement({shared_referee().device()}, config).empty())
        cases.push_back({problem, config});
    }
  }
  EXPECT_GE(cases.size(), 18);
  expect_right(cases);
}

TEST(UnfusedBaseline, CompilesForEveryEpilogue) {
  std::vector<std::shared_future<jit::CubinPtr>> cubins;
  jit::CompilePool pool(2);
  for (const char* fields : kEpilogueProblems)
    cubins.push_back(pool.submit(unfused_program(shape_of(*parse_problem(formatted("gemm:{}", fields)))->kind,
                                                 gpu::named_device("a100"))));
  for (const auto& cubin : cubins) EXPECT_FALSE(cubin.get()->image.empty());
}

TEST(Groups, ShareAllRowsUnevenly) {
  for (const auto& [rows, groups] : {std::pair{1, 1}, {3, 512}, {32, 8}, {128, 128}, {65536, 128}}) {
    Shape shape{rows, 8, 8};
    set_groups(shape, groups);
    for (const std::vector<int>& ends : {typical_group_ends(shape), ragged_group_ends(shape, rows)}) {
      EXPECT_EQ(std::ssize(ends), groups);
      EXPECT_TRUE(std::ranges::is_sorted(ends) && ends.front() >= 0 && ends.back() == rows);
      std::vector<int> sizes(ends.size());
      std::adjacent_difference(ends.begin(), ends.end(), sizes.begin());
      EXPECT_TRUE(groups == 1 || 2 * groups * std::ranges::max(sizes) > 3 * rows) << rows << " in " << groups;
    }
  }
}

}  // namespace
}  // namespace tilehound::gemm
