/* The gradient of a grouped product's weights. tilehound.h includes this, and its rules hold here. */
#ifndef TILEHOUND_WEIGHT_GRADIENT_H
#define TILEHOUND_WEIGHT_GRADIENT_H

#include <tilehound/tilehound.h>

#ifdef __cplusplus
extern "C" {
#endif

/* d[g] = transpose(a[rows of g]) @ b[rows of g], summed in fp32, on Hopper. For weights [groups, N, K], `a`
 * is the result's gradient and `b` the input. A group's rows run from the previous group's end, or 0, to its
 * own. Ends that fall or exceed `rows` are clamped. An empty group gets zeros, and no other row is read.
 *
 * Pointers are to device memory, and the rows of a, b and d are aligned to 16 bytes. If d has no elements,
 * nothing is launched. */
typedef struct tilehound_weight_gradient_args {
  size_t struct_size;
  int32_t type; /* F16 or BF16. */
  int64_t rows;
  int64_t groups;
  int64_t height; /* A multiple of 8, */
  int64_t width;  /* like this. */
  const void* a;  /* [rows, height] */
  const void* b;  /* [rows, width] */
  const int32_t* group_ends;
  void* d;       /* [groups, height, width], dense. */
  void* scratch; /* At least TILEHOUND_WEIGHT_GRADIENT_SCRATCH_BYTES. */
  size_t scratch_bytes;

  /* The rest have defaults. */
  int64_t lda; /* Between rows, in elements. 0 means dense. */
  int64_t ldb;
} tilehound_weight_gradient_args;

#define TILEHOUND_WEIGHT_GRADIENT_SCRATCH_BYTES 16

static inline tilehound_weight_gradient_args tilehound_default_weight_gradient_args(void) {
  tilehound_weight_gradient_args args;
  memset(&args, 0, sizeof args);
  args.struct_size = sizeof args;
  return args;
}

/* As tilehound_gemm. */
TILEHOUND_API tilehound_status tilehound_weight_gradient(tilehound_context* context,
                                                         const tilehound_weight_gradient_args* args,
                                                         void* stream);

#ifdef __cplusplus
}
#endif

#endif
