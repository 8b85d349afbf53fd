// The baseline must compute the same attention as the kernels that it is compared with.
#include "ops/attention/cudnn.hpp"

#include <gtest/gtest.h>

#include <bit>
#include <cmath>
#include <random>

#include "base/error.hpp"
#include "gpu/handles.hpp"
#include "support/gpu.hpp"

namespace tilehound::vendor {
namespace {

bool is_visible(const Attention& attention, int64_t query, int64_t key) {
  if (attention.causal == Causal::kNo) return true;
  const int64_t diagonal =
      query + (attention.causal == Causal::kBottomRight ? attention.keys - attention.queries : 0);
  return key <= diagonal && (attention.window == 0 || key > diagonal - attention.window);
}

TEST(SimplestMask, HidesExactlyTheSameKeys) {
  std::mt19937 random(1);
  const auto below = [&](int end) { return static_cast<int>(random() % end); };
  for (int round = 0; round < 2000; ++round) {
    const Attention given{.queries = 1 + below(5),
                          .keys = 1 + below(5),
                          .causal = static_cast<Causal>(below(3)),
                          .window = below(7)};
    for (int64_t pair = 0; pair < given.queries * given.keys; ++pair) {
      ASSERT_EQ(is_visible(with_simplest_mask(given), pair / given.keys, pair % given.keys),
                is_visible(given, pair / given.keys, pair % given.keys))
          << "round " << round;
    }
  }
}

TEST(SimplestMask, IsNoneForOneQueryAfterItsKeys) {
  EXPECT_EQ(with_simplest_mask({.queries = 1, .keys = 9, .causal = Causal::kBottomRight, .window = 9}).causal,
            Causal::kNo);
}

using Bf16s = std::vector<uint16_t>;
double value_of(uint16_t bf16) { return std::bit_cast<float>(uint32_t{bf16} << 16); }

// Q and O are [batch, token, head, element], and K and V [batch, head, token, element].
Attention laid_out(Attention attention) {
  const int64_t size = attention.head_size;
  attention.bf16 = true;
  attention.scale = 0.2F;
  attention.q = attention.o = {attention.queries * attention.heads * size, size, attention.heads * size};
  attention.k = attention.v = {attention.kv_heads * attention.keys * size, attention.keys * size, size};
  return attention;
}

std::vector<double> plain_attention(const Attention& shape, const Bf16s& q, const Bf16s& k, const Bf16s& v) {
  std::vector<double> o(q.size());
  for (int64_t row = 0; row < shape.batch * shape.queries * shape.heads; ++row) {
    const int64_t kv_head = row % shape.heads / (shape.heads / shape.kv_heads);
    const int64_t cache = row / shape.heads / shape.queries * shape.k.batch + kv_head * shape.k.head;
    double* out = &o[row * shape.head_size];
    double total = 0;
    for (int64_t key = 0; key < shape.keys; ++key) {
      if (!is_visible(shape, row / shape.heads % shape.queries, key)) continue;
      const int64_t at = cache + key * shape.k.token;
      double logit = 0;
      for (int64_t i = 0; i < shape.head_size; ++i)
        logit += value_of(q[row * shape.head_size + i]) * value_of(k[at + i]);
      const double weight = std::exp(shape.scale * logit);
      for (int64_t i = 0; i < shape.head_size; ++i) out[i] += weight * value_of(v[at + i]);
      total += weight;
    }
    for (int64_t i = 0; i < shape.head_size; ++i) out[i] /= total;
  }
  return o;
}

struct Tensor {
  Tensor(int64_t elements, unsigned seed) : host(elements), device(gpu::allocate(2 * elements)) {
    std::mt19937 random(seed);
    std::normal_distribution<float> normal;
    for (uint16_t& element : host) element = std::bit_cast<uint32_t>(normal(random)) >> 16;
    gpu::check(gpu::driver().cuMemcpyHtoD(gpu::address(device.get()), host.data(), 2 * elements), "copying");
  }

  Bf16s host;
  gpu::Memory device;
};

class GpuCudnn : public ::testing::TestWithParam<Attention> {
 protected:
  void SetUp() override {
    TILEHOUND_REQUIRE_GPU();
    try {
      cudnn_version();
    } catch (const Error& error) {
      GTEST_SKIP() << error.what();
    }
  }
};

TEST_P(GpuCudnn, EveryEngineMatchesThePlainFormulaInAGraph) {
  constexpr size_t kBytes = size_t{64} << 20;
  const gpu::Context context(0);
  context.make_current();
  const gpu::Driver& driver = gpu::driver();
  const gpu::Stream stream = gpu::make_stream();
  const gpu::Memory workspace = gpu::allocate(kBytes);

  const Attention shape = laid_out(GetParam());
  const Tensor q(shape.batch * shape.q.batch, 1);
  const Tensor k(shape.batch * shape.k.batch, 2);
  const Tensor v(shape.batch * shape.v.batch, 3);
  Tensor o(shape.batch * shape.o.batch, 4);
  const std::vector<double> expected = plain_attention(shape, q.host, k.host, v.host);

  const std::vector<AttentionPlan> plans = Cudnn(stream.get()).plans(shape, kBytes);
  EXPECT_FALSE(plans.empty());
  for (const AttentionPlan& plan : plans) {
    const auto attend = [&] {
      plan.attend({q.device.get(), k.device.get(), v.device.get(), o.device.get()},
                  {workspace.get(), kBytes});
    };
    attend();
    const CUdeviceptr result = gpu::address(o.device.get());
    gpu::check(driver.cuMemsetD8Async(result, 0xff, 2 * o.host.size(), stream.get()), "filling");
    const gpu::Graph graph = gpu::capture(stream.get(), attend);
    gpu::check(driver.cuGraphLaunch(graph.get(), stream.get()), "launching");
    gpu::check(driver.cuStreamSynchronize(stream.get()), "running");
    gpu::check(driver.cuMemcpyDtoH(o.host.data(), result, 2 * o.host.size()), "copying");

    size_t wrong = 0;
    for (size_t i = 0; i < expected.size(); ++i)
      wrong += !(std::abs(value_of(o.host[i]) - expected[i]) < 0.04);
    EXPECT_EQ(wrong, 0) << plan.name() << ", of " << expected.size() << " elements";
    RecordProperty(plan.name(), "ran");
  }
}

// clang-format off
INSTANTIATE_TEST_SUITE_P(Masks, GpuCudnn, ::testing::Values(
    Attention{.batch = 2, .heads = 2, .kv_heads = 2, .queries = 130, .keys = 200, .head_size = 128},
    Attention{.heads = 4, .kv_heads = 2, .queries = 130, .keys = 200, .head_size = 64, .causal = Causal::kTopLeft},
    Attention{.queries = 130, .keys = 200, .head_size = 256, .causal = Causal::kBottomRight, .window = 9},
    Attention{.batch = 2, .heads = 8, .kv_heads = 2, .queries = 1, .keys = 999, .head_size = 128,
              .causal = Causal::kBottomRight}));
// clang-format on

}  // namespace
}  // namespace tilehound::vendor
