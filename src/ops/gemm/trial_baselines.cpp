#include "ops/gemm/trial_baselines.hpp"

#include "base/error.hpp"
#include "jit/compiler.hpp"
#include "ops/gemm/groups.hpp"
#include "ops/gemm/space.hpp"
#include "ops/gemm/vendor_call.hpp"

namespace tilehound::gemm {
namespace {

// Makes the call once. A library says only then whether it can.
bool vendor_accepts(const TimedCall& call) {
  try {
    call(0);
    return true;
  } catch (const Error& error) {
    if (error.cause() != Cause::kUnavailable) throw;
    return false;
  }
}

// cublasGemmEx, if it can.
std::vector<VendorCall> blas_choices(const vendor::Matmul& matmul, const SetParams& params,
                                     Workbench& workbench) {
  const vendor::Blas* blas = workbench.blas();
  if (blas == nullptr || matmul.needs_lt()) return {};
  const TimedCall call = [=](int set) { blas->multiply(matmul, vendor_operands(params(set))); };
  if (!vendor_accepts(call)) return {};
  return {{call, ""}};
}

std::vector<VendorCall> lt_choices(const vendor::Matmul& matmul, const SetParams& params,
                                   Workbench& workbench, size_t most = SIZE_MAX) {
  if (workbench.lt() == nullptr) return {};
  const vendor::Workspace workspace{workbench.workspace(), kWorkspaceBytes};
  std::vector<VendorCall> choices;
  try {
    const vendor::LtMatmul prepared(*workbench.lt(), matmul);
    for (const vendor::Algorithm& algorithm : prepared.algorithms(workspace.bytes)) {
      const TimedCall choice = [=, stream = workbench.stream()](int set) {
        prepared.multiply(algorithm, vendor_operands(params(set)), workspace, stream);
      };
      if (choices.size() < most && vendor_accepts(choice))
        choices.push_back({choice, vendor::to_recipe(algorithm)});
    }
  } catch (const Error& error) {
    // An older cuBLASLt does not know row or block scales.
    if (error.cause() != Cause::kUnavailable) throw;
  }
  return choices;
}

template <class T>
T* moved_by(T* pointer, int64_t bytes) {
  if (pointer == nullptr) return nullptr;
  return reinterpret_cast<T*>(const_cast<char*>(reinterpret_cast<const char*>(pointer)) + bytes);
}

// The call of the group that starts at `row`, for timing only: every group gets the first one's FP8 scales,
// because cuBLASLt wants them aligned to 16 bytes.
GemmParams group_params(GemmParams call, const GemmKind& kind, int64_t group, int64_t row) {
  call.a = moved_by(call.a, row * call.lda * size_of(kind.in));
  call.b = moved_by(call.b, group * call.stride_b * size_of(kind.in));
  call.c = moved_by(call.c, row * call.ldc * size_of(kind.out));
  call.d = moved_by(call.d, row * call.ldd * size_of(kind.out));
  call.bias = moved_by(call.bias, group * call.stride_bias * size_of(kind.out));
  return call;
}

// One call for each group, from a host that knows their sizes.
std::vector<VendorCall> loop_choices(const Shape& shape, vendor::Matmul matmul, const SetParams& params,
                                     Workbench& workbench) {
  const std::vector<int> ends = typical_group_ends(shape);
  std::vector<TimedCall> calls;
  matmul.batch = 1;
  for (int group = 0, row = 0; group < shape.batch; row = ends[group++]) {
    matmul.m = ends[group] - row;
    if (matmul.m == 0) continue;
    const SetParams own = [=, kind = shape.kind](int set) {
      return group_params(params(set), kind, group, row);
    };
    std::vector<VendorCall> choices = blas_choices(matmul, own, workbench);
    if (choices.empty()) choices = lt_choices(matmul, own, workbench, 1);
    if (choices.empty()) return {};
    calls.push_back(choices.front().call);
  }
  return {{[calls](int set) {
    for (const TimedCall& call : calls) call(set);
  }}};
}

struct ElementwiseKernel {
  ElementwiseKernel(const jit::Cubin& cubin, const gpu::Device& /*device*/)
      : module(gpu::load_module(cubin.image)) {}
  gpu::Module module;
};

// Each of the vendor's GEMMs, followed by one elementwise kernel. That works in place, except on a gated
// pair, whose product has one buffer for all operand sets, as a caching allocator would give it.
std::vector<VendorCall> unfused_choices(const Shape& shape, vendor::Matmul matmul, const SetParams& params,
                                        Workbench& workbench) {
  const GemmKind& kind = shape.kind;
  const int64_t columns = kind.output_columns(shape.n);
  const int64_t rows = shape.m * shape.matrices();
  const int wide = 16 / size_of(kind.out);
  const int64_t run = columns % wide == 0 ? wide : 1;
  if (workbench.lt() == nullptr || (kind.grouped && kind.bias) || rows > kMaxExtent / (columns / run))
    return {};

  std::shared_ptr<std::byte> buffer;
  if (kind.gated()) buffer = gpu::allocate(rows * shape.n * size_of(kind.out));
  matmul.bias = false;
  matmul.activation = vendor::Activation::kNone;
  matmul.ldc = matmul.stride_c = 0;
  matmul.ldd = shape.n;
  matmul.stride_d = shape.m * shape.n;
  const SetParams product = [=](int set) {
    GemmParams call = params(set);
    call.c = call.bias = nullptr;
    call.beta = 0;
    call.ldd = call.n;
    if (buffer) call.d = buffer.get();
    return call;
  };
  std::vector<VendorCall> choices =
      kind.grouped ? loop_choices(shape, matmul, product, workbench) : lt_choices(matmul, product, workbench);
  if (!kind.grouped) std::ranges::move(blas_choices(matmul, product, workbench), std::back_inserter(choices));

  const jit::CubinPtr cubin = jit::compile(unfused_program(kind, workbench.device()));
  CUfunction kernel = gpu::function(workbench.loaded<ElementwiseKernel>(*cubin).module,
                                    run > 1 ? "finish_runs" : "finish_elements");
  const Divisor runs_in_row(static_cast<u32>(columns / run));
  const auto runs = static_cast<u32>(rows * runs_in_row.value);
  for (VendorCall& choice : choices) {
    choice = {[=, multiply = choice.call, stream = workbench.stream()](int set) {
      multiply(set);
      gpu::launch(kernel, ceil_div<u32>(runs, check::kThreads), check::kThreads, stream, params(set),
                  product(set).d, runs_in_row, runs);
    }};
    choice.call(0);
  }
  return choices;
}

}  // namespace

std::vector<BaselineChoices> find_baselines(const Shape& shape, const vendor::Matmul& matmul,
                                            const SetParams& params, Workbench& workbench) {
  std::vector<BaselineChoices> found;
  const auto enter = [&](const char* name, std::vector<VendorCall> choices) {
    if (!choices.empty()) found.push_back({name, std::move(choices)});
  };
  const GemmKind& kind = shape.kind;
  if (kind.scaling == Scaling::kDynamic) return found;
  if (!kind.grouped && (kind.formula.empty() || matmul.activation != vendor::Activation::kNone)) {
    enter("cublas", blas_choices(matmul, params, workbench));
    const std::vector<VendorCall> choices = lt_choices(matmul, params, workbench);
    if (!choices.empty()) enter("lt_heuristic", {choices.front()});
    enter("lt_tuned", choices);
  }
  if (!kind.formula.empty()) {
    enter("unfused", unfused_choices(shape, matmul, params, workbench));
  } else if (kind.grouped) {
    enter("loop", loop_choices(shape, matmul, params, workbench));
  }
  return found;
}

jit::Program unfused_program(const GemmKind& kind, const gpu::Device& device) {
  constexpr const char* kPath = "check/unfused.cuh";
  return {formatted("#include \"gemm/launch.h\"\nnamespace tilehound {{\nstruct Config "
                    "{{\n{}}};\n}}\n#include \"{}\"\n",
                    kind_source(kind), kPath),
          jit::collect_headers(kPath), gpu::architecture(device)};
}

}  // namespace tilehound::gemm
