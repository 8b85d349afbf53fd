// Kernels and winners that are made by hand, so that who won is not left to chance.
#pragma once

#include "db/database.hpp"
#include "gpu/driver.hpp"
#include "jit/compiler.hpp"
#include "ops/problem.hpp"

namespace tilehound {

// These have only a launch description, and so compile at once. `fields` follow tile_k in a GemmLaunch.
inline jit::CubinPtr described_gemm(const std::string& fields = "", const std::string& kind = "{}") {
  return jit::compile({formatted(R"(#include "gemm/launch.h"
      using namespace tilehound;
      extern "C" __device__ const GemmLaunch tilehound_launch{{
          .kind = {}, .threads = 128, .tile_m = 64, .tile_n = 64, .tile_k = 64{}}};)",
                                 kind, fields),
                       jit::collect_headers("gemm/launch.h"), "sm_90a"});
}

inline const std::string kAligned = ", .a_alignment = 16";
inline const std::string kCutting = ", .max_parts = 4, .finish_threads = 128, .finish_blocks = 1";

// For bf16 and a head size of 64.
inline jit::CubinPtr described_attention() {
  return jit::compile({R"(#include "attention/launch.h"
      using namespace tilehound;
      extern "C" __device__ const AttentionLaunch tilehound_launch{
          .kind = {Dtype::kBf16, 64}, .threads = 128, .tile_tokens = 64, .tile_keys = 64,
          .query_box_tokens = 64, .key_box_tokens = 64};)",
                       jit::collect_headers("attention/launch.h"), "sm_90a"});
}

// The own kernel takes 10 µs, with a noise of 1%.
struct HandMadeWinner {
  std::string problem;
  std::string config;
  jit::CubinPtr cubin;
  std::vector<Baseline> baselines;
  std::string vendor;  // The baselines' version.
  Constraints constraints;
};

// As tuned on the first GPU, with its driver and today's source.
inline db::Winner store_winner(const std::filesystem::path& database, const HandMadeWinner& made) {
  db::Winner winner{{parse_problem(made.problem)->text(), gpu::query_device(0).name,
                     to_string(Objective{.constraints = made.constraints})},
                    made.config,
                    parse_config(made.config).family->headers->hash,
                    made.cubin->hash,
                    {10, 0.01, made.baselines},
                    {{gpu::driver_version(), jit::compiler_version(), made.vendor}}};
  db::Database(database, db::Database::Access::kWrite).set_winner(winner, *made.cubin);
  return winner;
}

}  // namespace tilehound
