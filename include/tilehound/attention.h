/* Fused attention, on Hopper GPUs. tilehound.h includes this, and its rules hold here. */
#ifndef TILEHOUND_ATTENTION_H
#define TILEHOUND_ATTENTION_H

#include <tilehound/tilehound.h>

#ifdef __cplusplus
extern "C" {
#endif

/* In elements. The elements of one head of one token are contiguous. */
typedef struct tilehound_strides {
  int64_t batch; /* Not used with variable lengths. */
  int64_t head;
  int64_t token;
} tilehound_strides;

/* Which key lies on the diagonal with query i. It matters only if there are not as many keys as queries. */
enum {
  TILEHOUND_TOP_LEFT = 0,    /* Key i, as in PyTorch. */
  TILEHOUND_BOTTOM_RIGHT = 1 /* Key i + keys - queries, as in FlashAttention, and as a KV cache needs. */
};

/* O = softmax(scale * Q @ K^T, over the visible keys) @ V, for each head of each sequence. A query that sees
 * no key gives zeros, and a key that no query sees has no effect.
 *
 * Pointers are to device memory. Q, K, V and O, and their strides, are aligned to 16 bytes. The strides of Q,
 * K and V may be 0. Nothing may overlap O or the log-sum-exp. If batch, heads or queries is 0, nothing is
 * launched. */
typedef struct tilehound_attention_args {
  size_t struct_size;
  int32_t type;      /* F16 or BF16, of Q, K, V and O. */
  int32_t head_size; /* A multiple of 8, up to 256. */
  int64_t batch;
  int64_t heads;
  int64_t kv_heads; /* Divides heads. Head h of Q uses head h / (heads / kv_heads) of K and V. */
  int64_t queries;  /* Of each sequence. With variable lengths, the most that one has, as a hint for speed. */
  int64_t keys;     /* The same. At least 1. */
  const void* q;
  tilehound_strides q_strides;
  const void* k;
  tilehound_strides k_strides;
  const void* v;
  tilehound_strides v_strides;
  void* o;
  tilehound_strides o_strides;

  /* The rest have defaults, which are zero. */
  float scale;       /* Not negative. 0 means 1 / sqrt(head_size). */
  int32_t causal;    /* 1: a query sees no key past its diagonal. */
  int32_t alignment; /* TILEHOUND_TOP_LEFT or TILEHOUND_BOTTOM_RIGHT. */
  int32_t window;    /* A query sees only the keys that are less than this far from its diagonal. 0: all. */
  /* Variable lengths: both or neither. Each is batch + 1 ascending token numbers, from 0 to at most the
   * total. Sequence b has the tokens from starts[b] up to starts[b + 1], and may have none. The GPU reads
   * them unchecked, so a captured call may be replayed with other lengths. */
  const int32_t* query_starts;
  const int32_t* key_starts;
  int64_t total_queries; /* The tokens that Q and O have room for. */
  int64_t total_keys;    /* Those of K and V. */
  /* Optional: each query's log(sum(exp(logit))), or minus infinity if it sees no key. */
  float* lse;
  tilehound_strides lse_strides;
  /* As in tilehound_gemm_args. With it, a few queries against many keys are spread over the whole GPU. */
  void* scratch;
  size_t scratch_bytes;

  /* A logit becomes softcap * tanh(logit / softcap), before the mask. 0: no cap. */
  float softcap;
  /* Optional: one more logit for each head, which takes its share of the weight and has no value. It is
   * neither scaled nor capped, and counts in the log-sum-exp. */
  int32_t sinks_type; /* F32, which 0 means too, or `type`. */
  const void* sinks;
  /* Optional, and not with variable lengths: [batch, 2], each sequence's first key and its end. Keys outside
   * are hidden, and may be NaN. TILEHOUND_BOTTOM_RIGHT aligns the last query with the last key of the range;
   * TILEHOUND_TOP_LEFT still counts from key 0. The GPU reads them, and clips them to the tensor. */
  const int32_t* key_ranges;

  /* Optional: a paged cache. K and V then have `pages` pages of `page_size` tokens, and their `batch` stride
   * is that between pages. Sequence b has key_lengths[b] keys, and its key j is token j % page_size of the
   * page block_table[b * block_table_stride + j / page_size]. Set query_starts and total_queries too, but not
   * key_starts; `keys` is a hint for speed, and the alignment is always TILEHOUND_BOTTOM_RIGHT.
   *
   * Tokens past a sequence's end or before its window may be NaN, and entries of the table that no query
   * needs may hold anything. Whatever the tables hold, nothing outside the tensors is read. */
  const int32_t* block_table;
  int64_t block_table_stride;
  int64_t block_table_width; /* The entries of a row. */
  const int32_t* key_lengths;
  int64_t pages;
  int32_t page_size;  /* A multiple of 16. */
  int32_t cache_type; /* Of K and V: `type`, which 0 means too, or E4M3 if head_size is a multiple of 16. */
  float k_scale;      /* K and V are what the cache holds, times these. 0 means 1. */
  float v_scale;
  /* Optional, in device memory: one more factor of each. If k_factor is not positive, the result may be NaN.
   */
  const float* k_factor;
  const float* v_factor;
} tilehound_attention_args;

static inline tilehound_attention_args tilehound_default_attention_args(void) {
  tilehound_attention_args args;
  memset(&args, 0, sizeof args);
  args.struct_size = sizeof args;
  return args;
}

/* These three are as tilehound_gemm, tilehound_gemm_scratch_bytes and tilehound_gemm_choice, with the keys in
 * the place of M. */
TILEHOUND_API tilehound_status tilehound_attention(tilehound_context* context,
                                                   const tilehound_attention_args* args, void* stream);

TILEHOUND_API tilehound_status tilehound_attention_scratch_bytes(tilehound_context* context,
                                                                 const tilehound_attention_args* args,
                                                                 size_t* bytes);

TILEHOUND_API tilehound_status tilehound_attention_choice(tilehound_context* context,
                                                          const tilehound_attention_args* args,
                                                          tilehound_choice* choice);

#ifdef __cplusplus
}
#endif

#include <tilehound/attention_backward.h>

#endif
