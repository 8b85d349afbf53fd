/* The gradients of fused attention, on Hopper GPUs. The rules of tilehound.h hold here. */
#ifndef TILEHOUND_ATTENTION_BACKWARD_H
#define TILEHOUND_ATTENTION_BACKWARD_H

#include <tilehound/attention.h>

#ifdef __cplusplus
extern "C" {
#endif

/* From dO, the gradient of O, to those of Q, K and V. Every row of these is written, with zeros if it had no
 * part in the forward pass. A call repeats bit for bit. If starts do not ascend, the gradients are undefined.
 *
 * All four have the type and the shape of their tensors, and are aligned as those are. The strides of dO may
 * be 0. Nothing may overlap dQ, dK or dV. If batch, heads or queries is 0, nothing is launched. */
typedef struct tilehound_attention_backward_args {
  size_t struct_size;
  /* The forward call, whose O and log-sum-exp are now inputs. It may not have a paged cache, and its scratch
   * memory is not used. Sinks count through the log-sum-exp, and get no gradient here. */
  const tilehound_attention_args* forward;
  const void* d_o;
  tilehound_strides d_o_strides;
  void* dq;
  tilehound_strides dq_strides;
  void* dk;
  tilehound_strides dk_strides;
  void* dv;
  tilehound_strides dv_strides;
  /* Required, with any content. It holds up to all of dQ in fp32, and at times dK and dV, so it may be far
   * more than TILEHOUND_MAX_SCRATCH_BYTES. */
  void* scratch;
  size_t scratch_bytes;
} tilehound_attention_backward_args;

static inline tilehound_attention_backward_args tilehound_default_attention_backward_args(void) {
  tilehound_attention_backward_args args;
  memset(&args, 0, sizeof args);
  args.struct_size = sizeof args;
  return args;
}

/* These two are as tilehound_attention and tilehound_attention_scratch_bytes. */
TILEHOUND_API tilehound_status tilehound_attention_backward(tilehound_context* context,
                                                            const tilehound_attention_backward_args* args,
                                                            void* stream);

TILEHOUND_API tilehound_status tilehound_attention_backward_scratch_bytes(
    tilehound_context* context, const tilehound_attention_backward_args* args, size_t* bytes);

#ifdef __cplusplus
}
#endif

#endif
