/* A mixture-of-experts layer, from tokens and their routing to its output, on Hopper GPUs. tilehound.h
 * includes this, and its rules hold here. */
#ifndef TILEHOUND_MOE_H
#define TILEHOUND_MOE_H

#include <tilehound/tilehound.h>

#ifdef __cplusplus
extern "C" {
#endif

enum {
  TILEHOUND_MOE_SWIGLU = 0,
  TILEHOUND_MOE_GEGLU = 1,
  TILEHOUND_MOE_GEGLU_TANH = 2,
  TILEHOUND_MOE_RELU2 = 3 /* relu(up)^2, with no gate. */
};

enum {
  TILEHOUND_EXPERTS_PLAIN = 0, /* Of the layer's type. */
  TILEHOUND_EXPERTS_FP8 = 1    /* e4m3, with an f32 scale for each 128 x 128. */
};

/* One weight of all experts. Strides are in elements, and are multiples of 16 bytes. 0 means dense. */
typedef struct tilehound_experts {
  const void* data; /* [experts, outputs, inputs], or transposed [experts, inputs, outputs]. */
  int64_t row_stride;
  int64_t expert_stride;
  const void* bias;   /* [experts, outputs], dense, of the layer's type. It may be null. */
  const void* scales; /* FP8: [experts, outputs / 128, inputs / 128], dense. */
} tilehound_experts;

/*   y[t] = sum over j of expert_weights[t, j] * down[e](activation(gate[e](x[t])) * up[e](x[t])),
 *
 * where e = expert_ids[t, j]. An id that is no expert's, such as -1, adds nothing, whatever its weight. Ids
 * may repeat. Sums are in fp32 and in a fixed order; each product's result, and the activation's, is rounded
 * to the type. With FP8 weights, each product's input is also rounded to e4m3, with a scale for each 128
 * elements.
 *
 * All pointers are to device memory, so a captured call may be replayed with other routing. x, y and the
 * weights are aligned to 16 bytes. If tokens is 0, nothing is launched. */
typedef struct tilehound_moe_args {
  size_t struct_size;
  int32_t type;               /* F16 or BF16. */
  int32_t top;                /* Ids for each token: 1 to 64. */
  int64_t tokens;             /* Times top, up to 2^24. */
  int64_t experts;            /* 1 to 512. */
  int64_t hidden;             /* A multiple of 8, or of 128 with FP8, up to 65,536. */
  int64_t intermediate;       /* The same. */
  const void* x;              /* [tokens, hidden] */
  void* y;                    /* The same, dense. It may be x. */
  const void* expert_ids;     /* [tokens, top], dense. */
  const void* expert_weights; /* The same. */
  tilehound_experts gate_up;  /* From hidden to 2 * intermediate, or without a gate to intermediate. */
  tilehound_experts down;
  void* scratch; /* Always needed. It grows with the tokens, also past TILEHOUND_MAX_SCRATCH_BYTES. */
  size_t scratch_bytes;

  /* The rest have defaults, which are zero. */
  int64_t x_stride;    /* From token to token, as the weights' strides. */
  int32_t wide_ids;    /* 1: the ids are int64. 0: int32. */
  int32_t weight_type; /* Of expert_weights: F16, BF16 or F32. 0 means F32. */
  int32_t activation;  /* A TILEHOUND_MOE_ constant. */
  int32_t format;      /* A TILEHOUND_EXPERTS_ constant, for both weights. */
  int32_t interleaved; /* 1: output 2i is a gate, and the next its up. 0: all gates come first. */
  int32_t transposed;  /* 1: both weights are. Only plain ones can be. */
  float limit;         /* A gate is at most this, and an up within plus and minus this. 0: no limit. */
  float gate_scale;    /* SwiGLU becomes gate * sigmoid(gate_scale * gate). 0 means 1. */
  float up_offset;     /* Added to each up, after the limit. */
  int32_t ranks;       /* A hint: only one id in so many is of an expert here. 0 means 1. */
  /* A TILEHOUND_PACKED_ constant, but no lossless or sparse one: both weights come from tilehound_pack, with
   * a matrix for each expert. Then `format` is plain, the widths are multiples of 16, and expert_stride is in
   * bytes. */
  int32_t packed;
  int32_t reserved; /* 0. */
} tilehound_moe_args;

static inline tilehound_moe_args tilehound_default_moe_args(void) {
  tilehound_moe_args args;
  memset(&args, 0, sizeof args);
  args.struct_size = sizeof args;
  return args;
}

/* These two are as tilehound_gemm and tilehound_gemm_scratch_bytes. */
TILEHOUND_API tilehound_status tilehound_moe(tilehound_context* context, const tilehound_moe_args* args,
                                             void* stream);

TILEHOUND_API tilehound_status tilehound_moe_scratch_bytes(tilehound_context* context,
                                                           const tilehound_moe_args* args, size_t* bytes);

/* Chooses each token's `top` experts by their scores, which are the softmax of its logits or each one's
 * sigmoid, in fp32. The best comes first, and a tie goes to the lowest id. A token's ids are always distinct
 * experts, even if its logits are NaN. All pointers are to device memory. If tokens is 0, nothing is
 * launched. */
typedef struct tilehound_route_args {
  size_t struct_size;
  int32_t type;         /* Of the logits: F16, BF16 or F32. */
  int32_t top;          /* 1 to 32. */
  int64_t tokens;       /* Up to 2^24. */
  int64_t experts;      /* 1 to 512. */
  const void* logits;   /* [tokens, experts] */
  void* expert_ids;     /* [tokens, top], dense. */
  void* expert_weights; /* The same: the scores of those that were chosen. */

  /* The rest have defaults, which are zero. */
  int64_t logits_stride; /* From token to token, in elements. 0 means dense. */
  int32_t wide_ids;      /* These two are as in tilehound_moe_args. */
  int32_t weight_type;
  int32_t sigmoid;     /* 1, or 0 for the softmax. */
  int32_t renormalise; /* 1: a token's weights are divided by their sum. */
  float scale;         /* Then multiplies them. 0 means 1. */
  int32_t groups;      /* Of neighbouring experts: up to 32, and a divisor. 0 means 1. */
  int32_t top_groups;  /* Only experts of the best so many are chosen. 0 means all. */
  int32_t group_top;   /* A group's score is the sum of its best 1 or 2. 0 means 1. */
  const float* bias;   /* [experts]. Added to the scores for both choices, and not for the weights. */
} tilehound_route_args;

static inline tilehound_route_args tilehound_default_route_args(void) {
  tilehound_route_args args;
  memset(&args, 0, sizeof args);
  args.struct_size = sizeof args;
  return args;
}

TILEHOUND_API tilehound_status tilehound_route(tilehound_context* context, const tilehound_route_args* args,
                                               void* stream);

#ifdef __cplusplus
}
#endif

#endif
