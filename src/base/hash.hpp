#pragma once

#include <cstdint>
#include <string>
#include <string_view>

namespace tilehound {

// 32 hex digits that name `bytes`. Stored in databases, so the function never changes.
std::string content_hash(std::string_view bytes);

// Of a few whole numbers, for look-ups within one process.
template <class... Words>
constexpr uint64_t hash_of(Words... words) {
  uint64_t hash = 0;
  const auto add = [&](uint64_t word) {
    hash = (hash + word + 1) * 0x9E3779B97F4A7C15;
    hash ^= hash >> 29;
  };
  (add(static_cast<uint64_t>(words)), ...);
  return hash;
}

}  // namespace tilehound
