/* Packed weights. Include <tilehound/tilehound.h>, which includes this.
 *
 * tilehound_pack turns a weight [N, K] into the layout that tilehound_gemm takes as `b` with that `b_format`.
 * One copy serves every M. A constant below names one layout for good, so store it with the bytes. */
#ifndef TILEHOUND_PACKED_H
#define TILEHOUND_PACKED_H

#include <tilehound/tilehound.h>

#ifdef __cplusplus
extern "C" {
#endif

/* A weight is its code times its group's scale, rounded once to A's type. Row scales multiply the sums. */
enum {
  TILEHOUND_PACKED_NONE = 0,
  /* (code - zero) * scale. A byte for each code and zero, from 0 to 15; without zeros, 8. The scales are of
   * A's type. The number must divide `group`, unless that is K or more. */
  TILEHOUND_PACKED_INT4_G32 = 1,
  TILEHOUND_PACKED_INT4_G64 = 2,
  TILEHOUND_PACKED_INT4_G128 = 3,
  TILEHOUND_PACKED_INT4_G32_ZEROS = 4,
  TILEHOUND_PACKED_INT4_G64_ZEROS = 5,
  TILEHOUND_PACKED_INT4_G128_ZEROS = 6,
  TILEHOUND_PACKED_MXFP4 = 7, /* A byte for each e2m1 code, and an E8M0 scale of at most 128 for each 32. */
  TILEHOUND_PACKED_NVFP4 = 8, /* The same codes, an e4m3 scale for each 16, and row scales. */
  TILEHOUND_PACKED_E4M3 = 9,  /* Finite FP8 codes, and row scales. */
  TILEHOUND_PACKED_E5M2 = 10,
  TILEHOUND_PACKED_E4M3_BLOCKS = 11, /* A float scale for each square of 128. */
  TILEHOUND_PACKED_LOSSLESS = 12,    /* The codes are any 16-bit numbers. */
  TILEHOUND_PACKED_SPARSE = 13,      /* 16-bit numbers, with at least two zeros in every four. */
  TILEHOUND_PACKED_SPARSE_FP8 = 14,  /* The same in FP8, for FP8 activations. */
  TILEHOUND_PACKED_MXFP4_WIDE = 15   /* MXFP4 with any scales, which is slower. */
};

/* All arrays are dense and row-major, and begin with the matrices. What a format lacks is null. */
typedef struct tilehound_pack_args {
  size_t struct_size;
  int32_t format;     /* TILEHOUND_PACKED_... */
  int32_t scale_type; /* For int4, TILEHOUND_F16 or TILEHOUND_BF16. */
  int32_t gpu;        /* The ordinal of the GPU that has all the arrays, or -1 for the host's memory. */
  int32_t reserved;   /* 0. */
  int64_t matrices;   /* 1 by default. A grouped product's stride_b is the `matrix_bytes` below. */
  int64_t n;
  int64_t k;
  int64_t group;     /* For int4, the columns that share a scale. The last group may be shorter. */
  void* codes;       /* [N, K] */
  void* scales;      /* [N, K / group], or for squares [N / 128, K / 128]; rounded up. */
  uint8_t* zeros;    /* As the scales. */
  float* row_scales; /* [N] */
  void* packed;      /* Aligned to 16 bytes; 128 is faster. */
  size_t packed_bytes;
} tilehound_pack_args;

static inline tilehound_pack_args tilehound_default_pack_args(void) {
  tilehound_pack_args args;
  memset(&args, 0, sizeof args);
  args.struct_size = sizeof args;
  args.matrices = 1;
  return args;
}

typedef struct tilehound_packed_size {
  size_t struct_size;
  size_t bytes;        /* Of all matrices. */
  size_t matrix_bytes; /* From one to the next. */
  /* 0 for a lossless weight that is better left dense: it would keep more than 80% of its size. */
  int32_t shrinks;
  int32_t reserved;
} tilehound_packed_size;

/* These two check every code and scale, and name the first that is wrong. They wait for `stream`, which must
 * not be capturing. On a GPU, their first use compiles a kernel. The first ignores `packed` and
 * `packed_bytes`. Without `codes`, it reads nothing, and gives the least size, which only a lossless weight
 * can exceed. */
TILEHOUND_API tilehound_status tilehound_measure_packed(const tilehound_pack_args* args,
                                                        tilehound_packed_size* size, void* stream);
TILEHOUND_API tilehound_status tilehound_pack(const tilehound_pack_args* args, void* stream);

/* Writes what was packed back into those of the arrays that are not null. A zero of a 2:4 weight may lose its
 * sign. It does not wait for `stream`. */
TILEHOUND_API tilehound_status tilehound_unpack(const tilehound_pack_args* args, void* stream);

#ifdef __cplusplus
}
#endif

#endif
