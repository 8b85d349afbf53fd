#include "runtime/product.hpp"

#include <algorithm>
#include <atomic>
#include <bit>
#include <cstring>
#include <random>
#include <thread>

#include "jit/pool.hpp"
#include "runtime/router.hpp"
#include "support/gpu.hpp"

namespace tilehound::runtime {
namespace {

constexpr size_t kGuardBytes = 1024;
constexpr std::byte kNanByte{0xFF};  // A NaN in every type.

// Held for good, because starting it takes long.
const gpu::Context& primary_context() {
  static const auto* context = new gpu::Context(0);
  return *context;
}

// A batch of rows x columns matrices, somewhere in the arena.
struct Matrix {
  int32_t type;
  int64_t rows, columns;
  bool row_major;
  size_t start = 0;
  size_t end = 0;
  int64_t ld = 0;
  int64_t stride = 0;

  size_t element_bytes() const { return bytes_of(type); }
  size_t at(int64_t matrix, int64_t row, int64_t column) const {
    return start + element_bytes() * (matrix * stride + (row_major ? row * ld + column : column * ld + row));
  }
};

size_t after_guard(size_t position) { return (position + 255) / 256 * 256 + kGuardBytes; }

Matrix place(Matrix matrix, const Placement& placement, int64_t batch, size_t previous_end) {
  const int64_t lines = matrix.row_major ? matrix.rows : matrix.columns;
  const int64_t pitch = (matrix.row_major ? matrix.columns : matrix.rows) + placement.padding;
  const bool interleaved = placement.batches == Placement::Batches::kInterleaved;
  matrix.ld = interleaved ? pitch * batch : pitch;
  matrix.stride = interleaved ? pitch : lines * pitch + placement.gap;
  if (placement.batches == Placement::Batches::kShared) matrix.stride = 0;
  matrix.start = after_guard(previous_end) + placement.offset * matrix.element_bytes();
  matrix.end = matrix.start + matrix.element_bytes() * (batch * (lines * pitch + placement.gap));
  return matrix;
}

struct Operands {
  Matrix a, b, c, bias, d;
};

Operands lay_out(const Case& spec) {
  const bool a_row_major = spec.layout == TILEHOUND_LAYOUT_TN || spec.layout == TILEHOUND_LAYOUT_NN;
  const bool b_row_major = spec.layout == TILEHOUND_LAYOUT_NN || spec.layout == TILEHOUND_LAYOUT_NT;
  const Matrix a = place({spec.in, spec.m, spec.k, a_row_major}, spec.a, spec.batch, 0);
  const Matrix b = place({spec.in, spec.k, spec.n, b_row_major}, spec.b, spec.batch, a.end);
  const Matrix c = place({spec.out, spec.m, spec.n, true}, spec.c, spec.batch, b.end);
  const Matrix bias = place({spec.out, 1, spec.n, true}, {spec.bias_offset}, 1, c.end);
  const Matrix d = place({spec.out, spec.m, spec.n, true}, spec.d, spec.batch, bias.end);
  return {a, b, spec.in_place ? d : c, bias, d};
}

tilehound_gemm_args args_at(const Case& spec, uintptr_t base) {
  const auto [a, b, c, bias, d] = lay_out(spec);
  const auto pointer = [&](const Matrix& matrix) { return reinterpret_cast<void*>(base + matrix.start); };
  return {.struct_size = sizeof(tilehound_gemm_args),
          .a_type = spec.in,
          .b_type = spec.in,
          .d_type = spec.out,
          .layout = spec.layout,
          .m = spec.m,
          .n = spec.n,
          .k = spec.k,
          .a = pointer(a),
          .lda = a.ld,
          .b = pointer(b),
          .ldb = b.ld,
          .d = pointer(d),
          .ldd = d.ld,
          .alpha = spec.alpha,
          .beta = spec.beta,
          .c = pointer(c),
          .ldc = c.ld,
          .bias = spec.bias ? pointer(bias) : nullptr,
          .batch = spec.batch,
          .stride_a = a.stride,
          .stride_b = b.stride,
          .stride_c = c.stride,
          .stride_d = d.stride};
}

// Writes random integers from -3 to 3, and returns them as dense row-major matrices.
std::vector<int8_t> fill_matrix(const Matrix& matrix, int64_t batch, std::minstd_rand& random,
                                std::vector<std::byte>& bytes) {
  std::array<std::array<std::byte, 4>, 7> encoded{};
  for (int value = -3; value <= 3; ++value)
    store_element(encoded[value + 3].data(), matrix.type, static_cast<float>(value));
  const int64_t size = matrix.rows * matrix.columns;
  std::vector<int8_t> values(batch * size);
  for (int64_t i = 0; i < batch * size; ++i) {
    values[i] = i >= size && matrix.stride == 0 ? values[i - size]
                                                : static_cast<int8_t>(static_cast<int>(random() % 7) - 3);
    std::memcpy(&bytes[matrix.at(i / size, i % size / matrix.columns, i % matrix.columns)],
                encoded[values[i] + 3].data(), matrix.element_bytes());
  }
  return values;
}

std::string describe(const Placement& placement) {
  return formatted("{{{}, {}, {}, {}}}", placement.offset, placement.padding, placement.gap,
                   static_cast<int>(placement.batches));
}

}  // namespace

std::string describe(const Case& spec) {
  return formatted(
      "{}x{}x{} batch {} layout {} in {} out {} alpha {} beta {} in_place {} bias {}+{} scratch {} a {} b {} "
      "c {} d {}",
      spec.m, spec.n, spec.k, spec.batch, spec.layout, spec.in, spec.out, spec.alpha, spec.beta,
      spec.in_place, spec.bias, spec.bias_offset, spec.scratch, describe(spec.a), describe(spec.b),
      describe(spec.c), describe(spec.d));
}

tilehound_gemm_args args_for_query(const Case& spec) { return args_at(spec, 0); }

void store_element(std::byte* place, int32_t type, float value) {
  auto bits = std::bit_cast<uint32_t>(value);
  if (type == TILEHOUND_F16) bits = std::bit_cast<uint16_t>(static_cast<_Float16>(value));
  if (type == TILEHOUND_BF16) bits = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
  std::memcpy(place, &bits, bytes_of(type));
}

float load_element(const std::byte* place, int32_t type) {
  uint32_t bits = 0;
  std::memcpy(&bits, place, bytes_of(type));
  if (type == TILEHOUND_F16) return static_cast<float>(std::bit_cast<_Float16>(static_cast<uint16_t>(bits)));
  return std::bit_cast<float>(type == TILEHOUND_BF16 ? bits << 16 : bits);
}

Product::Product(const Case& spec, size_t scratch_bytes, Arena& arena, CUstream stream)
    : spec_(spec), stream_(stream) {
  const Operands operands = lay_out(spec);
  scratch_start_ = after_guard(operands.d.end);
  before_.assign(scratch_start_ + scratch_bytes + kGuardBytes, kNanByte);

  // What the call must not read stays NaN.
  std::minstd_rand random(static_cast<unsigned>(spec.m * 31 + spec.n * 7 + spec.k + 1));
  const auto values = [&](bool used, const Matrix& matrix, int64_t batch) {
    return used ? fill_matrix(matrix, batch, random, before_)
                : std::vector<int8_t>(batch * matrix.rows * matrix.columns);
  };
  const std::vector<int8_t> a = values(spec.alpha != 0, operands.a, spec.batch);
  const std::vector<int8_t> b = values(spec.alpha != 0, operands.b, spec.batch);
  const std::vector<int8_t> c = values(spec.beta != 0, operands.c, spec.batch);
  const std::vector<int8_t> bias = values(spec.bias, operands.bias, 1);

  expected_ = before_;
  for (int64_t row = 0; row < spec.batch * spec.m; ++row) {
    std::vector<int> sums(spec.n);
    for (int64_t step = 0; step < spec.k; ++step) {
      const int factor = a[row * spec.k + step];
      const int8_t* line = b.data() + (row / spec.m * spec.k + step) * spec.n;
      for (int& sum : sums) sum += factor * *line++;
    }
    for (int64_t column = 0; column < spec.n; ++column) {
      const double value =
          double{spec.alpha} * sums[column] + double{spec.beta} * c[row * spec.n + column] + bias[column];
      store_element(&expected_[operands.d.at(row / spec.m, row % spec.m, column)], spec.out,
                    static_cast<float>(value));
    }
  }

  if (arena.bytes < before_.size()) arena = {gpu::allocate(2 * before_.size()), 2 * before_.size()};
  device_ = arena.memory.get();
  args_ = args_at(spec, gpu::address(device_));
  if (scratch_bytes > 0) args_.scratch = device_ + scratch_start_;
  args_.scratch_bytes = scratch_bytes;
  reset();
}

void Product::reset() const {
  gpu::check(gpu::driver().cuMemcpyHtoDAsync(gpu::address(device_), before_.data(), before_.size(), stream_),
             "uploading");
  gpu::check(gpu::driver().cuStreamSynchronize(stream_), "uploading");
}

::testing::AssertionResult Product::is_right() const {
  std::vector<std::byte> found(before_.size());
  gpu::check(gpu::driver().cuMemcpyDtoHAsync(found.data(), gpu::address(device_), found.size(), stream_),
             "downloading");
  gpu::check(gpu::driver().cuStreamSynchronize(stream_), "running the product");

  // Compared as numbers, because a zero may have either sign.
  const Matrix d = lay_out(spec_).d;
  int64_t wrong = 0;
  std::string examples;
  for (int64_t row = 0; row < spec_.batch * spec_.m; ++row) {
    for (int64_t column = 0; column < spec_.n; ++column) {
      const size_t place = d.at(row / spec_.m, row % spec_.m, column);
      if (std::memcmp(&found[place], &expected_[place], d.element_bytes()) == 0) continue;
      const float is = load_element(&found[place], d.type);
      const float should_be = load_element(&expected_[place], d.type);
      if (is != should_be && ++wrong <= 4) {
        examples +=
            formatted(" [{}][{}, {}] is {}, not {};", row / spec_.m, row % spec_.m, column, is, should_be);
      }
      std::memcpy(&found[place], &expected_[place], d.element_bytes());
    }
  }
  if (wrong > 0) return ::testing::AssertionFailure() << wrong << " elements of D are wrong:" << examples;

  std::memset(&found[scratch_start_], 0xFF, args_.scratch_bytes);
  if (std::memcmp(found.data(), expected_.data(), found.size()) == 0) return ::testing::AssertionSuccess();
  return ::testing::AssertionFailure()
         << formatted("byte {} was overwritten; D is from {} to {}, and scratch from {} to {}",
                      std::ranges::mismatch(found, expected_).in1 - found.begin(), d.start, d.end,
                      scratch_start_, scratch_start_ + args_.scratch_bytes);
}

void compile_ahead(const std::vector<std::unique_ptr<Call>>& calls) {
  const int jobs = static_cast<int>(std::clamp(std::thread::hardware_concurrency(), 1U, 16U));
  static std::optional<jit::CompilePool> pool;
  pool.emplace(jobs);
  const gpu::Device device = gpu::query_device(0);
  // The runtime would hide a first choice that does not compile, by turning to the next.
  Warnings failures([](const char* message, void*) { ADD_FAILURE() << message; }, nullptr);
  const Catalog nothing({}, device, {}, failures);
  Builder builder(
      device, false, [](const jit::Program& program) { return pool->submit(program).get(); }, failures);
  Router router(nothing, &builder, device, Mode::kMixed);
  std::atomic<size_t> next = 0;
  std::vector<std::future<void>> threads(jobs);
  for (std::future<void>& thread : threads) {
    thread = std::async(std::launch::async, [&] {
      for (size_t i = next++; i < calls.size(); i = next++) {
        if (calls[i]->empty()) continue;
        router.choose(*calls[i], Scope::kAnyKernel);
        router.choose(*calls[i], Scope::kAnyKernel, calls[i]->scratch.bytes > 0);
      }
    });
  }
  for (std::future<void>& thread : threads) EXPECT_NO_THROW(thread.get());
  pool.reset();
}

void warm_cache(const std::vector<Case>& cases) {
  std::vector<std::unique_ptr<Call>> calls;
  for (const Case& spec : cases) {
    calls.push_back(std::make_unique<gemm::GemmCall>(call_of(args_for_query(spec), Purpose::kQuery)));
    calls.back()->scratch.bytes = spec.scratch ? TILEHOUND_MAX_SCRATCH_BYTES : 0;
  }
  compile_ahead(calls);
}

::testing::AssertionResult gives_right_result(const Context& context, const Case& spec, Product::Arena& arena,
                                              CUstream stream) {
  std::string config = "no kernel";
  std::string fault;
  try {
    const Product product(spec, spec.scratch ? context.scratch_bytes(args_for_query(spec)) : 0, arena,
                          stream);
    config = context.choice(product.args()).config;
    context.gemm(product.args(), stream);
    const ::testing::AssertionResult result = product.is_right();
    if (result) return result;
    fault = result.message();
  } catch (const std::exception& error) {
    fault = error.what();
  }
  return ::testing::AssertionFailure() << describe(spec) << "\n  with " << config << "\n  " << fault;
}

void expect_right_results(const Context& context, const std::vector<Case>& cases) {
  constexpr int kMostFailures = 40;
  std::atomic<size_t> next = 0;
  std::atomic<int> failures = 0;
  std::vector<std::jthread> threads;
  for (int thread = 0; thread < 8; ++thread) {
    threads.emplace_back([&] {
      try {
        primary_context().make_current();
        const gpu::Stream stream = gpu::make_stream();
        Product::Arena arena;
        for (size_t i = next++; i < cases.size() && failures < kMostFailures; i = next++) {
          const ::testing::AssertionResult result =
              gives_right_result(context, cases[i], arena, stream.get());
          if (result) continue;
          ++failures;
          ADD_FAILURE() << result.message();
        }
      } catch (const std::exception& error) {
        ADD_FAILURE() << error.what();
      }
    });
  }
}

void OnGpu::SetUp() {
  TILEHOUND_REQUIRE_GPU();
  primary_context().make_current();
  stream = gpu::make_stream();
}

}  // namespace tilehound::runtime
