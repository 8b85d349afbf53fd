// Reads and checks the fields that the C API's structs have in common. Failures name the field.
#pragma once

#include <algorithm>
#include <array>
#include <cstring>

#include "base/error.hpp"
#include "common/types.h"
#include "ops/call.hpp"
#include "tilehound/tilehound.h"

namespace tilehound {

// A sound request that cannot be met, so that the caller may want to turn to another library.
class Refusal : public Error {
 public:
  Refusal(tilehound_status status, const std::string& message)
      : Error(Cause::kUnavailable, message), status_(status) {}
  tilehound_status status() const { return status_; }

 private:
  tilehound_status status_;
};

// Whether the operands' pointers will be used, or only looked at.
enum class Purpose { kLaunch, kQuery };

// A tensor map's limit for a stride, and far more than a GPU's memory.
constexpr int64_t kMaxSpanBytes = int64_t{1} << 40;

size_t read_struct_size(const void* given, size_t least, const char* name);
Dtype read_type(int32_t value, const char* field);
int read_extent(int64_t value, const char* field, int64_t most);
void check_alignment(const void* pointer, std::string_view field, int bytes);
// Of an operand that the call uses.
void check_pointer(const void* pointer, std::string_view field, int alignment, Purpose purpose);
// Kernels read it in vectors of 16 bytes. If they cannot where it lies, that is no mistake of the caller's.
void check_vectors(const void* pointer, std::string_view field, Purpose purpose);
int read_switch(int32_t value, const char* field);

template <class Struct>
Struct read_struct(const Struct* given, Struct defaults, size_t least, const char* name) {
  const size_t size = read_struct_size(given, least, name);
  const auto* bytes = reinterpret_cast<const char*>(given);
  for (size_t offset = sizeof(Struct); offset < size; ++offset) {
    if (bytes[offset] != 0) {
      throw Refusal(TILEHOUND_UNSUPPORTED,
                    formatted("{} sets a field at byte {} that this library does not know; upgrade tilehound",
                              name, offset));
    }
  }
  std::memcpy(&defaults, bytes, std::min(size, sizeof(Struct)));
  return defaults;
}

// `meanings` are in the order of the constants, which count from `first`.
template <class T, size_t kCount>
T read_constant(int32_t value, const char* field, const char* expected, const std::array<T, kCount>& meanings,
                int32_t first = 0) {
  if (value < first || static_cast<size_t>(value - first) >= kCount) {
    fail(Cause::kBadInput, "{} is {}; expected {}", field, value, expected);
  }
  return meanings[static_cast<size_t>(value - first)];
}

Workspace read_scratch(void* memory, size_t bytes, Purpose purpose);

// Copies the fields of `known` that the caller's struct has room for, and zeroes any that it has beyond them.
void write_struct(void* given, const void* known, size_t known_size, const char* name);

}  // namespace tilehound
