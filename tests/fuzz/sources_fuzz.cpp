// A libFuzzer target for the importers; tests/sources/data seeds it. docs/sources.md has the command.
#include <sys/mman.h>
#include <unistd.h>

#include <cstdint>
#include <cstdlib>
#include <string>

#include "sources/sources.hpp"

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  using namespace tilehound;
  static const int file = memfd_create("source", 0);
  if (ftruncate(file, 0) != 0 || pwrite(file, data, size, 0) != static_cast<ssize_t>(size)) std::abort();

  const sources::Options options{.tokens = {8},
                                 .tensor_parallel = (size & 1) != 0 ? 2 : 1,
                                 .training = (size & 2) != 0,
                                 .separate_layers = (size & 4) != 0};
  const sources::Workload workload = sources::read({"/proc/self/fd/" + std::to_string(file)}, options);

  // Nothing is dropped in silence, and each problem is one that reads back.
  if (workload.entries.empty() && workload.unsupported.empty() && workload.errors.empty()) std::abort();
  for (const sources::Entry& entry : workload.entries) {
    const std::string text = entry.problem->text();
    const sources::Workload again = sources::read({text}, {});
    if (entry.calls < 1 || again.entries.size() != 1 || again.entries[0].problem->text() != text)
      std::abort();
  }
  return 0;
}
