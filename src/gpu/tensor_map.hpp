// Describes a tensor to TMA.
#pragma once

#include <bit>
#include <span>

#include "common/types.h"
#include "gpu/driver.hpp"

namespace tilehound::gpu {

// TMA rounds TF32 as it loads. The tensor cores would cut the low bits off, which is biased.
constexpr CUtensorMapDataType moved_as(Dtype type) {
  if (type == Dtype::kTf32) return CU_TENSOR_MAP_DATA_TYPE_TFLOAT32;
  if (size_of(type) == 1) return CU_TENSOR_MAP_DATA_TYPE_UINT8;
  return size_of(type) == 2 ? CU_TENSOR_MAP_DATA_TYPE_UINT16 : CU_TENSOR_MAP_DATA_TYPE_UINT32;
}

// Sizes and the box are in elements, from the innermost dimension out, and the strides of the others in
// bytes. A box's rows are swizzled if they have 32, 64 or 128 bytes.
inline TensorMap encode_tensor_map(const void* data, Dtype type, std::span<const cuuint64_t> sizes,
                                   const cuuint64_t* strides, const cuuint32_t* box) {
  const cuuint32_t row_bytes = box[0] * size_of(type);
  const cuuint32_t every_element[] = {1, 1, 1, 1, 1};
  CUtensorMap encoded;
  check(driver().cuTensorMapEncodeTiled(
            &encoded, moved_as(type), static_cast<cuuint32_t>(sizes.size()), const_cast<void*>(data),
            sizes.data(), strides, box, every_element, CU_TENSOR_MAP_INTERLEAVE_NONE,
            row_bytes == 128  ? CU_TENSOR_MAP_SWIZZLE_128B
            : row_bytes == 64 ? CU_TENSOR_MAP_SWIZZLE_64B
            : row_bytes == 32 ? CU_TENSOR_MAP_SWIZZLE_32B
                              : CU_TENSOR_MAP_SWIZZLE_NONE,
            CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE),
        "describing a tensor to TMA");
  return std::bit_cast<TensorMap>(encoded);
}

}  // namespace tilehound::gpu
