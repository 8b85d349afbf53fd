/* One decoding step of a transformer, all layers in one launch, on Hopper GPUs. tilehound.h includes
 * this, and its rules hold here. */
#ifndef TILEHOUND_DECODE_H
#define TILEHOUND_DECODE_H

#include <tilehound/tilehound.h>

#ifdef __cplusplus
extern "C" {
#endif

/* For one new token of each sequence, with RMSNorm as the norm:
 *
 *   h += o(attention(rotate(q(norm(h))), rotate(k(norm(h))), v(norm(h))))
 *   h += down(activation(gate(norm(h))) * up(norm(h)))
 *
 * Matrices are dense, with a row for each output, as torch.nn.Linear has them. */
typedef struct tilehound_decoder_layer {
  const void* attention_norm;
  const void* q;
  const void* k;
  const void* v;
  const void* q_bias; /* Each of these five may be null. */
  const void* k_bias;
  const void* v_bias;
  const void* q_norm; /* Of each head, before the rotation. */
  const void* k_norm;
  const void* o;
  const void* attention_output_norm; /* Of o's result. Every layer has both output norms, or none has any. */
  const void* mlp_norm;
  const void* gate;
  const void* up;
  const void* down;
  const void* mlp_output_norm;
  int64_t window; /* A token sees at most this many keys, its own included. 0: all. */
  /* With experts: [experts, hidden]. `gate` is then [experts, 2 * intermediate, hidden], with each expert's
   * gate before its up, `up` is not used, and `down` is [experts, hidden, intermediate]. */
  const void* router;
  /* Those of FP8 matrices; see `scaling`. */
  const float* q_scales;
  const float* k_scales;
  const float* v_scales;
  const float* o_scales;
  const float* gate_scales;
  const float* up_scales;
  const float* down_scales;
} tilehound_decoder_layer;

/* A new token sees the cached keys from first_key up to its slot, where its own key and value are written.
 * With a slot outside the cache it sees only itself, and nothing is written. Other slots may hold anything.
 */
typedef struct tilehound_decode_cursor {
  int32_t first_key;
  int32_t slot;
  int32_t position; /* For the rotation. */
} tilehound_decode_cursor;

enum { TILEHOUND_GATE_SILU = 0, TILEHOUND_GATE_GELU_TANH = 1 };

/* `layers` is in host memory, and is copied. All other pointers are to device memory, and but for `cursors`
 * and the floats are aligned to 16 bytes. If tokens is 0, nothing is launched. */
typedef struct tilehound_decode_args {
  size_t struct_size;
  int32_t type;      /* F16 or BF16, of all but frequencies and cursors. */
  int32_t head_size; /* A multiple of 32, up to 256. */
  int64_t tokens;    /* Up to 64. Above 16, hidden, intermediate and heads * head_size are multiples of 64. */
  int64_t hidden;    /* A multiple of 32, up to 8,192. */
  int64_t intermediate; /* A multiple of 32. */
  int64_t heads;
  int64_t kv_heads;    /* Divides heads. */
  int64_t layer_count; /* 1 to 128. */
  const tilehound_decoder_layer* layers;
  const void* x; /* [tokens, hidden], dense: h before the first layer. */
  void* y;       /* The same after the last. It may be x. */
  const tilehound_decode_cursor*
      cursors; /* One for each token. A captured call may be replayed with others. */
  /* [layer, sequence, kv_head, capacity, head_size]. The last two are dense, and strides are in elements. */
  void* k_cache;
  void* v_cache;
  int64_t capacity;
  int64_t layer_stride;
  int64_t sequence_stride;
  int64_t head_stride;
  void* scratch; /* Always needed. */
  size_t scratch_bytes;

  /* The rest have defaults, which are zero. */
  int32_t activation;       /* TILEHOUND_GATE_SILU or TILEHOUND_GATE_GELU_TANH. */
  int32_t norm_offset;      /* 1: every norm multiplies by 1 + its weight, as Gemma's do. */
  float epsilon;            /* Of every norm. */
  float scale;              /* Of the logits. 0 means 1 / sqrt(head_size). */
  float softcap;            /* Logits become softcap * tanh(logit / softcap). 0: they stay. */
  int32_t rotary_size;      /* A head's first elements, which rotate. Even. */
  int32_t interleaved;      /* 1: element 2i rotates with the next. 0: i with i + rotary_size / 2. */
  float rotary_scale;       /* Multiplies the elements that rotate. 0 means 1. */
  const float* frequencies; /* [layer_count, rotary_size / 2], dense: each pair's radians a position. */
  /* With a vocabulary, logits = head(final_norm(y)), as [tokens, vocabulary]. */
  int64_t vocabulary;
  const void* final_norm;
  const void* head;
  void* logits;

  /* With a page table, the cache is paged as vLLM's is. k_cache is then [layer, page, kv_head, page_size, 2 *
   * head_size], with each key followed by its value, and v_cache is not used. sequence_stride is the pages'
   * stride, and a cursor's first_key and slot count a sequence's keys. `capacity` is how many a row of the
   * table covers. Entries outside 0 to pages - 1 are clamped, and only those of the keys that a token sees
   * are read. Sequences may share pages, but no token may see a slot that another of the same call writes. */
  const int32_t* page_table; /* [tokens, page_table_stride] */
  int64_t page_table_stride;
  int64_t pages;
  int64_t page_size; /* A multiple of 16. */

  /* The layers' seven matrices may be packed, all in one format other than 2:4. It then takes up to 16
   * tokens, and hidden, intermediate and heads * head_size are multiples of 64. */
  int32_t weight_format; /* TILEHOUND_PACKED_... */
  int32_t packed_head;   /* 1: the head has that format too. */

  /* With experts, each layer's MLP is the sum of the `top` for which router(norm(h)) is largest, each times
   * its softmax. A tie goes to the lowest. It then takes up to 16 tokens, and no packed weights. */
  int32_t experts;     /* Up to 512. */
  int32_t top;         /* Up to 16. */
  int32_t renormalise; /* 1: the softmax is over the chosen experts alone. */

  /* With TILEHOUND_SCALING_TENSOR, ROW or BLOCK, the seven matrices are finite e4m3, and each [N, K] has 1, N
   * or [N / 128, K / 128] dense scales. Their inputs are not rounded to FP8. It then takes up to 16 tokens
   * and no experts, and their sides are multiples of 64, or with blocks of 128. */
  int32_t scaling;
} tilehound_decode_args;

static inline tilehound_decode_args tilehound_default_decode_args(void) {
  tilehound_decode_args args;
  memset(&args, 0, sizeof args);
  args.struct_size = sizeof args;
  return args;
}

/* These two are as tilehound_gemm and tilehound_gemm_scratch_bytes. The kernel takes every SM of the context,
 * and starts only when all are free. */
TILEHOUND_API tilehound_status tilehound_decode(tilehound_context* context, const tilehound_decode_args* args,
                                                void* stream);

TILEHOUND_API tilehound_status tilehound_decode_scratch_bytes(tilehound_context* context,
                                                              const tilehound_decode_args* args,
                                                              size_t* bytes);

#ifdef __cplusplus
}
#endif

#endif
