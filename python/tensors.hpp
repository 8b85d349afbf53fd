// PyTorch's tensors, read through the function table of the DLPack standard. That takes a tenth of the time
// of their Python methods, and needs nothing of PyTorch at build time.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>

#include <bit>
#include <string>

namespace tilehound::python {

namespace nb = nanobind;

class Tensors {
 public:
  // Subclasses of `plain` have ideas of their own, except for `parameter`.
  Tensors(nb::handle plain, nb::handle parameter) : plain_(plain), parameter_(parameter) {
    const nb::object capsule = plain.attr("__dlpack_c_exchange_api__");
    table_ = static_cast<const Table*>(PyCapsule_GetPointer(capsule.ptr(), "dlpack_exchange_api"));
    if (table_ == nullptr) throw nb::python_error();
    if (table_->major != 1)
      throw nb::import_error("this PyTorch has a version of DLPack that tilehound lacks");
  }

  // All that a plan depends on: types, devices, sizes, strides and alignments. None if the dispatcher has
  // work to do on one of them.
  nb::object layout(const nb::tuple& tensors) const {
    thread_local std::string key;  // Kept for its capacity.
    key.clear();
    const auto add = [&](const auto* values, size_t count) {
      key.append(reinterpret_cast<const char*>(values), count * sizeof *values);
    };
    for (size_t i = 0, count = tensors.size(); i < count; ++i) {
      const nb::handle tensor = tensors[i];
      nb::dlpack::dltensor view;
      if (tensor.is_none()) {
        key += '-';
        continue;
      }
      if (!read_plain(tensor, view)) return nb::none();
      const int16_t head[] = {int16_t(std::countr_zero(address_of(view) | 16)), int16_t(view.ndim),
                              int16_t(view.device.device_type), int16_t(view.device.device_id),
                              int16_t(view.dtype.code << 8 | view.dtype.bits)};
      add(head, std::size(head));
      add(view.shape, view.ndim);
      add(view.strides, view.ndim);
    }
    return nb::bytes(key.data(), key.size());
  }

  bool any_requires_grad(const nb::tuple& tensors) const {
    for (size_t i = 0, count = tensors.size(); i < count; ++i) {
      const nb::handle tensor = tensors[i];
      if (!tensor.is_none() && tensor.attr(requires_grad_).is(Py_True)) return true;
    }
    return false;
  }

  void* address(nb::handle tensor) const {
    nb::dlpack::dltensor view;
    if (table_->read(tensor.ptr(), &view) != 0) throw nb::python_error();
    return reinterpret_cast<void*>(address_of(view));
  }

 private:
  // DLPackExchangeAPI.
  struct Table {
    uint32_t major;
    uint32_t minor;
    void* unused[4];
    int (*read)(void* object, nb::dlpack::dltensor* view);
  };

  static uintptr_t address_of(const nb::dlpack::dltensor& view) {
    return reinterpret_cast<uintptr_t>(view.data) + view.byte_offset;
  }

  bool read_plain(nb::handle tensor, nb::dlpack::dltensor& view) const {
    if (!tensor.type().is(plain_) && !tensor.type().is(parameter_)) return false;
    if (table_->read(tensor.ptr(), &view) != 0) {  // It is sparse or nested, or has no memory.
      PyErr_Clear();
      return false;
    }
    return view.data != nullptr && !is_neg_(tensor).is(Py_True);
  }

  nb::handle plain_;
  nb::handle parameter_;
  nb::object is_neg_ = plain_.attr("is_neg");
  nb::object requires_grad_ = nb::steal(PyUnicode_InternFromString("requires_grad"));
  const Table* table_;
};

}  // namespace tilehound::python
