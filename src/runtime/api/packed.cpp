#include "ops/gemm/packer.hpp"
#include "runtime/api/entry.hpp"

using namespace tilehound;
using namespace tilehound::runtime;

tilehound_status tilehound_measure_packed(const tilehound_pack_args* args, tilehound_packed_size* size,
                                          void* stream) {
  return guarded([&] {
    const tilehound_packed_size known = gemm::Packer(args, static_cast<CUstream>(stream)).measure();
    write_struct(size, &known, sizeof known, "tilehound_packed_size");
  });
}

tilehound_status tilehound_pack(const tilehound_pack_args* args, void* stream) {
  return guarded([&] { gemm::Packer(args, static_cast<CUstream>(stream)).pack(); });
}

tilehound_status tilehound_unpack(const tilehound_pack_args* args, void* stream) {
  return guarded([&] { gemm::Packer(args, static_cast<CUstream>(stream)).unpack(); });
}
