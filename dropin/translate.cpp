#include "dropin/translate.hpp"

#include <algorithm>
#include <cstring>

#include "base/files.hpp"

namespace tilehound::dropin {
namespace {

// Math modes that older headers lack.
constexpr int kEmulatedF32Math = 4;
constexpr int kEmulatedF64Math = 8;

// 0 for a type that tilehound lacks.
int32_t own_type(cudaDataType type) {
  if (type == CUDA_R_16F) return TILEHOUND_F16;
  if (type == CUDA_R_16BF) return TILEHOUND_BF16;
  return type == CUDA_R_32F ? TILEHOUND_F32 : 0;
}

bool has_known_types(const BlasGemm& gemm) {
  const cudaDataType in = gemm.a.type;
  const cudaDataType out = gemm.d.type;
  if (gemm.b.type != in || gemm.c.type != out) return false;
  if (gemm.compute == CUBLAS_COMPUTE_16F) return in == CUDA_R_16F && out == CUDA_R_16F;
  if (gemm.compute == CUBLAS_COMPUTE_32F_FAST_TF32) return in == CUDA_R_32F && out == CUDA_R_32F;
  return gemm.compute == CUBLAS_COMPUTE_32F && own_type(in) != 0 && (out == in || out == CUDA_R_32F);
}

int32_t own_input_type(const BlasGemm& gemm) {
  static const bool forbids_tf32 = environment("NVIDIA_TF32_OVERRIDE") == "0";
  return gemm.compute == CUBLAS_COMPUTE_32F_FAST_TF32 && !forbids_tf32 ? TILEHOUND_TF32
                                                                       : own_type(gemm.a.type);
}

// What a handle's math mode and a call's algorithm make of its compute type. They concern only f32 inputs.
cublasComputeType_t compute_type_under(int math, cublasGemmAlgo_t algorithm, const BlasGemm& gemm) {
  if (gemm.a.type != CUDA_R_32F || gemm.compute != CUBLAS_COMPUTE_32F) return gemm.compute;
  if (math == CUBLAS_TF32_TENSOR_OP_MATH) return CUBLAS_COMPUTE_32F_FAST_TF32;
  if (math == CUBLAS_TENSOR_OP_MATH || algorithm == CUBLAS_GEMM_DEFAULT_TENSOR_OP)
    return CUBLAS_COMPUTE_32F_FAST_16F;
  return gemm.compute;
}

// cuBLAS asks more than tilehound does: a leading dimension must hold a column even if there is only one.
bool is_valid_product(const BlasGemm& gemm) {
  const auto is_operation = [](cublasOperation_t operation) {
    return operation == CUBLAS_OP_N || operation == CUBLAS_OP_T || operation == CUBLAS_OP_C;
  };
  return is_operation(gemm.transa) && is_operation(gemm.transb) && gemm.alpha != nullptr &&
         gemm.beta != nullptr && std::min({gemm.m, gemm.n, gemm.k, gemm.batch}) > 0 &&
         std::min(gemm.c.ld, gemm.d.ld) >= gemm.m &&
         gemm.a.ld >= (gemm.transa == CUBLAS_OP_N ? gemm.m : gemm.k) &&
         gemm.b.ld >= (gemm.transb == CUBLAS_OP_N ? gemm.k : gemm.n);
}

float read_scalar(const void* pointer, cublasComputeType_t compute) {
  if (compute != CUBLAS_COMPUTE_16F) return *static_cast<const float*>(pointer);
  __half_raw bits{};
  std::memcpy(&bits.x, pointer, sizeof bits.x);
  return __half2float(bits);
}

int32_t own_layout(const BlasGemm& gemm) {
  const bool plain_b = gemm.transb == CUBLAS_OP_N;
  if (gemm.transa == CUBLAS_OP_N) return plain_b ? TILEHOUND_LAYOUT_NN : TILEHOUND_LAYOUT_NT;
  return plain_b ? TILEHOUND_LAYOUT_TN : TILEHOUND_LAYOUT_TT;
}

// A column-major D is the row-major transpose of D, so A changes places with B, and M with N.
Translation complete(Request request, const BlasGemm& gemm, vendor::Workspace workspace,
                     bool whole_k = false) {
  if (gemm.compute == CUBLAS_COMPUTE_16F_PEDANTIC || gemm.compute == CUBLAS_COMPUTE_32F_PEDANTIC) {
    return Fate::kPedantic;
  }
  if (!has_known_types(gemm)) return Fate::kTypes;
  if (!is_valid_product(gemm) || request.sm_target < 0) return Fate::kDegenerate;
  const tilehound_gemm_args args{.struct_size = sizeof(tilehound_gemm_args),
                                 .a_type = own_input_type(gemm),
                                 .b_type = own_input_type(gemm),
                                 .d_type = own_type(gemm.d.type),
                                 .layout = own_layout(gemm),
                                 .m = gemm.n,
                                 .n = gemm.m,
                                 .k = gemm.k,
                                 .a = gemm.b.data,
                                 .lda = gemm.b.ld,
                                 .b = gemm.a.data,
                                 .ldb = gemm.a.ld,
                                 .d = const_cast<void*>(gemm.d.data),
                                 .ldd = gemm.d.ld,
                                 .alpha = read_scalar(gemm.alpha, gemm.compute),
                                 .beta = read_scalar(gemm.beta, gemm.compute),
                                 .c = gemm.c.data,
                                 .ldc = gemm.c.ld,
                                 .bias = gemm.bias,
                                 .batch = gemm.batch,
                                 .stride_a = gemm.b.stride,
                                 .stride_b = gemm.a.stride,
                                 .stride_c = gemm.c.stride,
                                 .stride_d = gemm.d.stride,
                                 .scratch = workspace.memory,
                                 .scratch_bytes = workspace.memory != nullptr ? workspace.bytes : 0,
                                 .batch_invariant = int32_t{whole_k}};
  if (args.alpha == 0) return Fate::kDegenerate;
  try {
    request.call = gemm::GemmCall(&args, Purpose::kLaunch);
  } catch (const Error&) {
    return Fate::kDegenerate;  // Whether it is an error is for cuBLAS to say.
  }
  return request;
}

// Reads one of cuBLASLt's descriptors. T must be as wide as the attribute.
template <class Descriptor, class Attribute>
class Attributes {
 public:
  using Getter = cublasStatus_t (*)(Descriptor, Attribute, void*, size_t, size_t*);

  Attributes(Getter getter, Descriptor descriptor) : getter_(getter), descriptor_(descriptor) {}

  template <class T>
  T get(Attribute attribute) {
    T value{};
    readable_ &= read(attribute, value);
    return value;
  }

  // For attributes that some releases lack, and whose default is zero.
  template <class T>
  bool any_set(std::initializer_list<int> attributes) const {
    return std::ranges::any_of(attributes, [this](int attribute) {
      T value{};
      return read(static_cast<Attribute>(attribute), value) && value != T{};
    });
  }

  // Whether every get() has worked.
  bool readable() const { return readable_; }

 private:
  template <class T>
  bool read(Attribute attribute, T& value) const {
    size_t written = 0;
    return getter_ != nullptr && descriptor_ != nullptr &&
           getter_(descriptor_, attribute, &value, sizeof value, &written) == CUBLAS_STATUS_SUCCESS;
  }

  Getter getter_;
  Descriptor descriptor_;
  bool readable_ = true;
};

using OperationAttributes = Attributes<cublasLtMatmulDesc_t, cublasLtMatmulDescAttributes_t>;

struct LtMatrix {
  Matrix matrix;
  int64_t rows = 0;
  int64_t columns = 0;
  int64_t batch = 0;
  bool plain = false;  // Column-major, real and strided.

  bool is(int64_t m, int64_t n, cublasOperation_t operation = CUBLAS_OP_N) const {
    return operation == CUBLAS_OP_N ? rows == m && columns == n : rows == n && columns == m;
  }
};

LtMatrix read_matrix(const Lt& lt, const void* data, cublasLtMatrixLayout_t descriptor) {
  Attributes layout(lt.cublasLtMatrixLayoutGetAttribute, descriptor);
  return {.matrix = {data, layout.get<cudaDataType>(CUBLASLT_MATRIX_LAYOUT_TYPE),
                     layout.get<int64_t>(CUBLASLT_MATRIX_LAYOUT_LD),
                     layout.get<int64_t>(CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET)},
          .rows = layout.get<int64_t>(CUBLASLT_MATRIX_LAYOUT_ROWS),
          .columns = layout.get<int64_t>(CUBLASLT_MATRIX_LAYOUT_COLS),
          .batch = layout.get<int32_t>(CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT),
          .plain = layout.get<int32_t>(CUBLASLT_MATRIX_LAYOUT_ORDER) == CUBLASLT_ORDER_COL &&
                   layout.get<int64_t>(CUBLASLT_MATRIX_LAYOUT_PLANE_OFFSET) == 0 &&
                   !layout.any_set<uint32_t>({CUBLASLT_MATRIX_LAYOUT_BATCH_MODE}) && layout.readable()};
}

bool is_plain_operation(OperationAttributes& operation) {
  // Only CUDA 12 has these: counters through which a GEMM keeps step with a collective.
  constexpr int kInCounters = 29;
  constexpr int kOutCounters = 30;
  return operation.get<int32_t>(CUBLASLT_MATMUL_DESC_TRANSC) == CUBLAS_OP_N &&
         operation.get<int32_t>(CUBLASLT_MATMUL_DESC_FILL_MODE) == CUBLAS_FILL_MODE_FULL &&
         !operation.any_set<const void*>(
             {CUBLASLT_MATMUL_DESC_A_SCALE_POINTER, CUBLASLT_MATMUL_DESC_B_SCALE_POINTER,
              CUBLASLT_MATMUL_DESC_C_SCALE_POINTER, CUBLASLT_MATMUL_DESC_D_SCALE_POINTER,
              CUBLASLT_MATMUL_DESC_D_OUT_SCALE_POINTER, CUBLASLT_MATMUL_DESC_AMAX_D_POINTER, kInCounters,
              kOutCounters});
}

// False if there is an epilogue other than one bias of D's type for the whole batch.
bool read_epilogue(OperationAttributes& operation, BlasGemm& gemm) {
  constexpr int32_t kTypeOfOutput = -1;
  const auto epilogue = operation.get<uint32_t>(CUBLASLT_MATMUL_DESC_EPILOGUE);
  if (epilogue != CUBLASLT_EPILOGUE_BIAS) return epilogue == CUBLASLT_EPILOGUE_DEFAULT;
  gemm.bias = operation.get<const void*>(CUBLASLT_MATMUL_DESC_BIAS_POINTER);
  const auto type = operation.get<int32_t>(CUBLASLT_MATMUL_DESC_BIAS_DATA_TYPE);
  return gemm.bias != nullptr && (type == kTypeOfOutput || type == gemm.d.type) &&
         (gemm.batch == 1 || operation.get<int64_t>(CUBLASLT_MATMUL_DESC_BIAS_BATCH_STRIDE) == 0);
}

// Choosing an algorithm without a reduction is how a program asks that K be left whole.
bool leaves_k_whole(const Lt& lt, const LtGemm& gemm) {
  if (gemm.algorithm == nullptr || gemm.left_to_heuristic) return false;
  Attributes config(lt.cublasLtMatmulAlgoConfigGetAttribute, gemm.algorithm);
  return config.get<uint32_t>(CUBLASLT_ALGO_CONFIG_REDUCTION_SCHEME) == CUBLASLT_REDUCTION_SCHEME_NONE;
}

template <class Getter, class T>
bool ask(cublasHandle_t handle, Getter getter, T& value) {
  return handle != nullptr && getter != nullptr && getter(handle, &value) == CUBLAS_STATUS_SUCCESS;
}

template <class... Fields>
CallKey make_key(const void* handle, Fields... fields) {
  return {handle, {static_cast<int32_t>(fields)...}};
}

}  // namespace

Proposal proposal_of(const Lt& lt, const cublasLtMatmulAlgo_t& algorithm, cublasLtMatrixLayout_t d_layout) {
  return {
      std::to_array(algorithm.data),
      Attributes(lt.cublasLtMatrixLayoutGetAttribute, d_layout).get<int64_t>(CUBLASLT_MATRIX_LAYOUT_COLS)};
}

bool allows_split_k(const Lt& lt, cublasLtMatmulPreference_t preference) {
  // PyTorch's least default. Giving less is another way in which programs rule out a split.
  constexpr uint64_t kUsualWorkspaceBytes = 1 << 20;
  Attributes given(lt.cublasLtMatmulPreferenceGetAttribute, preference);
  return (given.get<uint32_t>(CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK) &
          CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE) != 0 &&
         given.get<uint64_t>(CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES) >= kUsualWorkspaceBytes &&
         given.get<uint32_t>(CUBLASLT_MATMUL_PREF_SEARCH_MODE) == CUBLASLT_SEARCH_BEST_FIT &&
         given.readable();
}

size_t CallKey::hash() const {
  auto hash = reinterpret_cast<uintptr_t>(handle);
  for (const int32_t field : fields) hash = hash * 31 + static_cast<uint32_t>(field);
  return hash * 0x9E3779B97F4A7C15 >> 32;
}

std::optional<CallKey> key_of(const Blas& blas, cublasHandle_t handle, const BlasGemm& gemm,
                              cublasGemmAlgo_t algorithm) {
  cublasPointerMode_t pointer_mode{};
  cublasMath_t math{};
  int sm_target = 0;
  if (!ask(handle, blas.cublasGetPointerMode_v2, pointer_mode) || pointer_mode != CUBLAS_POINTER_MODE_HOST ||
      !ask(handle, blas.cublasGetMathMode, math) || !ask(handle, blas.cublasGetSmCountTarget, sm_target) ||
      !has_known_types(gemm) || !is_valid_product(gemm)) {
    return std::nullopt;
  }
  return make_key(handle, gemm.m, gemm.n, gemm.k, gemm.batch, gemm.transa, gemm.transb, gemm.a.type,
                  gemm.d.type, gemm.compute, read_scalar(gemm.beta, gemm.compute) != 0, sm_target, math,
                  algorithm);
}

std::optional<CallKey> key_of(const Lt& lt, cublasLtHandle_t handle, const LtGemm& gemm) {
  OperationAttributes operation(lt.cublasLtMatmulDescGetAttribute, gemm.operation);
  Attributes a(lt.cublasLtMatrixLayoutGetAttribute, gemm.a_layout);
  Attributes d(lt.cublasLtMatrixLayoutGetAttribute, gemm.d_layout);
  if (operation.get<int32_t>(CUBLASLT_MATMUL_DESC_POINTER_MODE) != CUBLASLT_POINTER_MODE_HOST ||
      operation.get<cudaDataType>(CUBLASLT_MATMUL_DESC_SCALE_TYPE) != CUDA_R_32F || !operation.readable() ||
      gemm.beta == nullptr) {
    return std::nullopt;
  }
  constexpr int kOfLt = -1;  // No M of the other kind of call, whose handle may be the same.
  return make_key(
      handle, kOfLt, a.get<int64_t>(CUBLASLT_MATRIX_LAYOUT_ROWS), a.get<int64_t>(CUBLASLT_MATRIX_LAYOUT_COLS),
      d.get<int64_t>(CUBLASLT_MATRIX_LAYOUT_COLS), d.get<int32_t>(CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT),
      operation.get<int32_t>(CUBLASLT_MATMUL_DESC_TRANSA),
      operation.get<int32_t>(CUBLASLT_MATMUL_DESC_TRANSB), a.get<int32_t>(CUBLASLT_MATRIX_LAYOUT_TYPE),
      d.get<int32_t>(CUBLASLT_MATRIX_LAYOUT_TYPE), read_scalar(gemm.beta, CUBLAS_COMPUTE_32F) != 0,
      operation.get<int32_t>(CUBLASLT_MATMUL_DESC_COMPUTE_TYPE),
      operation.get<int32_t>(CUBLASLT_MATMUL_DESC_EPILOGUE),
      operation.get<int32_t>(CUBLASLT_MATMUL_DESC_SM_COUNT_TARGET));
}

Translation translate(const Blas& blas, cublasHandle_t handle, BlasGemm gemm, cublasGemmAlgo_t algorithm,
                      const std::optional<vendor::Workspace>& workspace) {
  Request request{.may_allocate = !workspace};
  cublasPointerMode_t pointer_mode{};
  cublasMath_t math{};
  if (!ask(handle, blas.cublasGetStream_v2, request.stream) ||
      !ask(handle, blas.cublasGetPointerMode_v2, pointer_mode) ||
      !ask(handle, blas.cublasGetMathMode, math) ||
      !ask(handle, blas.cublasGetSmCountTarget, request.sm_target)) {
    return Fate::kDegenerate;
  }
  // Sums are always in fp32 here, and no input is f64.
  constexpr int kNoConcern = CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION | kEmulatedF64Math;
  const int mode = math & ~kNoConcern;
  if (mode == CUBLAS_PEDANTIC_MATH) return Fate::kPedantic;
  if (pointer_mode != CUBLAS_POINTER_MODE_HOST) return Fate::kPointerMode;
  if (algorithm != CUBLAS_GEMM_DEFAULT && algorithm != CUBLAS_GEMM_DEFAULT_TENSOR_OP) return Fate::kFeature;
  if (mode == kEmulatedF32Math && gemm.a.type == CUDA_R_32F) return Fate::kTypes;
  gemm.compute = compute_type_under(mode, algorithm, gemm);
  return complete(request, gemm, workspace.value_or(vendor::Workspace{}));
}

Translation translate(const Lt& lt, const LtGemm& given) {
  OperationAttributes operation(lt.cublasLtMatmulDescGetAttribute, given.operation);
  const LtMatrix a = read_matrix(lt, given.a, given.a_layout);
  const LtMatrix b = read_matrix(lt, given.b, given.b_layout);
  const LtMatrix c = read_matrix(lt, given.c, given.c_layout);
  const LtMatrix d = read_matrix(lt, given.d, given.d_layout);
  const auto transa = operation.get<cublasOperation_t>(CUBLASLT_MATMUL_DESC_TRANSA);
  BlasGemm gemm{.transa = transa,
                .transb = operation.get<cublasOperation_t>(CUBLASLT_MATMUL_DESC_TRANSB),
                .m = d.rows,
                .n = d.columns,
                .k = transa == CUBLAS_OP_N ? a.columns : a.rows,
                .alpha = given.alpha,
                .beta = given.beta,
                .a = a.matrix,
                .b = b.matrix,
                .c = c.matrix,
                .d = d.matrix,
                .compute = operation.get<cublasComputeType_t>(CUBLASLT_MATMUL_DESC_COMPUTE_TYPE),
                .batch = d.batch};
  if (!operation.readable()) return Fate::kDegenerate;
  const cudaDataType scalars = gemm.compute == CUBLAS_COMPUTE_16F ? CUDA_R_16F : CUDA_R_32F;
  if (operation.get<cudaDataType>(CUBLASLT_MATMUL_DESC_SCALE_TYPE) != scalars) return Fate::kTypes;
  if (operation.get<int32_t>(CUBLASLT_MATMUL_DESC_POINTER_MODE) != CUBLASLT_POINTER_MODE_HOST) {
    return Fate::kPointerMode;
  }
  const auto sm_target = operation.get<int32_t>(CUBLASLT_MATMUL_DESC_SM_COUNT_TARGET);
  const auto is_plain = [&](const LtMatrix* matrix) { return matrix->plain && matrix->batch == gemm.batch; };
  if (!std::ranges::all_of(std::array{&a, &b, &c, &d}, is_plain) || !is_plain_operation(operation) ||
      !read_epilogue(operation, gemm) || !operation.readable()) {
    return Fate::kFeature;
  }
  if (!a.is(gemm.m, gemm.k, gemm.transa) || !b.is(gemm.k, gemm.n, gemm.transb) || !c.is(gemm.m, gemm.n)) {
    return Fate::kDegenerate;
  }
  return complete({.stream = given.stream, .sm_target = sm_target}, gemm, given.workspace,
                  leaves_k_whole(lt, given));
}

}  // namespace tilehound::dropin
