#pragma once

#include <cstddef>

namespace tilehound::runtime {

// How often this thread has called operator new. libtilehound.so has its own, which is not counted.
size_t allocations_so_far();

}  // namespace tilehound::runtime
