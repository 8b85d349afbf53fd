// Reads facts out of a cubin. The image may come from a damaged file, so every offset is checked.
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

class Elf {
 public:
  struct Symbol {
    uint64_t index = 0;
    Elf64_Sym entry{};
  };

  explicit Elf(std::string_view image) : image_(image) {
    if (!image.starts_with(ELFMAG)) damaged_cubin("it is not an ELF image");
    const auto header = record_at<Elf64_Ehdr>(image, 0);
    if (header.e_ident[EI_CLASS] != ELFCLASS64) damaged_cubin("it is not a 64-bit image");
    sections_ = slice(image, header.e_shoff, header.e_shnum * sizeof(Elf64_Shdr));
  }

  uint64_t section_count() const { return sections_.size() / sizeof(Elf64_Shdr); }
  Elf64_Shdr section(uint64_t index) const { return record_at<Elf64_Shdr>(sections_, index); }
  std::string_view contents(const Elf64_Shdr& section) const {
    return slice(image_, section.sh_offset, section.sh_size);
  }

  std::optional<Symbol> find(std::string_view name, bool function) const {
    for (uint64_t index = 0; index < section_count(); ++index) {
      const Elf64_Shdr table = section(index);
      if (table.sh_type != SHT_SYMTAB) continue;
      const std::string_view symbols = contents(table);
      const std::string_view names = contents(section(table.sh_link));
      for (uint64_t i = 0; i < symbols.size() / sizeof(Elf64_Sym); ++i) {
        const auto symbol = record_at<Elf64_Sym>(symbols, i);
        if (symbol.st_shndx == SHN_UNDEF || (ELF64_ST_TYPE(symbol.st_info) == STT_FUNC) != function) continue;
        if (string_at(names, symbol.st_name) == name) return Symbol{i, symbol};
      }
    }
    return std::nullopt;
  }

 private:
  std::string_view image_;
  std::string_view sections_;
};

// NVIDIA's sections of attributes are lists of these. One of the sized format is followed by `size` bytes.
struct Attribute {
  static constexpr uint32_t kSectionType = SHT_LOPROC;
  static constexpr uint8_t kSizedFormat = 4;
  static constexpr uint8_t kRegisterCount = 0x2f;  // A function's symbol index and count, as 32-bit words.

  uint8_t format;
  uint8_t name;
  uint16_t size;
};

}  // namespace

std::optional<std::string> read_variable(const Cubin& cubin, std::string_view name) {
  const Elf elf(cubin.image);
  const std::optional<Elf::Symbol> found = elf.find(name, /*function=*/false);
  if (!found) return std::nullopt;
  const Elf64_Sym& symbol = found->entry;
  const Elf64_Shdr home = elf.section(symbol.st_shndx);
  if (home.sh_type != SHT_NOBITS)
    return std::string(slice(elf.contents(home), symbol.st_value, symbol.st_size));
  if (symbol.st_size > kLargestZeroVariable) damaged_cubin("a variable is larger than 64 MiB");
  return std::string(symbol.st_size, '\0');
}

std::optional<int> read_registers(const Cubin& cubin, std::string_view kernel) {
  const Elf elf(cubin.image);
  const std::optional<Elf::Symbol> symbol = elf.find(kernel, /*function=*/true);
  for (uint64_t index = 0; symbol && index < elf.section_count(); ++index) {
    if (elf.section(index).sh_type != Attribute::kSectionType) continue;
    for (std::string_view list = elf.contents(elf.section(index)); !list.empty();) {
      const auto attribute = record_at<Attribute>(list, 0);
      const std::string_view value =
          slice(list, sizeof attribute, attribute.format == Attribute::kSizedFormat ? attribute.size : 0);
      if (attribute.name == Attribute::kRegisterCount && record_at<uint32_t>(value, 0) == symbol->index) {
        return record_at<int32_t>(value, 1);
      }
      list.remove_prefix(sizeof attribute + value.size());
    }
  }
  return std::nullopt;
}

}  // namespace tilehound::jit
