#include "base/hash.hpp"

#define XXH_INLINE_ALL
#include <xxhash.h>

#include "base/format.hpp"

namespace tilehound {

// XXH3 with 128 bits, whose values have been fixed since xxHash 0.8.0. `xxh128sum` prints the same digits.
static_assert(XXH_VERSION_NUMBER >= 800);

std::string content_hash(std::string_view bytes) {
  const XXH128_hash_t hash = XXH3_128bits(bytes.data(), bytes.size());
  return formatted("{:016x}{:016x}", hash.high64, hash.low64);
}

}  // namespace tilehound
