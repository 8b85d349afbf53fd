// What happens at every call between a function on tensors and its plan. tilehound/_launch.py makes the
// plans, and says why this is not left to PyTorch's dispatcher.
#pragma once

#include <nanobind/stl/vector.h>

#include "plan.hpp"

namespace tilehound::python {

class Route {
 public:
  // `rules` is that module.
  explicit Route(const nb::object& rules)
      : tensors_(rules.attr("Tensor"), rules.attr("Parameter")),
        watchers_(nb::cast<std::vector<nb::object>>(rules.attr("WATCHERS"))),
        settings_(rules.attr("SETTINGS")),
        plans_(rules.attr("plans")),
        forward_ad_(rules.attr("forward_ad")),
        cuda_(rules.attr("_cuda")),
        is_grad_enabled_(rules.attr("is_grad_enabled")),
        is_autocast_enabled_(rules.attr("is_autocast_enabled")),
        rules_(rules) {}

  // Whether a tracer, mode or transform must see the operators that run.
  bool is_watched() const {
    for (const nb::object& watcher : watchers_) {
      if (PyObject_IsTrue(watcher().ptr()) != 0) return true;
    }
    return nb::cast<int>(forward_ad_.attr(current_level_)) >= 0;
  }

  nb::object launch(nb::handle read, nb::handle options, const nb::tuple& tensors, bool eager) const {
    const nb::object layout = tensors_.layout(tensors);
    // An operator sees only plain tensors, but an empty one has no memory.
    if (layout.is_none()) return eager ? nb::none() : nb::object(nb::str("shape"));
    const nb::object dtype = tensors[0].attr(dtype_);
    if (eager &&
        (is_watched() || (is_autocast_enabled_().is(Py_True) && rules_.attr("is_cast")(dtype).is(Py_True))))
      return nb::none();
    const bool learns = eager && is_grad_enabled_().is(Py_True) && tensors_.any_requires_grad(tensors);

    const nb::handle setting = PyDict_GetItemWithError(settings_.ptr(), dtype.ptr());
    const nb::tuple key = nb::make_tuple(read, options, layout, setting ? setting() : nb::none());
    nb::object found = nb::borrow(PyDict_GetItemWithError(plans_.ptr(), key.ptr()));
    if (PyErr_Occurred() != nullptr) throw nb::python_error();
    if (!found) found = rules_.attr("plan_once")(key, tensors, eager, learns);
    if (found.is_none() || nb::isinstance<nb::str>(found)) return found;
    if (learns) return nb::none();
    if (nb::isinstance<nb::list>(found))
      return launch(read, options, nb::tuple(rules_.attr("with_copies")(tensors, found)), eager);
    return run(nb::borrow<nb::tuple>(found), tensors);
  }

 private:
  static nb::object interned(const char* name) { return nb::steal(PyUnicode_InternFromString(name)); }

  nb::object run(const nb::tuple& plan, const nb::tuple& tensors) const {
    const nb::handle ordinal = plan[1];
    const auto outputs = nb::borrow<nb::tuple>(plan[2]);
    const bool is_current = cuda_.attr(current_device_)().equal(ordinal);
    const nb::object empty =
        is_current ? nb::object(cuda_.attr(empty_)) : nb::object(tensors[0].attr("new_empty_strided"));
    // Freeing the scratch memory at once is safe: the allocator reuses it only for later work on this stream.
    nb::list made;
    for (size_t i = 0; i < outputs.size(); ++i) {
      const auto output = nb::borrow<nb::tuple>(outputs[i]);
      made.append(is_current ? empty(output[0], output[1], output[2])
                             : empty(output[0], output[1], nb::arg("dtype") = output[2]));
    }
    const nb::object stream = cuda_.attr(current_stream_)(ordinal);
    if (const NativePlan* native = nullptr; nb::try_cast(plan[0], native, false)) {
      if (const auto refusal = native->run(tensors_, tensors, made, nb::cast<uintptr_t>(stream)))
        return nb::str(*refusal);
    } else {
      plan[0].attr("run")(tensors, made, stream);  // A stand-in, for tests without a GPU.
    }
    const size_t results = nb::cast<size_t>(plan[3]);
    if (results == 0) return tensors[tensors.size() - 1];
    return results == 1 ? nb::object(made[0])
                        : nb::steal(PyList_GetSlice(made.ptr(), 0, static_cast<Py_ssize_t>(results)));
  }

  Tensors tensors_;
  std::vector<nb::object> watchers_;
  nb::object settings_, plans_, forward_ad_, cuda_, is_grad_enabled_, is_autocast_enabled_, rules_;
  nb::object dtype_ = interned("dtype");
  nb::object current_level_ = interned("_current_level");
  nb::object current_device_ = interned("current_device");
  nb::object current_stream_ = interned("current_stream");
  nb::object empty_ = interned("empty");
};

}  // namespace tilehound::python
