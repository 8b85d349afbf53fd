#include "dropin/originals.hpp"

#include <dlfcn.h>
#include <link.h>

#include <cstring>

#include "base/append_only_map.hpp"

namespace tilehound::dropin {
namespace {

// Beyond this many places in a program's code, each call looks its library up again.
constexpr size_t kMaxCallers = 4096;

// Null for an address in no file, and for one in the program itself.
void* open_library_at(const void* address) {
  Dl_info info{};
  link_map* module = nullptr;
  if (dladdr1(address, &info, reinterpret_cast<void**>(&module), RTLD_DL_LINKMAP) == 0) return nullptr;
  return *module->l_name != '\0' ? dlopen(module->l_name, RTLD_LAZY | RTLD_NOLOAD) : nullptr;
}

// Looks in a library and in those that it needs, and closes it.
void* take_symbol(void* library, const char* name) {
  if (library == nullptr) return nullptr;
  void* address = dlsym(library, name);
  dlclose(library);
  return address;
}

std::vector<std::string> loaded_cublas_files() {
  std::vector<std::string> files;
  dl_iterate_phdr(
      [](dl_phdr_info* module, size_t, void* found) {
        if (std::strstr(module->dlpi_name, "libcublas") != nullptr) {
          static_cast<std::vector<std::string>*>(found)->emplace_back(module->dlpi_name);
        }
        return 0;
      },
      &files);
  return files;
}

// `landmark` is a function of the library that the drop-in does not define. RTLD_NEXT would not do: it misses
// libraries that were loaded locally, as Python loads them. The result stays open for good.
void* open_original(const void* caller, const char* landmark) {
  void* address = take_symbol(open_library_at(caller), landmark);
  if (address == nullptr) address = dlsym(RTLD_DEFAULT, landmark);
  for (const std::string& file : loaded_cublas_files()) {
    if (address == nullptr) address = take_symbol(dlopen(file.c_str(), RTLD_LAZY | RTLD_NOLOAD), landmark);
  }
  return open_library_at(address);
}

// What TILEHOUND_LOAD_ENTRY reads from.
struct Original {
  void* handle;

  void* symbol(const char* name) const { return handle != nullptr ? dlsym(handle, name) : nullptr; }
};

template <class Table>
Table remembered(const void* caller, const char* landmark, Table (*load)(Original library)) {
  // Never destroyed, because other libraries call cuBLAS while the process exits.
  static auto& tables = *new AppendOnlyMap<uint64_t, Table>(kMaxCallers);
  const auto key = reinterpret_cast<uintptr_t>(caller);
  if (const Table* known = tables.find(key)) return *known;
  const Original library{open_original(caller, landmark)};
  const Table table = load(library);
  if (library.handle != nullptr) tables.insert(key, table);
  return table;
}

}  // namespace

Blas blas_of(const void* caller) {
  return remembered<Blas>(caller, "cublasGetStream_v2", [](Original library) {
    Blas table;
    TILEHOUND_ORIGINAL_BLAS(TILEHOUND_LOAD_ENTRY)
    TILEHOUND_LOAD_ENTRY(cublasGemmEx)
    TILEHOUND_LOAD_ENTRY(cublasGemmStridedBatchedEx)
    return table;
  });
}

Lt lt_of(const void* caller) {
  return remembered<Lt>(caller, "cublasLtMatmulDescGetAttribute", [](Original library) {
    Lt table;
    TILEHOUND_ORIGINAL_LT(TILEHOUND_LOAD_ENTRY)
    return table;
  });
}

}  // namespace tilehound::dropin
