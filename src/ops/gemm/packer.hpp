// Packs and unpacks a weight, on a GPU or on the host.
#pragma once

#include <cuda.h>

#include "ops/arguments.hpp"
#include "packed/arrays.h"

namespace tilehound::gemm {

class Packer {
 public:
  // Checks all but the arrays.
  Packer(const tilehound_pack_args* given, CUstream stream);

  // These two throw Cause::kBadInput for the first code or scale that is wrong, and wait for the stream.
  tilehound_packed_size measure() const;
  void pack() const;

  void unpack() const;

 private:
  enum class Pass { kSurvey, kPack, kUnpack };

  void check_arrays(Purpose purpose) const;
  void check_room(size_t bytes) const;
  packed::Survey run(Pass pass) const;
  packed::Survey run_on_gpu(Pass pass, i64 items) const;
  [[noreturn]] void report(u64 fault) const;

  tilehound_pack_args args_;
  packed::Arrays arrays_;
  CUstream stream_;
};

}  // namespace tilehound::gemm
