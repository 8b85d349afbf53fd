// The contract between a decoding family and the host's one launcher. Host and device both include it.
//
// A family's source is compiled after a `struct Config` that holds `kind` (a DecodeKind) and one int for each
// knob. It defines, both extern "C":
//
//   __device__ const DecodeLaunch tilehound_launch;      how to launch it
//   __global__ void tilehound_kernel(DecodeParams);      launched cooperatively, with a block for each SM
//
// Stored cubins depend on the layout of these structs. DecodeLaunch and DecodeParams may grow at their ends;
// any other change needs a new kDecodeLaunchVersion.
#pragma once

#include "gemm/launch.h"

namespace tilehound {

// All that a kernel knows of its problem at compile time. For one new token of each sequence, a layer is
//
//   h += o(attention(rotate(q(norm(h))), rotate(k(norm(h))), v(norm(h))))
//   h += down(activation(gate(norm(h))) * up(norm(h)))
//
// With experts, the second line is a sum over the `top` of them for which router(norm(h)) is largest, each
// times its softmax. A tie goes to the lowest.
struct DecodeKind {
  Dtype type = Dtype::kBf16;  // Of the weights, the cache, the input and the outputs.
  int hidden = 0;             // This, intermediate and head_size are multiples of 32.
  int intermediate = 0;
  int heads = 0;
  int kv_heads = 0;  // Divides heads.
  int head_size = 0;
  int gelu = 0;          // The activation is GELU in its tanh form, and not SiLU.
  int output_norms = 0;  // The results of o and down are normalised before they are added.
  int paged = 0;         // The cache is in pages, with each key followed by its value.
  packed::Format format = packed::Format::kDense;  // Of the layers' matrices.
  int packed_head = 0;                             // The head has that format too.
  int experts = 0;                                 // Each is `intermediate` wide.
  int top = 0;
  // With scales, the layers' matrices are e4m3, as a product's B would be. Their inputs keep the type.
  Scaling scaling = Scaling::kNone;

  constexpr bool is_routed() const { return experts > 0; }
  constexpr int query_width() const { return heads * head_size; }
  constexpr int key_width() const { return kv_heads * head_size; }
  constexpr bool is_packed() const { return format != packed::Format::kDense; }
  constexpr bool is_fp8() const { return scaling != Scaling::kNone; }
  constexpr bool is_quantised() const { return is_packed() || is_fp8(); }
  constexpr int key_stride() const { return paged ? 2 * head_size : head_size; }

  bool operator==(const DecodeKind&) const = default;
};

constexpr int kMaxDecodeTokens = 64;
constexpr int kMaxDecodeLayers = 128;
constexpr int kMaxDecodeExperts = 512;
constexpr int kMaxDecodeTop = 16;
constexpr int kMaxDecodeBlocks = 192;
constexpr int kMaxDecodeRows = 1 << 22;  // Of any weight.

constexpr int kDecodeLaunchVersion = 4 << 16;

struct DecodeLaunch {
  int version = kDecodeLaunchVersion;
  DecodeKind kind;

  int threads = 0;
  int shared_bytes = 0;
  int tokens = 0;  // The most that it takes.
  int scratch_bytes = 0;
  int least_blocks = 1;
};

// Matrices are dense or packed, with a row for each output. Every pointer is aligned to 16 bytes.
struct DecodeLayer {
  const void* attention_norm;
  const void* q;
  const void* k;
  const void* v;
  const void* q_bias;  // Each of these five may be null.
  const void* k_bias;
  const void* v_bias;
  const void* q_norm;  // Of each head, before the rotation.
  const void* k_norm;
  const void* o;
  const void* attention_output_norm;
  const void* mlp_norm;
  const void* gate;
  const void* up;
  const void* down;
  const void* mlp_output_norm;
  i64 window;  // A token sees at most this many keys, its own included. 0 is no limit.
  // With experts, gate, up and down are the first one's. The next follow 2, 2 and 1 such matrices further on.
  const void* router;
  const float* q_scales;  // Of FP8 matrices, and aligned only as floats.
  const float* k_scales;
  const float* v_scales;
  const float* o_scales;
  const float* gate_scales;
  const float* up_scales;
  const float* down_scales;
};

// A new token sees the cached keys from first_key up to its slot, where its own key and value are written.
// With a slot outside the cache it sees only itself, and nothing is written.
struct DecodeCursor {
  int first_key;
  int slot;
  int position;
};

// In elements. A head's keys, or values, are dense. Paged, `sequence` is from one page to the next.
struct CacheStrides {
  i64 layer = 0;
  i64 sequence = 0;
  i64 head = 0;
};

// Entries outside 0 to pages - 1 are clamped.
struct PageTable {
  const int* entries = nullptr;
  i64 stride = 0;
  int pages = 0;
  Divisor page_size;  // A multiple of 16.
};

// The launcher zeroes this much at the start of scratch. The rest has arbitrary bytes on entry.
constexpr int kZeroedScratchBytes = 1024;

// After that the kernel leaves its experts, as ints of [layer_count, tokens, top], so that a check can follow
// them past a near-tie.
constexpr int kFirstChoice = kZeroedScratchBytes / sizeof(int);

// A weight map reaches every matrix with one K, wherever it lies. Its coordinates are an address's place in
// its span, in elements; a row from there on; and the span's number. Its boxes are swizzled by 128 bytes.
enum WeightMap { kOfHidden, kOfQueryWidth, kOfIntermediate, kWeightMaps };
constexpr int kWeightSpanBits = 30;
constexpr int kWeightBoxRows = 16;
constexpr int kWeightBoxK = 64;

struct DecodeParams {
  int tokens = 0;
  int layer_count = 0;
  int capacity = 0;    // Of the cache, in keys.
  int vocabulary = 0;  // 0 if there are no logits.
  int rotary_size = 0;
  int interleaved = 0;  // Element 2i rotates with the next, and not i with i + rotary_size / 2.
  float rotary_scale = 1;
  float epsilon = 0;
  float norm_offset = 0;  // Added to every norm's weight: 0 or 1.
  float scale = 1;
  float softcap = 0;    // 0 is none.
  int renormalise = 0;  // The experts' softmax is over the chosen ones alone.

  const void* x = nullptr;  // [tokens, hidden], dense.
  const DecodeCursor* cursors = nullptr;
  const float* frequencies = nullptr;  // [layer_count, rotary_size / 2], in radians a position.
  void* k_cache = nullptr;
  void* v_cache = nullptr;
  void* y = nullptr;       // The last layer's h. It may be x.
  void* logits = nullptr;  // [tokens, vocabulary]: head(final_norm(y)).
  void* scratch = nullptr;
  const void* final_norm = nullptr;  // Null without logits.
  const void* head = nullptr;
  CacheStrides cache_strides;
  PageTable page_table;

  DecodeLayer layers[kMaxDecodeLayers] = {};
  TensorMap weight_maps[kWeightMaps] = {};  // The launcher's.
};

}  // namespace tilehound
