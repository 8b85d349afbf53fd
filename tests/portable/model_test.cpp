#include <gtest/gtest.h>

#include <cmath>
#include <random>

#include "gemm/portable/plan.h"
#include "knobs/portable.hpp"
#include "ops/gemm/kernel.hpp"
#include "portable/queries.hpp"

namespace tilehound::gemm {
namespace {

portable::Knobs first_knobs(const Query& query) {
  return knobs_of<portable::Knobs>(first_portable_choice(query).config);
}

Query random_query(std::mt19937& random, const gpu::Device& device) {
  const auto size = [&] {
    return static_cast<int64_t>(1 + random() % (1U << random() % 15)) << random() % 4;
  };
  const std::array<const char*, 4> layouts = {"tn", "nn", "nt", "tt"};
  const int64_t m = size();
  const int64_t n = size();
  const int64_t k = size();
  Query query = dense_query(m, n, k, device, layouts.at(random() % 4));
  query.mode = random() % 2 == 0 ? Mode::kMixed : Mode::kOffline;
  query.scratch = random() % 2 == 0;
  return query;
}

void expect_sound(const Query& query, const Candidate& candidate) {
  const Shape& shape = query.shape;
  SCOPED_TRACE(::testing::Message() << query.device.name << ' ' << shape.m << 'x' << shape.n << 'x' << shape.k
                                    << ' ' << layout_name(shape.kind) << ' ' << to_string(candidate.config));
  const GemmLaunch launch = portable::make_launch(knobs_of<portable::Knobs>(candidate.config), shape.kind);
  EXPECT_STREQ(cannot_run(launch, shape.kind, dense_call(shape)), nullptr);
  EXPECT_EQ(parse_config(to_string(candidate.config)), candidate.config);
  EXPECT_LE(launch.shared_bytes, query.device.shared_per_block);
  EXPECT_TRUE(query.scratch || launch.max_parts == 1);
  EXPECT_TRUE(query.device.compute >= 90 || launch.dependent_launch == 0);

  const double flops = 2.0 * static_cast<double>(shape.m * shape.n * shape.k);
  const double bytes = 2.0 * static_cast<double>((shape.m + shape.n) * shape.k + shape.m * shape.n);
  EXPECT_TRUE(std::isfinite(candidate.predicted_us));
  EXPECT_GT(candidate.predicted_us, 1e6 * flops / query.device.sustained_flops);
  EXPECT_GT(candidate.predicted_us, 1e6 * bytes / query.device.sustained_bandwidth);
  EXPECT_DOUBLE_EQ(candidate.predicted_us, portable_model().predict_us(query, candidate.config));
}

TEST(PortableModel, ProposalsAndNeighboursSuitTheLauncherAndObeyTheHardwareLimit) {
  std::mt19937 random(1);
  for (const std::string& name : gpu::device_names()) {
    const gpu::Device device = gpu::named_device(name);
    for (int i = 0; i < 60; ++i) {
      const Query query = random_query(random, device);
      const std::vector<Candidate> proposed = portable_model().propose(query, 6);
      ASSERT_FALSE(proposed.empty());
      for (const Candidate& candidate : proposed) expect_sound(query, candidate);
      for (const Candidate& candidate : neighbours(query, proposed[0].config)) expect_sound(query, candidate);
      EXPECT_STREQ(cannot_run(query, general_config(query.shape.kind, device)), nullptr);
    }
  }
}

TEST(PortableModel, LoadsAndStoresAreAsWideAsTheCallAllows) {
  const gpu::Device device = gpu::named_device("h100");
  const portable::Knobs odd_n = first_knobs(dense_query(512, 50257, 772, device, "nn"));
  EXPECT_EQ(odd_n.load_a, 8);
  EXPECT_EQ(odd_n.load_b, 2);
  EXPECT_EQ(odd_n.store, 1);
  const portable::Knobs aligned = first_knobs(dense_query(512, 512, 512, device));
  EXPECT_EQ(aligned.load_a, 16);
  EXPECT_EQ(aligned.load_b, 16);
  EXPECT_EQ(aligned.store, 2);
}

TEST(PortableModel, ARefusalNamesTheCause) {
  const gpu::Device device = gpu::named_device("a10");
  Query query = dense_query(256, 256, 256, device);
  query.scratch = false;
  const auto reason = [&](const char* knobs) {
    return cannot_run(query, parse_config(std::string("portable:") + knobs));
  };
  EXPECT_STREQ(reason("stages=3"), nullptr);
  EXPECT_STREQ(reason("tile_k=64,stages=4"), "it needs too much shared memory");
  EXPECT_STREQ(reason("tile_m=16,tile_n=16"), "each warp needs 16 to 64 of the tile's rows and columns");
  EXPECT_STREQ(reason("pdl=1"), "dependent launch needs sm_90 or later");
  EXPECT_STREQ(reason("max_parts=2"), "it needs scratch memory");
  query.alignment = {.a = 8, .b = 4, .d = 2};
  EXPECT_STREQ(reason("load_a=16"), "A is not aligned well enough for it");
  EXPECT_STREQ(reason("load_a=8,load_b=8"), "B is not aligned well enough for it");
  EXPECT_STREQ(reason("load_a=8,load_b=4"), "D is not aligned well enough for it");
  EXPECT_STREQ(reason("load_a=8,load_b=4,store=1"), nullptr);
}

TEST(PortableModel, CutsALongKOnlyWhenTilesAreFew) {
  const gpu::Device device = gpu::named_device("a100");
  EXPECT_GT(first_knobs(dense_query(64, 64, 65536, device)).max_parts, 1);
  EXPECT_EQ(first_knobs(dense_query(8192, 8192, 64, device)).max_parts, 1);
}

TEST(PortableModel, TileFollowsTheProblem) {
  const gpu::Device device = gpu::named_device("a100");
  EXPECT_EQ(first_knobs(dense_query(1, 8192, 8192, device)).tile_m, 16);
  const portable::Knobs large = first_knobs(dense_query(8192, 8192, 8192, device));
  EXPECT_GE(large.tile_m * large.tile_n, 128 * 128);
}

TEST(PortableModel, NarrowerLoadsArePredictedToBeSlower) {
  const gpu::Device device = gpu::named_device("h100");
  Query query = dense_query(4096, 4096, 4096, device);
  double wider_us = 0;
  for (const int bytes : {16, 8, 4, 2}) {
    query.alignment = {.a = bytes, .b = bytes};
    const double us = first_portable_choice(query).predicted_us;
    EXPECT_GT(us, wider_us) << bytes;
    wider_us = us;
  }
}

TEST(PortableModel, ExtremeSizesHaveAProposal) {
  const gpu::Device device = gpu::named_device("h100");
  for (const int64_t side : {int64_t{1}, kMaxExtent}) {
    for (const int64_t k : {int64_t{0}, int64_t{1}, kMaxExtent}) {
      for (const int64_t batch : {int64_t{1}, kMaxExtent}) {
        const Query query{.shape = {.m = side, .n = side, .k = k, .batch = batch}, .device = device};
        EXPECT_TRUE(std::isfinite(first_portable_choice(query).predicted_us))
            << side << ' ' << k << ' ' << batch;
      }
    }
  }
}

}  // namespace
}  // namespace tilehound::gemm
