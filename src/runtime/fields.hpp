// Reads and checks the fields that the C API's structs have in common. Failures name the field.
#pragma once

#include <algorithm>
#include <array>
#include <cstring>

#include "runtime/arguments.hpp"

namespace tilehound::runtime {

// A tensor map's limit for a stride, and far more than a GPU's memory.
constexpr int64_t kMaxSpanBytes = int64_t{1} << 40;

size_t read_struct_size(const void* given, size_t least, const char* name);
Dtype read_type(int32_t value, const char* field);
int read_extent(int64_t value, const char* field, int64_t most);
void check_alignment(const void* pointer, std::string_view field, int bytes);
// Of an operand that the call uses.
void check_pointer(const void* pointer, std::string_view field, int alignment, Purpose purpose);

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

template <class Args, class AnyCall>
void read_scratch(const Args& args, Purpose purpose, AnyCall& call) {
  if (args.scratch_bytes > 0) {
    if (args.scratch == nullptr && purpose == Purpose::kLaunch) {
      fail(Cause::kBadInput, "scratch is null, but scratch_bytes is {}; set both or neither",
           args.scratch_bytes);
    }
    check_alignment(args.scratch, "scratch", 16);
    call.params.scratch = static_cast<float*>(args.scratch);
    call.scratch_bytes = args.scratch_bytes;
  }
}

}  // namespace tilehound::runtime
