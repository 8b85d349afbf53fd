// Reads a variable out of a cubin. The image may come from a damaged file, so every offset is checked.
#include <elf.h>

#include <cstring>

#include "base/error.hpp"
#include "jit/program.hpp"

namespace tilehound::jit {
namespace {

// A zero-filled variable takes no room in the image, so the image's size does not bound it.
constexpr uint64_t kLargestZeroVariable = 64 << 20;

[[noreturn]] void damaged_cubin(const char* what) {
  fail(Cause::kCompile, "the compiled kernel is damaged: {}", what);
}

std::string_view slice(std::string_view bytes, uint64_t offset, uint64_t size) {
  if (offset > bytes.size() || size > bytes.size() - offset) damaged_cubin("it refers to bytes past its end");
  return bytes.substr(offset, size);
}

template <class Record>
Record record_at(std::string_view table, uint64_t index) {
  Record record{};
  std::memcpy(&record, slice(table, index * sizeof record, sizeof record).data(), sizeof record);
  return record;
}

std::string_view string_at(std::string_view strings, uint64_t offset) {
  const size_t end = strings.find('\0', offset);
  if (end == std::string_view::npos) damaged_cubin("a name has no end");
  return strings.substr(offset, end - offset);
}

}  // namespace

std::optional<std::string> read_variable(const Cubin& cubin, std::string_view name) {
  const std::string_view image = cubin.image;
  if (!image.starts_with(ELFMAG)) damaged_cubin("it is not an ELF image");
  const auto header = record_at<Elf64_Ehdr>(image, 0);
  if (header.e_ident[EI_CLASS] != ELFCLASS64) damaged_cubin("it is not a 64-bit image");
  const std::string_view sections = slice(image, header.e_shoff, header.e_shnum * sizeof(Elf64_Shdr));
  const auto contents = [&](const Elf64_Shdr& section) {
    return slice(image, section.sh_offset, section.sh_size);
  };

  for (uint64_t index = 0; index < header.e_shnum; ++index) {
    const auto table = record_at<Elf64_Shdr>(sections, index);
    if (table.sh_type != SHT_SYMTAB) continue;
    const std::string_view symbols = contents(table);
    const std::string_view names = contents(record_at<Elf64_Shdr>(sections, table.sh_link));
    for (uint64_t i = 0; i < symbols.size() / sizeof(Elf64_Sym); ++i) {
      const auto symbol = record_at<Elf64_Sym>(symbols, i);
      if (symbol.st_shndx == SHN_UNDEF || ELF64_ST_TYPE(symbol.st_info) == STT_FUNC) continue;
      if (string_at(names, symbol.st_name) != name) continue;
      const auto home = record_at<Elf64_Shdr>(sections, symbol.st_shndx);
      if (home.sh_type != SHT_NOBITS)
        return std::string(slice(contents(home), symbol.st_value, symbol.st_size));
      if (symbol.st_size > kLargestZeroVariable) damaged_cubin("a variable is larger than 64 MiB");
      return std::string(symbol.st_size, '\0');
    }
  }
  return std::nullopt;
}

}  // namespace tilehound::jit
