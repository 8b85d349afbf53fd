# The text of kernels/ptx/wgmma_sparse_shapes.cuh, which kernels/ptx/sparse.cuh documents.
function(wgmma_sparse_shapes result)
  set(text "#pragma once\nnamespace tilehound::ptx {\n")
  # The instruction's end, by the names of its two types. FP8 is twice as deep, and has no transpose.
  set(F16_F16 "k32.f32.f16.f16")
  set(Bf16_Bf16 "k32.f32.bf16.bf16")
  foreach(pair IN ITEMS E4m3_E4m3 E4m3_E5m2 E5m2_E4m3 E5m2_E5m2)
    string(REPLACE "_" "." types "${pair}")
    string(TOLOWER "k64.f32.${types}" ${pair})
  endforeach()

  foreach(count RANGE 8 128 8)
    math(EXPR n "2 * ${count}")
    math(EXPR last "${count} + 7")
    set(places "")
    set(outputs "")
    foreach(i RANGE ${last})
      list(APPEND places "%${i}")
      list(APPEND outputs "\"+f\"(d[${i}])")
    endforeach()
    list(POP_BACK places add selector metadata b a3 a2 a1 a0)
    list(JOIN places "," sums)
    list(SUBLIST outputs 0 ${count} outputs)
    list(JOIN outputs "," outputs)

    string(APPEND text "template <Dtype kA, Dtype kB, int kSelector>\n__device__ __forceinline__ void \
sparse_wgmma(float (&d)[${count}], const u32 (&a)[4], u32 metadata, u64 b, bool add) {\n")
    set(transpose ", 0")
    foreach(pair IN ITEMS F16_F16 Bf16_Bf16 E4m3_E4m3 E4m3_E5m2 E5m2_E4m3 E5m2_E5m2)
      if(pair MATCHES "^E4m3_E4m3")
        string(APPEND text "#ifdef TILEHOUND_FP8\n")
        set(transpose "")
      endif()
      string(REPLACE "_" " && kB == Dtype::k" condition "${pair}")
      string(APPEND text "  if constexpr (kA == Dtype::k${condition}) asm volatile(\"{.reg .pred p; \
setp.ne.b32 p, ${add}, 0; wgmma.mma_async.sp.sync.aligned.m64n${n}${${pair}} {${sums}}, \
{${a0},${a1},${a2},${a3}}, ${b}, ${metadata}, ${selector}, p, 1, 1${transpose};}\" : ${outputs} \
: \"r\"(a[0]), \"r\"(a[1]), \"r\"(a[2]), \"r\"(a[3]), \"l\"(b), \"r\"(metadata), \"n\"(kSelector), \
\"r\"(int(add)));\n")
    endforeach()
    string(APPEND text "#endif\n}\n")
  endforeach()
  set(${result} "${text}}\n" PARENT_SCOPE)
endfunction()
