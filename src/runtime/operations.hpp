// What the catalog, the builder and the router need to know of each operation. They take one of these structs
// as `Op`. Only rank, general_config, program and describe may allocate.
#pragma once

#include <array>
#include <string>
#include <vector>

#include "ops/attention/kernel.hpp"
#include "ops/attention/space.hpp"
#include "ops/gemm/kernel.hpp"
#include "ops/gemm/space.hpp"
#include "runtime/arguments.hpp"
#include "runtime/attention_arguments.hpp"

namespace tilehound::runtime {

// Whether kernels that may need scratch memory are in the running.
enum class Scratch { kAllowed, kNone };

// A different number for each kind.
using gemm::code_of;
constexpr int code_of(const AttentionKind& kind) {
  return static_cast<int>(kind.type) << 16 | kind.head_size;
}

// What the cost model is asked about a call. M is rounded up to 8, 16, 24, 32, 48, 64, 96, 128 and so on,
// which bounds the kernels that a growing M can compile; the alignment is that of the call as it is.
gemm::Query first_choice_query(const Call& call, const gpu::Device& device, Mode mode, Scratch scratch);
// The same, with the batch, the lengths and the window rounded up.
attention::Query first_choice_query(const AttentionCall& call, const gpu::Device& device, Mode mode,
                                    Scratch scratch);

struct Gemm {
  using Kind = GemmKind;
  using Shape = gemm::Shape;
  using Launch = GemmLaunch;
  using Kernel = gemm::Kernel;
  using Call = runtime::Call;
  using RouteKey = std::array<int, 6>;
  static constexpr std::string_view kTokens = "M";
  static constexpr auto read_launch = gemm::read_launch;

  // Null if the problem is of another operation.
  static const Shape* shape_of(const Problem& problem);

  // A winner also serves fewer tokens, if the series is the same.
  static int64_t tokens(const Shape& shape) { return shape.m; }
  static std::array<int64_t, 4> series(const Shape& shape) {
    return {shape.n, shape.k, shape.batch, code_of(shape.kind)};
  }
  // By which the nearest other problem is found.
  static std::array<int64_t, 4> sizes(const Shape& shape) { return {shape.m, shape.n, shape.k, shape.batch}; }

  static bool takes(const Launch& launch, const Call& call) {
    return launch.kind == call.kind && gemm::objection(launch, call.kind, call.params) == nullptr;
  }
  static bool keeps(const Constraints& constraints, const Launch& launch, std::string_view family,
                    const Shape& shape, const gpu::Device& device);

  // Calls with equal keys have the same ranking.
  static RouteKey route_key(const Call& call);
  static std::vector<Candidate> rank(const Call& call, const Target& target, Scratch scratch, size_t count);
  static constexpr auto general_config = gemm::general_config;
  static constexpr auto program = gemm::program;

  static std::string describe(const Call& call);
};

struct Attention {
  using Kind = AttentionKind;
  using Shape = attention::Shape;
  using Launch = AttentionLaunch;
  using Kernel = attention::Kernel;
  using Call = AttentionCall;
  using RouteKey = std::array<int, 9>;
  static constexpr std::string_view kTokens = "number of keys";
  static constexpr auto read_launch = attention::read_launch;

  static const Shape* shape_of(const Problem& problem);

  static int64_t tokens(const Shape& shape) { return shape.keys; }
  static std::array<int64_t, 9> series(const Shape& shape);
  static std::array<int64_t, 4> sizes(const Shape& shape) {
    return {shape.batch * shape.kv_heads, shape.heads / shape.kv_heads, shape.queries, shape.keys};
  }

  static bool takes(const Launch& launch, const Call& call) {
    return launch.kind == call.kind && attention::objection(launch, call.kind, call.params) == nullptr;
  }
  static bool keeps(const Constraints& constraints, const Launch& /*launch*/, std::string_view /*family*/,
                    const Shape& /*shape*/, const gpu::Device& /*device*/) {
    return !constraints.any();
  }

  static RouteKey route_key(const Call& call);
  static std::vector<Candidate> rank(const Call& call, const Target& target, Scratch scratch, size_t count);
  static constexpr auto general_config = attention::general_config;
  static constexpr auto program = attention::program;

  static std::string describe(const Call& call);
};

}  // namespace tilehound::runtime
