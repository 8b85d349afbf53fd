// The C entry points. Exceptions stop here, and become a status and a message.
#include <tilehound/tilehound.h>

#include <array>
#include <new>

#include "ops/gemm/kernel.hpp"
#include "runtime/engine.hpp"

using tilehound::Cause;
namespace runtime = tilehound::runtime;

struct tilehound_context {
  runtime::Engine engine;
};

static_assert(TILEHOUND_MAX_SCRATCH_BYTES == tilehound::gemm::kMaxScratchBytes);
static_assert(TILEHOUND_MAX_SCRATCH_BYTES >= tilehound::attention::kMaxScratchBytes);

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

template <class Body>
tilehound_status guarded(const Body& body) {
  try {
    body();
    return TILEHOUND_OK;
  } catch (const runtime::Refusal& refusal) {
    return report(refusal.status(), refusal.what());
  } catch (const tilehound::Error& error) {
    return report(status_of(error.cause()), error.what());
  } catch (const std::bad_alloc&) {
    return report(TILEHOUND_OUT_OF_MEMORY, "the host is out of memory");
  } catch (const std::exception& error) {
    return report(TILEHOUND_INTERNAL_ERROR, error.what());
  }
}

template <class T>
T& required(T* pointer, const char* name) {
  if (pointer == nullptr) tilehound::fail(Cause::kBadInput, "the {} pointer is null", name);
  return *pointer;
}

template <class Args>
tilehound_status query_scratch(tilehound_context* context, const Args* args, size_t* bytes) {
  return guarded([&] {
    required(bytes, "bytes") = 0;
    auto call = runtime::read_call(args, runtime::Purpose::kQuery);
    call.params.scratch = nullptr;
    call.scratch_bytes = TILEHOUND_MAX_SCRATCH_BYTES;
    *bytes = required(context, "context").engine.choice(call).scratch_bytes;
  });
}

template <class Args>
tilehound_status query_choice(tilehound_context* context, const Args* args, tilehound_choice* choice) {
  return guarded([&] {
    const auto call = runtime::read_call(args, runtime::Purpose::kQuery);
    const tilehound_choice known = required(context, "context").engine.choice(call);
    runtime::write_struct(choice, &known, sizeof known, "tilehound_choice");
  });
}

}  // namespace

const char* tilehound_last_error() { return last_error.data(); }

tilehound_status tilehound_create(const tilehound_options* options, tilehound_context** context) {
  return guarded([&] {
    required(context, "context") = nullptr;
    *context = new tilehound_context{runtime::Engine(runtime::read_options(options))};
  });
}

void tilehound_destroy(tilehound_context* context) { delete context; }

tilehound_status tilehound_gemm(tilehound_context* context, const tilehound_gemm_args* args, void* stream) {
  return guarded([&] {
    const runtime::Call call = runtime::read_call(args, runtime::Purpose::kLaunch);
    required(context, "context").engine.gemm(call, static_cast<CUstream>(stream));
  });
}

tilehound_status tilehound_gemm_scratch_bytes(tilehound_context* context, const tilehound_gemm_args* args,
                                              size_t* bytes) {
  return query_scratch(context, args, bytes);
}

tilehound_status tilehound_gemm_choice(tilehound_context* context, const tilehound_gemm_args* args,
                                       tilehound_choice* choice) {
  return query_choice(context, args, choice);
}

tilehound_status tilehound_gemm_winner(const tilehound_context* context, const tilehound_gemm_args* args,
                                       tilehound_winner* winner) {
  return guarded([&] {
    const runtime::Call call = runtime::read_call(args, runtime::Purpose::kQuery);
    const tilehound_winner known = required(context, "context").engine.winner(call);
    runtime::write_struct(winner, &known, sizeof known, "tilehound_winner");
  });
}

tilehound_status tilehound_attention(tilehound_context* context, const tilehound_attention_args* args,
                                     void* stream) {
  return guarded([&] {
    const runtime::AttentionCall call = runtime::read_call(args, runtime::Purpose::kLaunch);
    required(context, "context").engine.attend(call, static_cast<CUstream>(stream));
  });
}

tilehound_status tilehound_attention_scratch_bytes(tilehound_context* context,
                                                   const tilehound_attention_args* args, size_t* bytes) {
  return query_scratch(context, args, bytes);
}

tilehound_status tilehound_attention_choice(tilehound_context* context, const tilehound_attention_args* args,
                                            tilehound_choice* choice) {
  return query_choice(context, args, choice);
}

tilehound_status tilehound_get_stats(const tilehound_context* context, tilehound_stats* stats) {
  return guarded([&] {
    const tilehound_stats known = required(context, "context").engine.stats();
    runtime::write_struct(stats, &known, sizeof known, "tilehound_stats");
  });
}
