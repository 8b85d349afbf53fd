// The C API for Python. Tensors arrive as addresses; tilehound/_native.pyi describes each name.
#include <nanobind/nanobind.h>
#include <nanobind/stl/array.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <mutex>
#include <set>
#include <tilehound/tilehound.hpp>
#include <utility>

namespace nb = nanobind;
using namespace nb::literals;

namespace {

using Address = uintptr_t;
using Args = tilehound_gemm_args;
using Attention = tilehound_attention_args;

// Compiling takes a while, and a launch waits when the stream's queue is full.
using WithoutGil = nb::call_guard<nb::gil_scoped_release>;

void* pointer(Address address) { return reinterpret_cast<void*>(address); }

Args placed(Args call, Address a, Address b, Address c, Address bias, Address d) {
  call.a = pointer(a);
  call.b = pointer(b);
  call.c = pointer(c);
  call.bias = pointer(bias);
  call.d = pointer(d);
  return call;
}

class Gpu {
 public:
  Gpu(int ordinal, const std::optional<std::string>& path, int32_t mode, int32_t sms, bool batch_invariant)
      : context_({.struct_size = sizeof(tilehound_options),
                  .path = path ? path->c_str() : nullptr,
                  .gpu = ordinal,
                  .mode = mode,
                  .cublaslt = TILEHOUND_CUBLASLT_OFF,  // PyTorch is the way to cuBLAS here.
                  .on_warning = keep_warning,
                  .user_data = this,
                  .sms = sms,
                  .batch_invariant = int32_t{batch_invariant}}) {}

  tilehound_winner winner(const Args& call, Address a, Address b, Address c, Address bias, Address d) const {
    return context_.winner(placed(call, a, b, c, bias, d));
  }

  size_t prepare(const Args& call, Address a, Address b, Address c, Address bias, Address d) const {
    return context_.scratch_bytes(placed(call, a, b, c, bias, d));
  }

  void launch(const Args& call, Address a, Address b, Address c, Address bias, Address d, Address scratch,
              size_t scratch_bytes, Address stream) const {
    Args args = placed(call, a, b, c, bias, d);
    args.scratch = pointer(scratch);
    args.scratch_bytes = scratch_bytes;
    context_.gemm(args, pointer(stream));
  }

  // The last three addresses are those of A's scales, B's scales and the groups' ends.
  void launch_fused(Args call, const std::array<Address, 8>& at, Address scratch, size_t scratch_bytes,
                    Address stream) const {
    call.a_scales.data = static_cast<const float*>(pointer(at[5]));
    call.b_scales.data = static_cast<const float*>(pointer(at[6]));
    call.group_ends = static_cast<const int32_t*>(pointer(at[7]));
    launch(call, at[0], at[1], at[2], at[3], at[4], scratch, scratch_bytes, stream);
  }

  size_t prepare_attention(const Attention& call) const { return context_.attention_scratch_bytes(call); }

  void attend(Attention call, Address scratch, size_t scratch_bytes, Address stream) const {
    call.scratch = pointer(scratch);
    call.scratch_bytes = scratch_bytes;
    context_.attention(call, pointer(stream));
  }

  nb::dict stats() const {
    const tilehound_stats stats = context_.stats();
    nb::dict counts;
    counts["winner"] = stats.winner;
    counts["range"] = stats.range;
    counts["first_choice"] = stats.first_choice;
    counts["stand_in"] = stats.stand_in;
    counts["kernels_compiled"] = stats.kernels_compiled;
    return counts;
  }

  std::vector<std::string> take_warnings() {
    const std::lock_guard lock(mutex_);
    return std::exchange(warnings_, {});
  }

 private:
  // It runs without the GIL, so Python collects the messages afterwards.
  static void keep_warning(const char* message, void* user_data) {
    Gpu& gpu = *static_cast<Gpu*>(user_data);
    const std::lock_guard lock(gpu.mutex_);
    gpu.warnings_.emplace_back(message);
  }

  std::mutex mutex_;
  std::vector<std::string> warnings_;
  tilehound::Context context_;  // Last, because it warns while it is made.
};

void make_call(Args* call, int32_t dtype, int32_t layout, int64_t batch, int64_t m, int64_t n, int64_t k,
               int64_t lda, int64_t ldb, int64_t ldc, int64_t stride_a, int64_t stride_b, int64_t stride_c,
               float alpha, float beta) {
  *call = {.struct_size = sizeof(Args),
           .a_type = dtype,
           .b_type = dtype,
           .d_type = dtype,
           .layout = layout,
           .m = m,
           .n = n,
           .k = k,
           .lda = lda,
           .ldb = ldb,
           .ldd = n,
           .alpha = alpha,
           .beta = beta,
           .ldc = ldc,
           .batch = batch,
           .stride_a = stride_a,
           .stride_b = stride_b,
           .stride_c = stride_c,
           .stride_d = m * n};
}

void set_epilogue(Args& call, const std::string& text, int64_t columns) {
  static auto& texts = *new std::set<std::string>;  // The GIL guards it.
  call.epilogue = texts.insert(text).first->c_str();
  call.ldd = columns;
  call.stride_d = call.m * columns;
}

// Along the batch, the lines and the blocks.
using ScaleStrides = std::array<int64_t, 3>;

void set_scales(Args& call, int32_t b_type, int32_t d_type, int32_t scaling, bool fast, const ScaleStrides& a,
                const ScaleStrides& b) {
  call.b_type = b_type;
  call.d_type = d_type;
  call.scaling = scaling;
  call.fast_accumulation = int32_t{fast};
  call.a_scales = {nullptr, a[1], a[2], a[0]};
  call.b_scales = {nullptr, b[1], b[2], b[0]};
}

void set_groups(Args& call, int64_t groups, int64_t stride_bias) {
  static constexpr int32_t kNeverRead = 0;  // It makes a query grouped. A launch brings the real ends.
  call.group_ends = &kNeverRead;
  call.batch = groups;
  call.stride_bias = stride_bias;
}

void bind_call(nb::module_& module) {
  nb::class_<Args>(module, "Call")
      .def("__init__", make_call, nb::kw_only(), "dtype"_a, "layout"_a, "batch"_a, "m"_a, "n"_a, "k"_a,
           "lda"_a, "ldb"_a, "ldc"_a, "stride_a"_a, "stride_b"_a, "stride_c"_a, "alpha"_a, "beta"_a)
      .def("set_epilogue", set_epilogue)
      .def("set_scales", set_scales)
      .def("set_groups", set_groups)
      .def("__bytes__", [](const Args& call) { return nb::bytes(&call, sizeof call); })
      .def_ro("dtype", &Args::a_type)
      .def_ro("layout", &Args::layout)
      .def_ro("batch", &Args::batch)
      .def_ro("m", &Args::m)
      .def_ro("n", &Args::n)
      .def_ro("k", &Args::k)
      .def_ro("lda", &Args::lda)
      .def_ro("ldb", &Args::ldb)
      .def_ro("ldc", &Args::ldc)
      .def_ro("ldd", &Args::ldd)
      .def_ro("stride_a", &Args::stride_a)
      .def_ro("stride_b", &Args::stride_b)
      .def_ro("stride_c", &Args::stride_c)
      .def_ro("stride_d", &Args::stride_d)
      .def_ro("alpha", &Args::alpha)
      .def_ro("beta", &Args::beta);
}

// An address, and the strides of the batch, the heads and the tokens.
using Placement = std::array<int64_t, 4>;

void make_attention(Attention* call, int32_t dtype, const std::array<int64_t, 6>& sizes,
                    const std::array<Placement, 4>& tensors, float scale, bool causal, bool bottom_right,
                    int32_t window) {
  const auto [batch, heads, kv_heads, queries, keys, head_size] = sizes;
  const auto& [q, k, v, o] = tensors;
  *call = {.struct_size = sizeof(Attention),
           .type = dtype,
           .head_size = static_cast<int32_t>(head_size),
           .batch = batch,
           .heads = heads,
           .kv_heads = kv_heads,
           .queries = queries,
           .keys = keys,
           .q = pointer(q[0]),
           .q_strides = {q[1], q[2], q[3]},
           .k = pointer(k[0]),
           .k_strides = {k[1], k[2], k[3]},
           .v = pointer(v[0]),
           .v_strides = {v[1], v[2], v[3]},
           .o = pointer(o[0]),
           .o_strides = {o[1], o[2], o[3]},
           .scale = scale,
           .causal = int32_t{causal},
           .alignment = bottom_right ? TILEHOUND_BOTTOM_RIGHT : TILEHOUND_TOP_LEFT,
           .window = window};
}

void cut_into_sequences(Attention& call, int64_t batch, Address query_starts, Address key_starts,
                        int64_t longest_queries, int64_t longest_keys) {
  call.batch = batch;
  call.query_starts = static_cast<const int32_t*>(pointer(query_starts));
  call.key_starts = static_cast<const int32_t*>(pointer(key_starts));
  call.total_queries = std::exchange(call.queries, longest_queries);
  call.total_keys = std::exchange(call.keys, longest_keys);
}

void bind_attention(nb::module_& module) {
  nb::class_<Attention>(module, "Attention")
      .def("__init__", make_attention)
      .def("cut", cut_into_sequences)
      .def("__bytes__", [](const Attention& call) { return nb::bytes(&call, sizeof call); });
}

// A failure that PyTorch can make up for gets a type of its own. The rest become RuntimeError.
void bind_refusal(nb::module_& module) {
  PyObject* refusal = PyErr_NewException("tilehound._native.Refusal", PyExc_RuntimeError, nullptr);
  module.attr("Refusal") = nb::handle(refusal);
  const auto translate = [](const std::exception_ptr& thrown, void* type) {
    try {
      std::rethrow_exception(thrown);
    } catch (const tilehound::Failure& failure) {
      const tilehound_status status = failure.status();
      const bool refused =
          status == TILEHOUND_UNSUPPORTED || status == TILEHOUND_UNAVAILABLE || status == TILEHOUND_NO_KERNEL;
      PyErr_SetString(refused ? static_cast<PyObject*>(type) : PyExc_RuntimeError, failure.what());
    }
  };
  nb::register_exception_translator(translate, refusal);
}

}  // namespace

NB_MODULE(_native, module) {
  nb::set_leak_warnings(false);  // A Gpu is never destroyed.
  bind_call(module);
  bind_attention(module);
  bind_refusal(module);
  nb::class_<tilehound_winner>(module, "Winner")
      .def_ro("miss", &tilehound_winner::miss)
      .def_ro("speedup", &tilehound_winner::speedup)
      .def_ro("noise", &tilehound_winner::noise);
  nb::class_<Gpu>(module, "Gpu")
      .def("winner", &Gpu::winner)
      .def("prepare", &Gpu::prepare, WithoutGil())
      .def("launch", &Gpu::launch, WithoutGil())
      .def("launch_fused", &Gpu::launch_fused, WithoutGil())
      .def("prepare_attention", &Gpu::prepare_attention, WithoutGil())
      .def("attend", &Gpu::attend, WithoutGil())
      .def("stats", &Gpu::stats)
      .def("take_warnings", &Gpu::take_warnings);
  // A CUDA graph may run a context's kernels until the process ends, so Python does not own it.
  module.def(
      "open_gpu",
      [](int ordinal, const std::optional<std::string>& path, int32_t mode, int32_t sms,
         bool batch_invariant) { return new Gpu(ordinal, path, mode, sms, batch_invariant); },
      "ordinal"_a, "path"_a.none(), "mode"_a, "sms"_a, "batch_invariant"_a, nb::rv_policy::reference);
}
