// A call on a green context's stream waits for that stream's earlier work.
#include "jit/pool.hpp"
#include "ops/gemm/problem.hpp"
#include "runtime/product.hpp"
#include "support/stored.hpp"
#include "support/temp_folder.hpp"

namespace tilehound::runtime {
namespace {

struct GreenCase {
  Case spec;
  const char* config;
  bool uses_scratch = false;

  ProblemPtr problem() const { return gemm::make_problem({spec.m, spec.n, spec.k}); }
};

// The first two have more tiles than the context has SMs.
constexpr GreenCase kGreenCases[] = {{{700, 512, 64}, "hopper"},
                                     {{1024, 384, 64}, "hopper:cluster_m=2"},
                                     {{64, 128, 512}, "hopper:split_k=2"},
                                     {{64, 128, 2048}, "hopper:parts=4", true}};

jit::Program long_kernel(const gpu::Device& device) {
  return {R"(#include "ptx/timer.cuh"
             extern "C" __global__ void spin() {
               using tilehound::ptx::nanoseconds;
               for (const auto start = nanoseconds(); nanoseconds() - start < 5'000'000;) {}
             })",
          jit::collect_headers("ptx/timer.cuh"), gpu::architecture(device)};
}

TEST(GreenContextCases, AreFeasible) {
  const gpu::Device device = gpu::named_device("h100");
  for (const GreenCase& each : kGreenCases)
    EXPECT_EQ(each.problem()->cannot_implement({device}, parse_config(each.config)), "") << each.config;
  EXPECT_TRUE(jit::read_registers(*jit::compile(long_kernel(device)), "spin"));
}

#if CUDA_VERSION >= 12050

// clang-format off
#define TILEHOUND_GREEN_ENTRIES(X) \
  X(cuDeviceGetDevResource) X(cuDevSmResourceSplitByCount) X(cuDevResourceGenerateDesc) \
  X(cuGreenCtxCreate) X(cuGreenCtxDestroy) X(cuGreenCtxStreamCreate) X(cuCtxFromGreenCtx)
// clang-format on

class GreenContext {
 public:
  static constexpr int kSms = 16;

  GreenContext() {
    const SharedLibrary library({"libcuda.so.1"}, "install the driver");
    TILEHOUND_GREEN_ENTRIES(TILEHOUND_LOAD_ENTRY)
    const CUdevice device = gpu::device_handle(0);
    CUdevResource all{};
    CUdevResource some{};
    unsigned groups = 1;
    CUdevResourceDesc description = nullptr;
    gpu::check(table.cuDeviceGetDevResource(device, &all, CU_DEV_RESOURCE_TYPE_SM), "asking for the SMs");
    gpu::check(table.cuDevSmResourceSplitByCount(&some, &groups, &all, nullptr, 0, kSms),
               "splitting the SMs");
    gpu::check(table.cuDevResourceGenerateDesc(&description, &some, 1), "describing the SMs");
    gpu::check(table.cuGreenCtxCreate(&green_, description, device, CU_GREEN_CTX_DEFAULT_STREAM),
               "creating a green context");
    gpu::check(table.cuCtxFromGreenCtx(&context_, green_), "converting a green context");
  }
  GreenContext(const GreenContext&) = delete;
  GreenContext& operator=(const GreenContext&) = delete;
  ~GreenContext() { table.cuGreenCtxDestroy(green_); }

  CUcontext get() const { return context_; }

  gpu::Stream make_stream() const {
    CUstream stream = nullptr;
    gpu::check(table.cuGreenCtxStreamCreate(&stream, green_, CU_STREAM_NON_BLOCKING, 0),
               "creating a green stream");
    return gpu::Stream(stream);
  }

 private:
  struct {
    TILEHOUND_GREEN_ENTRIES(TILEHOUND_DECLARE_ENTRY)
  } table;
  CUgreenCtx green_ = nullptr;
  CUcontext context_ = nullptr;
};

class GpuGreenContext : public OnGpu {
 protected:
  void SetUp() override {
    OnGpu::SetUp();
    if (IsSkipped() || HasFatalFailure()) return;
    const gpu::Device device = gpu::query_device(0);
    if (device.compute != 90) GTEST_SKIP() << "only the Hopper family has clusters";
    jit::CompilePool pool(4);
    const auto compile = [&](const GreenCase& each) {
      return pool.submit(each.problem()->program(device, parse_config(each.config)));
    };
    std::ranges::for_each(kGreenCases, compile);
    for (const GreenCase& each : kGreenCases)
      store_winner(database_, {each.problem()->text(), each.config, compile(each).get()});
    green.emplace();
    const gpu::InsideContext inside(green->get());
    EXPECT_EQ(gpu::context_sms(device.sms), GreenContext::kSms);
    module_ = gpu::load_module(jit::compile(long_kernel(device))->image);
    spin_ = gpu::function(module_, "spin");
  }

  void TearDown() override {
    if (!green) return;
    const gpu::InsideContext inside(green->get());
    module_.reset();
  }

  // Plans are made in the primary context. Calls are made on `green_stream` while `current` is current.
  void expect_right_on(CUstream green_stream, CUcontext current) {
    const Context context({.struct_size = sizeof(tilehound_options), .path = database_.c_str()});
    for (const auto& [spec, config, uses_scratch] : kGreenCases) {
      const Product product(spec, uses_scratch ? size_t{1} << 20 : 0, arena, stream.get());
      const tilehound_gemm_args& args = product.args();
      const tilehound::Plan plan = context.plan("gemm", &args);
      EXPECT_EQ(plan.choice().scratch_bytes > 0, uses_scratch) << config;
      ASSERT_LE(plan.choice().scratch_bytes, args.scratch_bytes);
      const Pointers operands = call_of(args).pointers();
      const gpu::Memory copy_of_a = gpu::allocate(2 * args.m * args.k);

      // The first call also loads the kernel, which may wait for the GPU, and so hide a wrong stream.
      for (const bool planned : {false, false, true}) {
        product.reset();
        write_a_late(args, copy_of_a.get(), green_stream);
        {
          const gpu::InsideContext inside(current);
          planned ? plan.run(operands.data(), args.scratch, green_stream) : context.gemm(args, green_stream);
        }
        wait_for(green_stream);
        EXPECT_TRUE(product.is_right()) << config << (planned ? ", planned" : "");
      }
    }
    EXPECT_EQ(context.stats().winner, 3 * std::size(kGreenCases));
  }

  std::optional<GreenContext> green;

 private:
  // A is NaN until a long kernel has ended.
  void write_a_late(const tilehound_gemm_args& args, void* copy, CUstream green_stream) const {
    const gpu::InsideContext inside(green->get());
    const gpu::Driver& driver = gpu::driver();
    const size_t bytes = 2 * args.m * args.k;
    gpu::check(driver.cuMemcpyDtoDAsync(gpu::address(copy), gpu::address(args.a), bytes, green_stream),
               "copying A");
    gpu::check(driver.cuMemsetD8Async(gpu::address(args.a), 0xff, bytes, green_stream), "spoiling A");
    wait_for(green_stream);
    gpu::launch(spin_, 1, 1, green_stream);
    gpu::check(driver.cuMemcpyDtoDAsync(gpu::address(args.a), gpu::address(copy), bytes, green_stream),
               "restoring A");
  }

  void wait_for(CUstream green_stream) const {
    const gpu::InsideContext inside(green->get());
    gpu::check(gpu::driver().cuStreamSynchronize(green_stream), "running in a green context");
  }

  TempFolder folder_;
  std::string database_ = folder_ / "results.db";
  gpu::Module module_;
  CUfunction spin_ = nullptr;
};

TEST_F(GpuGreenContext, ACallOnItsDefaultStreamFollowsEarlierWork) { expect_right_on(nullptr, green->get()); }

TEST_F(GpuGreenContext, ACallOnItsStreamFollowsEarlierWorkWhileThePrimaryContextIsCurrent) {
  expect_right_on(green->make_stream().get(), gpu::Context(0).get());
}

#endif

}  // namespace
}  // namespace tilehound::runtime
