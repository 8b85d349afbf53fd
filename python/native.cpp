// The C API for Python. tilehound/_native.pyi describes each name.
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <mutex>
#include <optional>
#include <utility>
#include <vector>

#include "packing.hpp"
#include "route.hpp"
#include "tilehound/tilehound.hpp"

namespace tilehound::python {
namespace {

using namespace nb::literals;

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

  NativePlan plan(const char* operation, const nb::dict& fields, const nb::dict& places,
                  bool tuned_only) const {
    return {context_, operation, fields, places, tuned_only};
  }

  nb::tuple forecast(const nb::dict& fields) const {
    const tilehound_forecast found =
        context_.forecast(*std::static_pointer_cast<tilehound_gemm_args>(arguments_of("gemm", fields)));
    return nb::make_tuple(found.least_speedup, found.most_speedup);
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
  Context context_;  // Last, because it warns while it is made.
};

// Failures that PyTorch can make up for get types of their own. The rest become RuntimeError.
void bind_refusals(nb::module_& module) {
  static PyObject* const refusal =
      PyErr_NewException("tilehound._native.Refusal", PyExc_RuntimeError, nullptr);
  static PyObject* const unsupported = PyErr_NewException("tilehound._native.Unsupported", refusal, nullptr);
  module.attr("Refusal") = nb::handle(refusal);
  module.attr("Unsupported") = nb::handle(unsupported);
  nb::register_exception_translator([](const std::exception_ptr& thrown, void*) {
    try {
      std::rethrow_exception(thrown);
    } catch (const Failure& failure) {
      const tilehound_status status = failure.status();
      const bool refused = status == TILEHOUND_UNAVAILABLE || status == TILEHOUND_NO_KERNEL;
      PyErr_SetString(status == TILEHOUND_UNSUPPORTED ? unsupported
                      : refused                       ? refusal
                                                      : PyExc_RuntimeError,
                      failure.what());
    }
  });
}

// clang-format off
#define CONSTANT(name) std::pair<const char*, int>{#name, TILEHOUND_##name}
constexpr std::array kConstants{
    CONSTANT(F16), CONSTANT(BF16), CONSTANT(F32), CONSTANT(E4M3), CONSTANT(E5M2),
    CONSTANT(LAYOUT_TN), CONSTANT(LAYOUT_NN), CONSTANT(LAYOUT_NT), CONSTANT(LAYOUT_TT),
    CONSTANT(SCALING_NONE), CONSTANT(SCALING_TENSOR), CONSTANT(SCALING_ROW), CONSTANT(SCALING_BLOCK), CONSTANT(SCALING_DYNAMIC),
    CONSTANT(TOP_LEFT), CONSTANT(BOTTOM_RIGHT), CONSTANT(MODE_MIXED), CONSTANT(MODE_OFFLINE), CONSTANT(MODE_SERVER),
    CONSTANT(MISS_UNTUNED), CONSTANT(MISS_OUT_OF_RANGE), CONSTANT(MISS_OPERANDS), CONSTANT(MISS_SLOWER),
    CONSTANT(GATE_SILU), CONSTANT(GATE_GELU_TANH), CONSTANT(MAX_SMS),
    CONSTANT(MOE_SWIGLU), CONSTANT(MOE_GEGLU), CONSTANT(MOE_GEGLU_TANH), CONSTANT(MOE_RELU2),
    CONSTANT(EXPERTS_PLAIN), CONSTANT(EXPERTS_FP8)};
// clang-format on

}  // namespace

NB_MODULE(_native, module) {
  nb::set_leak_warnings(false);  // A Gpu that has launched is never destroyed.
  bind_refusals(module);
  bind_packing(module);
  for (const auto& [name, value] : kConstants) module.attr(name) = value;

  module.def("check", [](const char* operation, const nb::dict& fields) {
    require(tilehound_check(operation, arguments_of(operation, fields).get()));
  });
  nb::class_<Route>(module, "Route")
      .def(nb::init<const nb::object&>())
      .def("is_watched", &Route::is_watched)
      .def("launch", &Route::launch);
  nb::class_<NativePlan>(module, "Plan")
      .def_prop_ro("scratch_bytes", [](const NativePlan& plan) { return plan.choice().scratch_bytes; })
      .def_prop_ro("expected_us", [](const NativePlan& plan) { return plan.choice().expected_us; })
      .def_prop_ro("margin", [](const NativePlan& plan) { return plan.choice().margin; })
      .def_prop_ro("miss", [](const NativePlan& plan) {
        return plan.choice().source == TILEHOUND_SOURCE_NONE ? plan.choice().miss : 0;
      });
  nb::class_<Gpu>(module, "Gpu")
      .def("plan", &Gpu::plan)
      .def("forecast", &Gpu::forecast)
      .def("stats", &Gpu::stats)
      .def("take_warnings", &Gpu::take_warnings);
  // A CUDA graph may run a context's kernels until the process ends, so Python does not own it.
  module.def(
      "open_gpu",
      [](int ordinal, const std::optional<std::string>& path, int32_t mode, int32_t sms,
         bool batch_invariant) { return new Gpu(ordinal, path, mode, sms, batch_invariant); },
      "ordinal"_a, "path"_a.none(), "mode"_a, "sms"_a, "batch_invariant"_a, nb::rv_policy::reference);
}

}  // namespace tilehound::python
