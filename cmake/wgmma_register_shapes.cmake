# The text of kernels/ptx/wgmma_register_shapes.cuh, which kernels/ptx/wgmma_registers.cuh documents. It is a
# header of its own so that kernels without these products need not parse them.
function(wgmma_register_shapes result)
  set(text "#pragma once\nnamespace tilehound::ptx {\n")
  set(registers "")
  set(operands "")
  foreach(last RANGE 127)
    list(APPEND registers "%${last}")
    list(APPEND operands "\"+f\"(d[${last}])")
    math(EXPR count "${last} + 1")
    math(EXPR n "2 * ${count}")
    math(EXPR rest "${n} % 16")
    if(NOT rest EQUAL 0 AND NOT n EQUAL 8)
      continue()
    endif()
    list(JOIN registers "," sums)
    list(JOIN operands "," outputs)
    set(index ${count})
    foreach(input IN ITEMS a0 a1 a2 a3 b add b_transposed)
      set(${input} "%${index}")
      math(EXPR index "${index} + 1")
    endforeach()
    foreach(type IN ITEMS f16 bf16)
      set(${type} "asm volatile(\"{.reg .pred p; setp.ne.b32 p, ${add}, 0; \
wgmma.mma_async.sync.aligned.m64n${n}k16.f32.${type}.${type} {${sums}}, {${a0},${a1},${a2},${a3}}, ${b}, p, \
1, 1, ${b_transposed};}\" : ${outputs} \
: \"r\"(a[0]), \"r\"(a[1]), \"r\"(a[2]), \"r\"(a[3]), \"l\"(b), \"r\"(int(add)), \"n\"(int(!kBKMajor)));")
    endforeach()
    string(APPEND text "template <Dtype kType, bool kBKMajor>
__device__ __forceinline__ void wgmma_from_registers(float (&d)[${count}], const u32 (&a)[4], u64 b, bool add) {
  if constexpr (kType == Dtype::kF16) ${f16}
  else ${bf16}
}
")
  endforeach()
  set(${result} "${text}}\n" PARENT_SCOPE)
endfunction()
