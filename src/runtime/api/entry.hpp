// What the C entry points share. Exceptions stop here, and become a status and a message.
#pragma once

#include "ops/arguments.hpp"
#include "runtime/engine.hpp"

struct tilehound_context {
  tilehound::runtime::Engine engine;
};

namespace tilehound::runtime {

// Of the exception that is being handled. Its message becomes this thread's last error.
tilehound_status report_exception();

template <class Body>
tilehound_status guarded(const Body& body) {
  try {
    body();
    return TILEHOUND_OK;
  } catch (const std::exception&) {
    return report_exception();
  }
}

template <class T>
T& required(T* pointer, const char* name) {
  if (pointer == nullptr) fail(Cause::kBadInput, "the {} pointer is null", name);
  return *pointer;
}

// What a plan may count on. An operation that cannot do without scratch memory gets all that it needs.
inline size_t most_scratch(const Call& call) {
  return call.problem().operation().needs_scratch ? SIZE_MAX : TILEHOUND_MAX_SCRATCH_BYTES;
}

void write_choice(const Engine& engine, const Plan& plan, const Call& call, tilehound_choice* choice);

// An operation's three typed entry points.
template <class TypedCall, class Args>
tilehound_status launch_call(tilehound_context* context, const Args* args, void* stream) {
  return guarded([&] {
    const TypedCall call(args, Purpose::kLaunch);
    required(context, "context").engine.launch(call, static_cast<CUstream>(stream));
  });
}

template <class TypedCall, class Args>
tilehound_status query_scratch(tilehound_context* context, const Args* args, size_t* bytes) {
  return guarded([&] {
    required(bytes, "bytes") = 0;
    const TypedCall call(args, Purpose::kQuery);
    *bytes = required(context, "context").engine.plan(call, most_scratch(call)).scratch_bytes;
  });
}

template <class TypedCall, class Args>
tilehound_status query_choice(tilehound_context* context, const Args* args, tilehound_choice* choice) {
  return guarded([&] {
    const TypedCall call(args, Purpose::kQuery);
    Engine& engine = required(context, "context").engine;
    write_choice(engine, engine.plan(call, call.scratch.bytes), call, choice);
  });
}

}  // namespace tilehound::runtime
