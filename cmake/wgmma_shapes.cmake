# The text of kernels/ptx/wgmma_shapes.cuh: one overload of wgmma for each N. Inline PTX has to spell out
# every accumulator register, so these are generated. kernels/ptx/wgmma.cuh documents them.
function(wgmma_shapes result)
  set(text "#pragma once\nnamespace tilehound::ptx {\n")
  foreach(count RANGE 4 128 4)
    math(EXPR n "2 * ${count}")
    math(EXPR last "${count} - 1")
    set(registers "")
    set(operands "")
    foreach(i RANGE ${last})
      list(APPEND registers "%${i}")
      list(APPEND operands "\"+f\"(d[${i}])")
    endforeach()
    list(JOIN registers "," registers)
    list(JOIN operands "," operands)
    foreach(input IN ITEMS a b add a_transposed b_transposed)
      math(EXPR last "${last} + 1")
      set(${input} "%${last}")
    endforeach()
    foreach(type IN ITEMS f16 bf16)
      set(${type} "asm volatile(\"{.reg .pred p; setp.ne.b32 p, ${add}, 0; \
wgmma.mma_async.sync.aligned.m64n${n}k16.f32.${type}.${type} {${registers}}, ${a}, ${b}, p, 1, 1, \
${a_transposed}, ${b_transposed};}\" : ${operands} \
: \"l\"(a), \"l\"(b), \"r\"(int(add)), \"n\"(int(!kAKMajor)), \"n\"(int(!kBKMajor)));")
    endforeach()
    # FP8 takes 32 of K, and has no transposes.
    set(fp8 "")
    foreach(types IN ITEMS "E4m3;E4m3" "E4m3;E5m2" "E5m2;E4m3" "E5m2;E5m2")
      list(JOIN types "." suffix)
      string(TOLOWER "${suffix}" suffix)
      list(JOIN types " && kB == Dtype::k" condition)
      string(APPEND fp8 "  if constexpr (kA == Dtype::k${condition}) asm volatile(\"{.reg .pred p; \
setp.ne.b32 p, ${add}, 0; wgmma.mma_async.sync.aligned.m64n${n}k32.f32.${suffix} {${registers}}, ${a}, ${b}, p, \
1, 1;}\" : ${operands} : \"l\"(a), \"l\"(b), \"r\"(int(add)));\n")
    endforeach()
    string(APPEND text "#ifdef TILEHOUND_FP8
template <Dtype kA, Dtype kB>
__device__ __forceinline__ void wgmma_fp8(float (&d)[${count}], u64 a, u64 b, bool add) {
${fp8}}
#endif
template <Dtype kType, bool kAKMajor, bool kBKMajor>
__device__ __forceinline__ void wgmma(float (&d)[${count}], u64 a, u64 b, bool add) {
  if constexpr (kType == Dtype::kF16) ${f16}
  else ${bf16}
}
")
  endforeach()
  set(${result} "${text}}\n" PARENT_SCOPE)
endfunction()
