/* tilehound's C API: tuned GEMM and attention for NVIDIA GPUs. C99, and no CUDA headers are needed.
 *
 * No function exits, prints or throws. All but tilehound_destroy may be called from many threads at once.
 *
 * Each struct begins with struct_size, which the caller sets to its sizeof. Fields are only ever appended, so
 * a program works with older and newer libraries: a field that the program lacks has its default, and one
 * that the library lacks must be zero on input, and is zero on output.
 */
#ifndef TILEHOUND_TILEHOUND_H
#define TILEHOUND_TILEHOUND_H

#include <stddef.h>
#include <stdint.h>
#include <string.h>

#if defined(__GNUC__)
#define TILEHOUND_API __attribute__((visibility("default")))
#else
#define TILEHOUND_API
#endif

#ifdef __cplusplus
extern "C" {
#endif

/* ---- Status ---- */

typedef int32_t tilehound_status;
enum {
  TILEHOUND_OK = 0,
  TILEHOUND_BAD_ARGUMENT = 1,
  TILEHOUND_UNSUPPORTED = 2, /* A type, size or field that this version does not handle. */
  TILEHOUND_UNAVAILABLE = 3, /* There is no driver, or no such GPU. */
  TILEHOUND_NO_KERNEL = 4,   /* No stored kernel takes the call, and none has been compiled for it. */
  TILEHOUND_OUT_OF_MEMORY = 5,
  TILEHOUND_GPU_ERROR = 6,
  TILEHOUND_STORAGE_ERROR = 7, /* The database or pack is missing, damaged or too new. */
  TILEHOUND_INTERNAL_ERROR = 8
};

/* Why this thread's latest failed call failed. Never null, and valid until its next failure. */
TILEHOUND_API const char* tilehound_last_error(void);

/* ---- Contexts ---- */

/* The kernels for one GPU. A call runs in its stream's CUDA context, a green one too, and so within that
 * context's SMs. The default stream is the current context's, or if that is not on this GPU, the primary
 * one's. */
typedef struct tilehound_context tilehound_context;

/* Whose winner is preferred where a problem was tuned in several timing modes. */
enum { TILEHOUND_MODE_MIXED = 0, TILEHOUND_MODE_OFFLINE = 1, TILEHOUND_MODE_SERVER = 2 };

/* What happens when a call has no winner. */
enum {
  TILEHOUND_COMPILE_DEFAULT = 0,    /* OFF for a pack, and otherwise SYNC. */
  TILEHOUND_COMPILE_SYNC = 1,       /* The call compiles tilehound's first choice. */
  TILEHOUND_COMPILE_BACKGROUND = 2, /* Another thread does, and a stored kernel stands in meanwhile. */
  TILEHOUND_COMPILE_OFF = 3         /* A stored kernel stands in. NVRTC is never loaded. */
};

/* Whether cuBLASLt runs the problems on which tuning found it faster, with an algorithm that sums in fp32. */
enum {
  TILEHOUND_CUBLASLT_DEFAULT = 0, /* OFF for a pack, and otherwise ON. */
  TILEHOUND_CUBLASLT_ON = 1,
  TILEHOUND_CUBLASLT_OFF = 2
};

/* Called on any thread, one warning at a time. It must not call tilehound. */
typedef void (*tilehound_warning_callback)(const char* message, void* user_data);

enum { TILEHOUND_MAX_SMS = 4096 };

/* Zero is every field's default. */
typedef struct tilehound_options {
  size_t struct_size;
  /* A database or pack; "" for none. Null means $TILEHOUND_DB, or else the default database if it exists. */
  const char* path;
  int32_t gpu;      /* CUDA's ordinal. */
  int32_t mode;     /* TILEHOUND_MODE_... */
  int32_t compile;  /* TILEHOUND_COMPILE_... */
  int32_t cublaslt; /* TILEHOUND_CUBLASLT_... */
  tilehound_warning_callback on_warning;
  void* user_data;
  /* Constraints, which every call keeps or else gets TILEHOUND_NO_KERNEL. Only winners that were tuned under
   * the same ones are used, and with any of them cuBLASLt is not. */
  int32_t sms;             /* The most SMs that a call may occupy. 0 means $TILEHOUND_SMS, or else all. */
  int32_t batch_invariant; /* 1: a row's bits do not depend on M. 0 means $TILEHOUND_BATCH_INVARIANT. */
} tilehound_options;

static inline tilehound_options tilehound_default_options(void) {
  tilehound_options options;
  memset(&options, 0, sizeof options);
  options.struct_size = sizeof options;
  return options;
}

/* Reads the database or pack once, and closes it. `options` may be null. On failure *context is null. */
TILEHOUND_API tilehound_status tilehound_create(const tilehound_options* options,
                                                tilehound_context** context);

/* Unloads the kernels: its calls must have finished, and graphs that captured them must not run again. Waits
 * for a background compile that has started. Null is ignored. */
TILEHOUND_API void tilehound_destroy(tilehound_context* context);

/* ---- GEMM ---- */

/* F32 inputs are multiplied exactly. TF32 inputs are floats too, which may be rounded to 10 bits of fraction.
 */
enum { TILEHOUND_F16 = 1, TILEHOUND_BF16 = 2, TILEHOUND_F32 = 3, TILEHOUND_TF32 = 4 };

/* FP8 inputs need scales, the TN layout, a K that is a positive multiple of 16, an alpha other than 0, and
 * pointers and strides of A and B that are multiples of 16 bytes. */
enum { TILEHOUND_E4M3 = 5, TILEHOUND_E5M2 = 6 };

/* What FP8 elements are multiplied by. */
enum {
  TILEHOUND_SCALING_NONE = 0,
  TILEHOUND_SCALING_TENSOR = 1, /* One scale for A, and one for B. */
  TILEHOUND_SCALING_ROW = 2,    /* One for each row of A, and each column of B. */
  TILEHOUND_SCALING_BLOCK = 3,  /* One for each 128 of K in a row of A, and each square of 128 in B. */
  TILEHOUND_SCALING_DYNAMIC =
      4 /* The same, but A has D's 16-bit type and no scales: the call quantises it. */
};

/* A scale is at data[matrix * batch_stride + line * line_stride + block * block_stride]. A line is a row of A
 * or a column of B; in B with block scales, 128 columns. A stride that does not apply is ignored. */
typedef struct tilehound_scales {
  const float* data;
  int64_t line_stride;
  int64_t block_stride; /* Along K. */
  int64_t batch_stride;
} tilehound_scales;

/* A layer whose outputs are D's columns from first_column on. All zero for none. */
typedef struct tilehound_sibling {
  int64_t first_column; /* A multiple of 64. */
  const void* b;        /* With the product's ldb. */
  const void* bias;     /* Null for none. */
} tilehound_sibling;

enum {
  TILEHOUND_LAYOUT_TN = 0, /* a[m * lda + k], b[n * ldb + k]: x @ w.T */
  TILEHOUND_LAYOUT_NN = 1, /* a[m * lda + k], b[k * ldb + n]: x @ w */
  TILEHOUND_LAYOUT_NT = 2, /* a[k * lda + m], b[k * ldb + n]: x.T @ g */
  TILEHOUND_LAYOUT_TT = 3  /* a[k * lda + m], b[n * ldb + k]: x.T @ w.T */
};

/* D[M,N] = alpha * A[M,K] @ B[K,N] + beta * C[M,N] + bias[N], summed in fp32 and rounded once.
 * `epilogue` puts another formula in the place of those two additions.
 *
 * C and D are row-major. Pointers are to device memory, and strides are in elements. C may be D, with the
 * same strides; nothing else may overlap D. If M, N or batch is 0, nothing is launched. If K or alpha is 0, A
 * and B are not read. If beta is 0, C is not read. */
typedef struct tilehound_gemm_args {
  size_t struct_size;
  int32_t a_type; /* F16, BF16, F32, TF32, E4M3 or E5M2. */
  int32_t b_type; /* The same as A's, or the other FP8 type. */
  int32_t d_type; /* F32, or A's if that has 16 bits; for FP8, F16 or BF16. Also that of C and the bias. */
  int32_t layout;
  int64_t m;
  int64_t n;
  int64_t k;
  const void* a;
  int64_t lda;
  const void* b;
  int64_t ldb;
  void* d;
  int64_t ldd;

  /* The rest have defaults, which are zero but for alpha and batch. */
  float alpha; /* 1 by default. */
  float beta;
  const void* c;
  int64_t ldc;
  const void* bias; /* Null for none. Every matrix of a batch gets the same. */
  int64_t batch;    /* 1 by default. */
  int64_t stride_a; /* From one matrix of a batch to the next. All but D's may be 0. */
  int64_t stride_b;
  int64_t stride_c;
  int64_t stride_d;
  /* Optional working memory, aligned to 16 bytes, with any content. It is the call's until the call has
   * finished on the GPU. With too little, the call gets the best kernel that needs none. */
  void* scratch;
  size_t scratch_bytes;

  /* Steps such as "bias+gelu_tanh" or "swiglu", or an expression such as "silu(acc + bias) + residual", where
   * acc is alpha * A @ B and residual is beta * C. Beta, bias and the two fields below are set exactly if it
   * uses them. With a gated pair, N counts both halves of B and of the bias, and C and D have N / 2 columns.
   * The text is the caller's again when the call returns. Null for none. */
  const char* epilogue;
  const float* row_scale;    /* One for each row of D, through the whole batch. */
  const float* column_scale; /* One for each column of D. */

  int32_t scaling;           /* TILEHOUND_SCALING_... */
  int32_t fast_accumulation; /* 1: FP8's sums stay in the tensor cores' 14 bits. Not with block scales. */
  tilehound_scales a_scales;
  tilehound_scales b_scales;

  /* If not null, the product is grouped: `batch` counts the matrices of B, at most 512, and there is one A, C
   * and D, whose batch strides are ignored. B's matrix g multiplies the rows from group_ends[g - 1], or 0, up
   * to group_ends[g]. Later rows of D are left as they are, and ends that fall or exceed M are clamped. The
   * ends are in device memory, and only the kernel reads them. The layout is TN or NN. */
  const int32_t* group_ends;
  int64_t stride_bias; /* From one group's bias to the next. 0 without groups. */

  /* A 16-bit gated pair whose halves lie apart, in either order: `b` and `bias` are then the gate's half, and
   * these the up projection's, with the same strides. Null where that half follows the gate's. */
  const void* b_up;
  const void* bias_up;

  int32_t batch_invariant; /* 1: as the option of that name, for this call alone. K is then never split. */
  int32_t reserved;        /* 0. */

  /* Up to three layers with one input, such as Q, K and V, as one product. N counts the columns of all, and
   * `b` and `bias` are the first one's. Only for 16-bit weights that are contiguous in K, with no epilogue
   * but biases, on Hopper. N is a multiple of 64. A plan calls these operands b_second, bias_second, b_third
   * and bias_third. */
  tilehound_sibling siblings[2];

  /* TILEHOUND_PACKED_...: `b` and `b_up` come from tilehound_pack. b_type is what they expand to, ldb is
   * ignored, and stride_b is in bytes. It needs Hopper, the TN layout, a K that is a positive multiple of 8,
   * an A that is aligned to 16 bytes, and groups or a batch of 1. A gated pair's halves are multiples of 16.
   */
  int32_t b_format;
  int32_t reserved_too; /* 0. */
} tilehound_gemm_args;

static inline tilehound_gemm_args tilehound_default_gemm_args(void) {
  tilehound_gemm_args args;
  memset(&args, 0, sizeof args);
  args.struct_size = sizeof args;
  args.alpha = 1;
  args.batch = 1;
  return args;
}

/* Puts the product on `stream`, a cudaStream_t or CUstream, which may be capturing a graph. Only the first
 * call that needs a kernel compiles or loads it; later calls do not allocate, wait or synchronise. */
TILEHOUND_API tilehound_status tilehound_gemm(tilehound_context* context, const tilehound_gemm_args* args,
                                              void* stream);

/* The two queries below prepare the call's kernel as tilehound_gemm would, but launch and count nothing. They
 * look at a pointer only for its alignment, so A, B, C, D and the scales may be null. */

/* No call but tilehound_moe and attention's backward pass has a use for more scratch memory than this. */
#define TILEHOUND_MAX_SCRATCH_BYTES ((size_t)64 << 20)

/* The scratch memory with which the call gets its best kernel. The call's own scratch fields are ignored. */
TILEHOUND_API tilehound_status tilehound_gemm_scratch_bytes(tilehound_context* context,
                                                            const tilehound_gemm_args* args, size_t* bytes);

/* Where a call's kernel comes from. */
enum {
  TILEHOUND_SOURCE_NONE = 0,         /* Nothing is launched. */
  TILEHOUND_SOURCE_WINNER = 1,       /* The winner of this very problem. */
  TILEHOUND_SOURCE_RANGE = 2,        /* The winner of a larger M, whose range covers the call. */
  TILEHOUND_SOURCE_FIRST_CHOICE = 3, /* A shipped winner, or the policy's or cost model's choice. */
  TILEHOUND_SOURCE_STAND_IN = 4,     /* Another problem's winner, or a pack's general kernel. */
  TILEHOUND_SOURCE_CUBLASLT = 5
};

/* Why a call does not get a winner. */
enum {
  TILEHOUND_MISS_NONE = 0,
  TILEHOUND_MISS_UNTUNED = 1,      /* The problem has no winner on this GPU, at any M. */
  TILEHOUND_MISS_OUT_OF_RANGE = 2, /* It has, but none covers this M. */
  TILEHOUND_MISS_OPERANDS = 3,     /* The winner cannot take these pointers, strides or SMs. */
  TILEHOUND_MISS_SCRATCH = 4,      /* The winner needs more scratch memory. */
  TILEHOUND_MISS_SLOWER = 5 /* With TILEHOUND_PLAN_TUNED_ONLY: the untuned baseline beats the winner. */
};

typedef struct tilehound_choice {
  size_t struct_size;
  int32_t source;       /* TILEHOUND_SOURCE_... */
  int32_t miss;         /* TILEHOUND_MISS_... */
  const char* config;   /* As the CLI prints it, or "cublaslt", or "". It lives as long as the context. */
  size_t scratch_bytes; /* How much of the call's scratch memory is used. */
  /* Nine times in ten, a first choice takes expected_us to within a factor of 1 + margin. Both are 0 for
   * another source, and where the policy was not tested on such calls on this GPU model. */
  double expected_us;
  double margin;
} tilehound_choice;

/* What the call would get now. */
TILEHOUND_API tilehound_status tilehound_gemm_choice(tilehound_context* context,
                                                     const tilehound_gemm_args* args,
                                                     tilehound_choice* choice);

typedef struct tilehound_winner {
  size_t struct_size;
  int32_t source; /* TILEHOUND_SOURCE_WINNER, _RANGE or _NONE. */
  int32_t miss;   /* TILEHOUND_MISS_... */
  /* The time of what cuBLAS runs without tuning, over the winner's, at the tuned M. 0 if not measured. */
  double speedup;
  double noise; /* A speedup this close to 1 is a tie. */
} tilehound_winner;

/* Whether a winner takes the call, given enough scratch memory, and how it fared. It is for callers who would
 * otherwise turn to cuBLAS, so it compiles, loads and counts nothing, and below a winner's M it goes only as
 * far as the measurements show the winner to be no slower. A, B, C and D may be null. */
TILEHOUND_API tilehound_status tilehound_gemm_winner(const tilehound_context* context,
                                                     const tilehound_gemm_args* args,
                                                     tilehound_winner* winner);

/* The time of what cuBLAS runs without tuning, over the first choice's. Each bound holds nine times in ten.
 * Both are 0 where the policy was not tested on such calls on this GPU model. */
typedef struct tilehound_forecast {
  size_t struct_size;
  double least_speedup;
  double most_speedup;
} tilehound_forecast;

/* What to expect of the call's first choice. It compiles nothing, and takes about as long as choosing does.
 * A, B, C and D may be null. */
TILEHOUND_API tilehound_status tilehound_gemm_forecast(const tilehound_context* context,
                                                       const tilehound_gemm_args* args,
                                                       tilehound_forecast* forecast);

/* ---- Plans ---- */

/* A call that has been validated and routed once. Running it takes only pointers and a stream. */
typedef struct tilehound_plan tilehound_plan;

enum {
  /* For a caller with a library of its own to turn to: nothing is compiled, and the call gets a kernel only
   * if a winner supports it and is no slower than the untuned baseline. Otherwise the plan's source is
   * TILEHOUND_SOURCE_NONE, and its miss says why. */
  TILEHOUND_PLAN_TUNED_ONLY = 1
};

/* Validates a call of `operation`, such as "gemm" with a tilehound_gemm_args. It needs no GPU. */
TILEHOUND_API tilehound_status tilehound_check(const char* operation, const void* args);

/* `args` have pointers like those that it will run with, which are not followed. Their scratch fields are
 * ignored: `choice` says how much scratch memory the plan needs. The context must outlive the plan. */
TILEHOUND_API tilehound_status tilehound_plan_create(tilehound_context* context, const char* operation,
                                                     const void* args, int32_t flags, tilehound_plan** plan,
                                                     tilehound_choice* choice);

/* The name of an operation's operand, such as "a"; null after its last. */
TILEHOUND_API const char* tilehound_operand_name(const char* operation, size_t index);

/* `operands` has a pointer for each of those names. One that the plan does not use is ignored. The others
 * must be aligned as well as when it was made, up to 16 bytes. As tilehound_gemm, it does not allocate or
 * wait. */
TILEHOUND_API tilehound_status tilehound_plan_run(const tilehound_plan* plan, const void* const* operands,
                                                  void* scratch, void* stream);

/* Its runs need not have finished. Null is ignored. */
TILEHOUND_API void tilehound_plan_destroy(tilehound_plan* plan);

/* ---- Statistics ---- */

/* Calls since the context was made. A captured call counts once, however often its graph runs. */
typedef struct tilehound_stats {
  size_t struct_size;
  /* By source. */
  uint64_t empty;
  uint64_t winner;
  uint64_t range;
  uint64_t first_choice;
  uint64_t stand_in;
  uint64_t cublaslt;
  uint64_t no_kernel; /* Those that returned TILEHOUND_NO_KERNEL. */
  /* By miss. These add up to first_choice + stand_in + no_kernel. */
  uint64_t miss_untuned;
  uint64_t miss_out_of_range;
  uint64_t miss_operands;
  uint64_t miss_scratch;
  /* Not calls, but kernels: those that came from the compiler or its cache. */
  uint64_t kernels_compiled;
} tilehound_stats;

TILEHOUND_API tilehound_status tilehound_get_stats(const tilehound_context* context, tilehound_stats* stats);

#ifdef __cplusplus
}
#endif

#include <tilehound/attention.h>
#include <tilehound/cross_entropy.h>
#include <tilehound/decode.h>
#include <tilehound/moe.h>
#include <tilehound/packed.h>
#include <tilehound/weight_gradient.h>

#endif
