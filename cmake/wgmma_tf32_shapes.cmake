# The text of kernels/ptx/wgmma_tf32_shapes.cuh, which kernels/ptx/wgmma_tf32.cuh documents.
function(wgmma_tf32_shapes result)
  set(text "#pragma once\nnamespace tilehound::ptx {\n")
  set(registers "")
  set(operands "")
  foreach(last RANGE 127)
    list(APPEND registers "%${last}")
    list(APPEND operands "\"+f\"(d[${last}])")
    math(EXPR count "${last} + 1")
    math(EXPR rest "${count} % 4")
    if(NOT rest EQUAL 0)
      continue()
    endif()
    math(EXPR n "2 * ${count}")
    list(JOIN registers "," sums)
    list(JOIN operands "," outputs)
    foreach(input IN ITEMS add b a0 a1 a2 a3)
      math(EXPR last "${last} + 1")
      set(${input} "%${last}")
    endforeach()
    set(start "asm volatile(\"{.reg .pred p; setp.ne.b32 p, ${add}, 0; \
wgmma.mma_async.sync.aligned.m64n${n}k8.f32.tf32.tf32 {${sums}},")
    set(rest "${b}, p, 1, 1;}\" : ${outputs} : \"r\"(int(add)), \"l\"(b),")
    string(APPEND text "__device__ __forceinline__ void wgmma_tf32(float (&d)[${count}], u64 a, u64 b, bool add) {
  ${start} ${a0}, ${rest} \"l\"(a));
}
__device__ __forceinline__ void wgmma_tf32(float (&d)[${count}], const u32 (&a)[4], u64 b, bool add) {
  ${start} {${a0},${a1},${a2},${a3}}, ${rest} \"r\"(a[0]), \"r\"(a[1]), \"r\"(a[2]), \"r\"(a[3]));
}
")
  endforeach()
  set(${result} "${text}}\n" PARENT_SCOPE)
endfunction()
