#include "ops/arguments.hpp"

namespace tilehound {

size_t read_struct_size(const void* given, size_t least, const char* name) {
  constexpr size_t kMostBytes = 4096;  // Beyond any future version, so the field was not set.
  if (given == nullptr) fail(Cause::kBadInput, "the {} pointer is null", name);
  size_t size = 0;
  std::memcpy(&size, given, sizeof size);
  if (size < least || size > kMostBytes || size % alignof(size_t) != 0) {
    fail(Cause::kBadInput, "struct_size is {}; set it to sizeof({})", size, name);
  }
  return size;
}

Dtype read_type(int32_t value, const char* field) {
  return read_constant(
      value, field, "a type such as TILEHOUND_F16 or TILEHOUND_BF16",
      std::array{Dtype::kF16, Dtype::kBf16, Dtype::kF32, Dtype::kTf32, Dtype::kE4m3, Dtype::kE5m2},
      TILEHOUND_F16);
}

int read_extent(int64_t value, const char* field, int64_t most) {
  if (value < 0) fail(Cause::kBadInput, "{} is {}; it cannot be negative", field, value);
  if (value > most) {
    throw Refusal(TILEHOUND_UNSUPPORTED,
                  formatted("{} is {}; the limit is {}, so split the call", field, value, most));
  }
  return static_cast<int>(value);
}

void check_alignment(const void* pointer, std::string_view field, int bytes) {
  if (reinterpret_cast<uintptr_t>(pointer) % static_cast<uintptr_t>(bytes) != 0) {
    fail(Cause::kBadInput, "{} is {}, which is not aligned to {} bytes", field, pointer, bytes);
  }
}

void check_pointer(const void* pointer, std::string_view field, int alignment, Purpose purpose) {
  if (pointer == nullptr && purpose == Purpose::kLaunch) {
    fail(Cause::kBadInput, "{} is null, but this call uses it", field);
  }
  check_alignment(pointer, field, alignment);
}

void check_vectors(const void* pointer, std::string_view field, Purpose purpose) {
  check_pointer(pointer, field, 1, purpose);
  if (reinterpret_cast<uintptr_t>(pointer) % 16 != 0)
    throw Refusal(TILEHOUND_UNSUPPORTED, formatted("{} is not aligned to 16 bytes", field));
}

int read_switch(int32_t value, const char* field) {
  return read_constant(value, field, "0 or 1", std::array{0, 1});
}

Workspace read_scratch(void* memory, size_t bytes, Purpose purpose) {
  if (bytes == 0) return {};
  if (memory == nullptr && purpose == Purpose::kLaunch)
    fail(Cause::kBadInput, "scratch is null, but scratch_bytes is {}; set both or neither", bytes);
  check_alignment(memory, "scratch", 16);
  return {memory, bytes};
}

void write_struct(void* given, const void* known, size_t known_size, const char* name) {
  constexpr size_t kFirstField = sizeof(size_t);
  const size_t size = read_struct_size(given, kFirstField, name);
  char* fields = static_cast<char*>(given) + kFirstField;
  std::memset(fields, 0, size - kFirstField);
  std::memcpy(fields, static_cast<const char*>(known) + kFirstField,
              std::min(size, known_size) - kFirstField);
}

}  // namespace tilehound
