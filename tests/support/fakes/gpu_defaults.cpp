// The entry points that gpu.cpp does not define succeed, and do nothing.
#include "gpu/driver.hpp"

#define SUCCEEDS(name)                                                    \
  [[gnu::weak]] CUresult default_##name() __asm__(TILEHOUND_QUOTE(name)); \
  CUresult default_##name() { return CUDA_SUCCESS; }

TILEHOUND_DRIVER_ENTRIES(SUCCEEDS)
