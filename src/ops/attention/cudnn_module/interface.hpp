// What libtilehound_cudnn.so offers. It holds cudnn-frontend, which is large and slow to compile, and only
// the referee opens it. It has its own C++ runtime, so only plain data and no exception may cross.
#pragma once

#include <cstddef>
#include <cstdint>

namespace tilehound::vendor {

// In elements. The elements of one head of one token are contiguous.
struct HeadStrides {
  int64_t batch = 0;
  int64_t head = 0;
  int64_t token = 0;
};

// Query i lies on the diagonal with key i (top left), or with key i + keys - queries (bottom right).
enum class Causal { kNo, kTopLeft, kBottomRight };

// O = softmax(scale * Q @ K^T + mask) @ V for each head of each sequence.
struct Attention {
  bool bf16 = false;  // Of Q, K, V and O; otherwise they are f16.
  int64_t batch = 1;
  int64_t heads = 1;
  int64_t kv_heads = 1;
  int64_t queries = 0;
  int64_t keys = 0;
  int64_t head_size = 0;
  float scale = 1;
  Causal causal = Causal::kNo;
  int64_t window = 0;  // With a causal mask, the keys that a query sees, its diagonal's included. 0: all.
  bool log_sum_exp = false;
  HeadStrides q;
  HeadStrides k;
  HeadStrides v;
  HeadStrides o;
};

// What may change from call to call. All are aligned to 16 bytes.
struct AttentionOperands {
  const void* q = nullptr;
  const void* k = nullptr;
  const void* v = nullptr;
  void* o = nullptr;
  float* log_sum_exp = nullptr;  // [batch, heads, queries], contiguous, natural logarithms.
};

// The distinct engines that cuDNN proposes for one Attention. Text lasts until the thread's next call.
class CudnnEngines {
 public:
  virtual ~CudnnEngines() = default;

  virtual size_t count() const = 0;
  virtual const char* name(size_t engine) const = 0;
  // Whether it compiled, and fits the workspace. Different engines may be built on different threads at once.
  virtual bool build(size_t engine, size_t workspace_bytes) = 0;
  // Null, or why cuDNN refused.
  virtual const char* attend(size_t engine, const AttentionOperands& operands, void* workspace) const = 0;
};

struct CudnnModule {
  static constexpr int kVersion = 1;
  int version;
  // Comes first. Takes dlopen's handles.
  void (*use_libraries)(void* cudnn, void* cuda_runtime);
  // The caller deletes the result. `handle` is a cudnnHandle_t, and must outlive it.
  CudnnEngines* (*propose)(void* handle, const Attention& attention);
};

}  // namespace tilehound::vendor
