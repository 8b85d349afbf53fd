// Launch descriptions of earlier versions, which stored cubins hold.
#pragma once

#include <cstddef>
#include <cstring>
#include <string>

#include "gemm/launch.h"

namespace tilehound::gemm {

// The bytes of a description as this version would have written them. Those of any other version, and of the
// wrong size, come back as they are.
inline std::string upgrade_launch(std::string bytes) {
  // Version 1's kind ended with reads_c, and its description with min_k.
  constexpr size_t kHead = offsetof(GemmLaunch, kind) + offsetof(GemmKind, scaling);
  constexpr size_t kTail = offsetof(GemmLaunch, min_k) + sizeof(int) - offsetof(GemmLaunch, threads);
  static_assert(kHead == 16 && kTail == 100);
  int version = 0;
  if (bytes.size() == kHead + kTail) std::memcpy(&version, bytes.data(), sizeof version);
  if (version != 1) return bytes;

  const GemmLaunch defaults;
  std::string upgraded(reinterpret_cast<const char*>(&defaults), sizeof defaults);
  upgraded.replace(sizeof version, kHead - sizeof version, bytes, sizeof version, kHead - sizeof version);
  upgraded.replace(offsetof(GemmLaunch, threads), kTail, bytes, kHead, kTail);
  return upgraded;
}

}  // namespace tilehound::gemm
