// Errors, contexts and statistics.
#include "runtime/api/entry.hpp"

namespace tilehound::runtime {
namespace {

// Of fixed size, so that reporting a lack of memory needs none.
thread_local std::array<char, 2048> last_error{};

tilehound_status report(tilehound_status status, std::string_view message) {
  last_error.at(message.copy(last_error.data(), last_error.size() - 1)) = '\0';
  return status;
}

tilehound_status status_of(Cause cause) {
  switch (cause) {
    case Cause::kBadInput:
      return TILEHOUND_BAD_ARGUMENT;
    case Cause::kUnavailable:
      return TILEHOUND_UNAVAILABLE;
    case Cause::kOutOfMemory:
      return TILEHOUND_OUT_OF_MEMORY;
    case Cause::kGpu:
      return TILEHOUND_GPU_ERROR;
    case Cause::kCompile:
      return TILEHOUND_NO_KERNEL;
    case Cause::kStorage:
      return TILEHOUND_STORAGE_ERROR;
    case Cause::kInternal:
      break;
  }
  return TILEHOUND_INTERNAL_ERROR;
}

}  // namespace

tilehound_status report_exception() {
  try {
    throw;
  } catch (const Refusal& refusal) {
    return report(refusal.status(), refusal.what());
  } catch (const Error& error) {
    return report(status_of(error.cause()), error.what());
  } catch (const std::bad_alloc&) {
    return report(TILEHOUND_OUT_OF_MEMORY, "the host is out of memory");
  } catch (const std::exception& error) {
    return report(TILEHOUND_INTERNAL_ERROR, error.what());
  }
}

}  // namespace tilehound::runtime

using namespace tilehound;
using namespace tilehound::runtime;

const char* tilehound_last_error() { return last_error.data(); }

tilehound_status tilehound_create(const tilehound_options* options, tilehound_context** context) {
  return guarded([&] {
    required(context, "context") = nullptr;
    *context = new tilehound_context{Engine(read_options(options))};
  });
}

void tilehound_destroy(tilehound_context* context) { delete context; }

tilehound_status tilehound_get_stats(const tilehound_context* context, tilehound_stats* stats) {
  return guarded([&] {
    const tilehound_stats known = required(context, "context").engine.stats();
    write_struct(stats, &known, sizeof known, "tilehound_stats");
  });
}
