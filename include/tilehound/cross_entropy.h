/* Cross-entropy and its gradient in one kernel. tilehound.h includes this, and its rules hold here. */
#ifndef TILEHOUND_CROSS_ENTROPY_H
#define TILEHOUND_CROSS_ENTROPY_H

#include <tilehound/tilehound.h>

#ifdef __cplusplus
extern "C" {
#endif

/* For each row, loss = log(sum(exp(logits))) - logits[label], and its gradient, which is
 * (softmax(logits) - one_hot(label)) * scale * weight. Both are 0 if the label is ignore_index, and otherwise
 * NaN if it is no class. Pointers are to device memory. If rows is 0, nothing is launched. */
typedef struct tilehound_cross_entropy_args {
  size_t struct_size;
  int32_t type; /* F16 or BF16, of the logits and the gradients. */
  int64_t rows;
  int64_t classes;
  const void* logits; /* Each row is aligned to 16 bytes. */
  int64_t stride;     /* Between rows, in elements. */
  const int64_t* labels;
  float* losses;

  /* The rest have defaults. */
  int64_t ignore_index; /* -100. */
  void* gradients;      /* Optional. They lie as the logits do, and may take their very place. */
  const float* weights; /* Optional: one for each row. They do not bear on the losses. */
  float scale;          /* 1. */
} tilehound_cross_entropy_args;

static inline tilehound_cross_entropy_args tilehound_default_cross_entropy_args(void) {
  tilehound_cross_entropy_args args;
  memset(&args, 0, sizeof args);
  args.struct_size = sizeof args;
  args.ignore_index = -100;
  args.scale = 1;
  return args;
}

/* As tilehound_gemm. It needs no scratch memory. */
TILEHOUND_API tilehound_status tilehound_cross_entropy(tilehound_context* context,
                                                       const tilehound_cross_entropy_args* args,
                                                       void* stream);

#ifdef __cplusplus
}
#endif

#endif
