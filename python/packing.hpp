// Packing weights, for Python. A wrong code or scale raises ValueError.
#pragma once

#include <nanobind/stl/tuple.h>

#include "arguments.hpp"
#include "tilehound/tilehound.hpp"

namespace tilehound::python {

template <class Work>
void with_pack_args(const nb::dict& fields, uintptr_t stream, const Work& work) {
  const auto args = std::static_pointer_cast<tilehound_pack_args>(arguments_of("pack", fields));
  const nb::gil_scoped_release unlocked;
  const tilehound_status status = work(args.get(), reinterpret_cast<void*>(stream));
  if (status == TILEHOUND_BAD_ARGUMENT) throw std::invalid_argument(tilehound_last_error());
  require(status);
}

inline void bind_packing(nb::module_& module) {
  module.def("measure_packed", [](const nb::dict& fields, uintptr_t stream) {
    tilehound_packed_size size{.struct_size = sizeof size};
    with_pack_args(fields, stream,
                   [&](const auto* args, void* on) { return tilehound_measure_packed(args, &size, on); });
    return std::tuple{size.bytes, size.matrix_bytes, size.shrinks != 0};
  });
  module.def("pack", [](const nb::dict& fields, uintptr_t stream) {
    with_pack_args(fields, stream, tilehound_pack);
  });
  module.def("unpack", [](const nb::dict& fields, uintptr_t stream) {
    with_pack_args(fields, stream, tilehound_unpack);
  });

  // clang-format off
#define FORMAT(name) module.attr("PACKED_" #name) = int{TILEHOUND_PACKED_##name}
  FORMAT(NONE); FORMAT(INT4_G32); FORMAT(INT4_G64); FORMAT(INT4_G128);
  FORMAT(INT4_G32_ZEROS); FORMAT(INT4_G64_ZEROS); FORMAT(INT4_G128_ZEROS); FORMAT(MXFP4); FORMAT(NVFP4);
  FORMAT(E4M3); FORMAT(E5M2); FORMAT(E4M3_BLOCKS); FORMAT(LOSSLESS); FORMAT(SPARSE); FORMAT(SPARSE_FP8);
  FORMAT(MXFP4_WIDE);
#undef FORMAT
  // clang-format on
}

}  // namespace tilehound::python
