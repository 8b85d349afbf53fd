// The host time of a warm tilehound_gemm, beside that of cublasLtMatmul with everything prepared beforehand.
// A and D move at every call, as they do in a model.
//
//   host_overhead [DATABASE]
#include <chrono>
#include <cmath>
#include <iostream>
#include <tilehound/tilehound.hpp>
#include <vector>

#include "base/error.hpp"
#include "gpu/device.hpp"
#include "gpu/handles.hpp"
#include "referee/statistics.hpp"
#include "vendor/cublas.hpp"

namespace tilehound {
namespace {

// A burst starts on an idle stream and is far shorter than the launch queue, so no call waits for the GPU.
constexpr int kCallsInBurst = 50;
constexpr int kBursts = 201;
constexpr int kShiftBytes = 256;

struct Size {
  int64_t m, n, k;
};
constexpr Size kSizes[] = {
    {1, 4096, 4096}, {16, 4096, 4096}, {128, 1024, 1024}, {512, 4096, 4096}, {2048, 2048, 2048}};

gpu::Memory zeros(size_t bytes, CUstream stream) {
  gpu::Memory memory = gpu::allocate(bytes);
  gpu::check(gpu::driver().cuMemsetD8Async(gpu::address(memory.get()), 0, bytes, stream),
             "clearing a matrix");
  return memory;
}

template <class Call>
double burst_us(CUstream stream, const Call& call) {
  const auto start = std::chrono::steady_clock::now();
  for (int i = 0; i < kCallsInBurst; ++i) call(i % 2 * kShiftBytes);
  const std::chrono::duration<double, std::micro> elapsed = std::chrono::steady_clock::now() - start;
  gpu::check(gpu::driver().cuStreamSynchronize(stream), "waiting for a burst");
  return elapsed.count() / kCallsInBurst;
}

// Prints a row, and returns tilehound's time over cuBLASLt's.
double compare(const Context& context, Size size, CUstream stream) {
  const auto [m, n, k] = size;
  const gpu::Memory a = zeros(2 * m * k + kShiftBytes, stream);
  const gpu::Memory b = zeros(2 * n * k, stream);
  const gpu::Memory d = zeros(2 * m * n + kShiftBytes, stream);
  const gpu::Memory scratch = gpu::allocate(TILEHOUND_MAX_SCRATCH_BYTES);

  tilehound_gemm_args args{.struct_size = sizeof args,
                           .a_type = TILEHOUND_F16,
                           .b_type = TILEHOUND_F16,
                           .d_type = TILEHOUND_F16,
                           .layout = TILEHOUND_LAYOUT_TN,
                           .m = m,
                           .n = n,
                           .k = k,
                           .a = a.get(),
                           .lda = k,
                           .b = b.get(),
                           .ldb = k,
                           .d = d.get(),
                           .ldd = n,
                           .alpha = 1,
                           .batch = 1,
                           .scratch = scratch.get(),
                           .scratch_bytes = TILEHOUND_MAX_SCRATCH_BYTES};
  const auto own = [&](int shift) {
    args.a = a.get() + shift;
    args.d = d.get() + shift;
    context.gemm(args, stream);
  };

  const vendor::LtMatmul matmul(vendor::Lt(), {.m = m, .n = n, .k = k, .lda = k, .ldb = k, .ldd = n});
  const vendor::Algorithm algorithm = matmul.algorithms(TILEHOUND_MAX_SCRATCH_BYTES).at(0);
  const auto theirs = [&](int shift) {
    const vendor::Operands operands{.a = a.get() + shift, .b = b.get(), .d = d.get() + shift};
    matmul.multiply(algorithm, operands, {scratch.get(), TILEHOUND_MAX_SCRATCH_BYTES}, stream);
  };

  // The first burst of each is cold, and the median ignores it.
  std::vector<double> own_us;
  std::vector<double> their_us;
  for (int burst = 0; burst < kBursts; ++burst) {
    own_us.push_back(burst_us(stream, own));
    their_us.push_back(burst_us(stream, theirs));
  }
  const double ours = referee::median(own_us);
  const double other = referee::median(their_us);
  std::cout << formatted("{:<16} {:>12.2f} {:>12.2f} {:>6.2f}\n", formatted("{}x{}x{}", m, n, k), ours, other,
                         ours / other);
  return ours / other;
}

void run(const char* database) {
  tilehound_options options = tilehound_default_options();
  options.path = database;
  options.compile = TILEHOUND_COMPILE_SYNC;
  options.cublaslt = TILEHOUND_CUBLASLT_OFF;
  const Context context(options);
  const gpu::Context gpu_context(0);
  gpu_context.make_current();
  const gpu::Stream stream = gpu::make_stream();

  std::cout << formatted("{}, driver {}, {}\n", gpu::query_device(0).name, gpu::driver_version(),
                         vendor::cublas_version());
  std::cout << formatted("{:<16} {:>12} {:>12} {:>6}\n", "f16 tn", "tilehound_us", "cublaslt_us", "ratio");
  double log_sum = 0;
  for (const Size size : kSizes) log_sum += std::log(compare(context, size, stream.get()));
  std::cout << formatted("{:<42} {:>6.2f}\n", "geometric mean", std::exp(log_sum / std::size(kSizes)));
}

}  // namespace
}  // namespace tilehound

int main(int argc, char** argv) try {
  if (argc > 2) {
    std::cerr << "usage: host_overhead [DATABASE]\n";
    return 2;
  }
  tilehound::run(argc == 2 ? argv[1] : nullptr);
  return 0;
} catch (const std::exception& error) {
  std::cerr << "host_overhead: " << error.what() << '\n';
  return 1;
}
