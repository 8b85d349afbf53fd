#include "ops/gemm/kernel.hpp"

#include <algorithm>
#include <array>
#include <cstddef>
#include <tuple>
#include <utility>

#include "base/error.hpp"
#include "ops/description.hpp"
#include "ops/gemm/hopper_prepass.hpp"
#include "ops/gemm/schedule.hpp"
#include "ops/gemm/tensor_maps.hpp"

namespace tilehound::gemm {
namespace {

constexpr int kMaxClusterSize = 8;
constexpr double kMaxBlocks = kMaxExtent;

int cluster_size(const GemmLaunch& launch) { return launch.cluster_m * launch.cluster_n * launch.cluster_k; }

bool uses_maps(const GemmLaunch& launch) {
  return launch.a_box.inner > 0 || launch.b_box.inner > 0 || launch.d_box.inner > 0;
}

// All that a schedule and tensor maps depend on, apart from addresses.
auto geometry_of(const GemmParams& call) {
  return std::tie(call.m, call.n, call.k, call.batch, call.lda, call.ldb, call.ldc, call.ldd, call.stride_c,
                  call.stride_a, call.stride_b, call.stride_d, call.up_shift, call.siblings[0].first);
}

bool plausible(Box box) {
  return (box.inner == 0 && box.outer == 0) || all_within({box.inner, box.outer}, 1, 256);
}

bool plausible(const GemmLaunch& launch) {
  if (launch.prepass_threads != 0 && (launch.prepass_threads < 32 || launch.max_parts > 1)) return false;
  const bool cuts_soundly = launch.max_parts == 1 || (launch.cluster_k == 1 && launch.finish_threads > 0 &&
                                                      all_within({launch.finish_blocks}, 1, 4096));
  return all_within({launch.tile_m, launch.tile_n, launch.tile_k, launch.band, launch.max_parts}, 1, 4096) &&
         all_within({launch.cluster_m, launch.cluster_n, launch.cluster_k}, 1, kMaxClusterSize) &&
         all_within({launch.a_alignment, launch.b_alignment, launch.d_alignment}, 1, 16) &&
         cluster_size(launch) <= kMaxClusterSize && all_within({launch.threads}, 1, 1024) &&
         launch.shared_bytes >= 0 && all_within({launch.blocks_per_sm}, 0, 32) && launch.n_multiple >= 1 &&
         cuts_soundly && plausible(launch.a_box) && plausible(launch.b_box) && plausible(launch.d_box) &&
         plausible(launch.c_box);
}

// Version 2 lacks only the kind's format.
void upgrade(std::string& bytes) {
  constexpr size_t kFormatAt = offsetof(GemmLaunch, kind) + offsetof(GemmKind, format);
  int version = 0;
  if (bytes.size() < kFormatAt) return;
  std::memcpy(&version, bytes.data(), sizeof version);
  if (version != 2) return;
  bytes.insert(kFormatAt, sizeof(GemmKind::format), '\0');
  std::memcpy(bytes.data(), &kGemmLaunchVersion, sizeof version);
}

}  // namespace

GemmLaunch read_launch(const jit::Cubin& cubin) {
  auto launch =
      read_description<GemmLaunch>(cubin, offsetof(GemmLaunch, separate_halves), plausible, upgrade);
  // Such a kernel lets the next one start before it has waited, so it must not start early itself. A stored
  // one may ask to.
  if ((cubin.config + ",").find(",pdl=2,") != std::string::npos) launch.dependent_launch = 0;
  return launch;
}

const char* cannot_run(const GemmLaunch& launch, const GemmKind& kind, const GemmParams& call) {
  if (launch.kind != kind) return "it was compiled for other types, another layout or another epilogue";
  if (call.k < launch.min_k) return "K is too small for it";
  if (call.n % launch.n_multiple != 0) return "N is not a multiple of the width of its stores";
  const Alignment alignment = alignment_of(kind, call);
  if (call.k > 0 && alignment.a < launch.a_alignment) return "A is not aligned well enough for it";
  if (call.k > 0 && alignment.b < launch.b_alignment) return "B is not aligned well enough for it";
  if (alignment.d < launch.d_alignment) return "D is not aligned well enough for it";
  if (alignment.c < launch.c_alignment) return "C is not aligned well enough for it";
  if (!launch.separate_halves && (call.up_shift != 0 || call.up_bias_shift != 0))
    return "it needs a gated pair's halves side by side";
  if (call.has_siblings() && (launch.takes_siblings == 0 || alignment.siblings % launch.tile_n != 0))
    return "it cannot take these sibling layers";
  if (kind.scaling == Scaling::kDynamic && call.k % kScaleBlock != 0)
    return "dynamic scales need whole blocks of K";
  if (launch.prepass_threads > 0 && prepass_bytes(kind, call.m, call.k, call.batch) > kMaxScratchBytes)
    return "A is too large to be quantised into scratch memory";
  if (is_fp8(kind.in) && call.k % 16 != 0) return "FP8 needs a K that is a multiple of 16";
  if (kind.has_block_scales() && kind.gated() && call.n % (2 * kScaleBlock) != 0)
    return "each half of a gated pair must be whole blocks of scales";
  const int64_t tiles = ceil_div(call.m, launch.tile_m * launch.cluster_m) *
                        int64_t{ceil_div(call.n, launch.tile_n * launch.cluster_n)};
  if (static_cast<double>(tiles) * call.batch * cluster_size(launch) > kMaxBlocks)
    return "D has too many tiles";
  return nullptr;
}

Kernel::Kernel(const jit::Cubin& cubin, const gpu::Device& device)
    : launch_(read_launch(cubin)),
      module_(gpu::load_module(cubin.image)),
      main_(module_, "tilehound_kernel", launch_.threads, launch_.shared_bytes, cluster_size(launch_)),
      resident_clusters_(main_.resident_clusters(device)) {
  if (const int size = cluster_size(launch_); launch_.blocks_per_sm > 0) {
    const int at_once = launch_.blocks_per_sm * (size == 1 ? device.sms : device.clusters.at(size));
    resident_clusters_ = std::clamp(at_once, 1, resident_clusters_);
  }
  if (launch_.max_parts > 1) {
    finish_ = {module_, "tilehound_finish", launch_.finish_threads};
    finish_.keep_shared_memory_split();
  }
  if (launch_.prepass_threads > 0) {
    prepass_ = {module_, "tilehound_prepass", launch_.prepass_threads};
    prepass_.keep_shared_memory_split();
  }
}

size_t Kernel::scratch_bytes(const GemmParams& call) const {
  if (launch_.prepass_threads > 0)
    return static_cast<size_t>(prepass_bytes(launch_.kind, call.m, call.k, call.batch));
  if (launch_.max_parts == 1) return 0;
  const Division division = divide(launch_, call.m, call.n, call.k, call.batch, resident_clusters_);
  return division.cut_tiles * division.parts * cluster_size(launch_) * launch_.tile_m * launch_.tile_n *
         sizeof(float);
}

Kernel::Arguments Kernel::prepare(const GemmParams& call, int sm_limit) const {
  const int64_t resident = sm_limit > 0
                               ? std::min<int64_t>(resident_clusters_, sm_limit / cluster_size(launch_))
                               : resident_clusters_;
  const Division division = divide(launch_, call.m, call.n, call.k, call.batch, resident);
  Arguments prepared{call, sm_limit, division.cut_tiles};
  prepared.params.schedule = make_schedule(launch_, division);
  prepared.params.up_first = launch_.b_box.inner > 0 && up_distance(call) < 0;
  if (uses_maps(launch_)) encode_maps(launch_, call, prepared.maps);
  return prepared;
}

Kernel::Arguments Kernel::recall_or_prepare(const GemmParams& call, int sm_limit) const {
  const std::unique_lock lock(recent_mutex_, std::try_to_lock);
  if (!lock) return prepare(call, sm_limit);
  for (Arguments& known : recent_) {
    if (geometry_of(known.params) != geometry_of(call) || known.sm_limit != sm_limit) continue;
    // If the driver refuses an address, the half-moved maps are left with an M of 0, which no call has.
    const GemmParams before = std::exchange(known.params, {});
    move_maps(before, call, known.maps);
    known.params = call;
    known.params.schedule = before.schedule;
    known.params.up_first = before.up_first;
    return known;
  }
  return recent_[oldest_++ % recent_.size()] = prepare(call, sm_limit);
}

// Returns the call on its result.
GemmParams Kernel::run_prepass(GemmParams call, CUstream stream) const {
  GemmParams quantised = with_a_in_scratch(launch_.kind, call);
  void* arguments[] = {&call, &quantised};
  const int64_t warps =
      int64_t{ceil_div(call.m, 8)} * (call.k / kScaleBlock) * (launch_.kind.grouped ? 1 : call.batch);
  prepass_.launch(ceil_div<int64_t>(warps, launch_.prepass_threads / 32), launch_.dependent_launch != 0,
                  arguments, stream);
  return quantised;
}

void Kernel::launch(const GemmParams& call, CUstream stream, int sm_limit) const {
  Arguments prepared =
      recall_or_prepare(launch_.prepass_threads > 0 ? run_prepass(call, stream) : call, sm_limit);
  void* arguments[] = {&prepared.params, &prepared.maps};

  // Blocks that start early would wait on the very SMs that a limit is to leave free.
  const bool dependent = launch_.dependent_launch != 0 && sm_limit == 0;
  main_.launch(prepared.params.schedule.clusters, dependent, arguments, stream);
  if (prepared.cut_tiles > 0)
    finish_.launch(prepared.cut_tiles * cluster_size(launch_) * launch_.finish_blocks, dependent, arguments,
                   stream);
}

}  // namespace tilehound::gemm
