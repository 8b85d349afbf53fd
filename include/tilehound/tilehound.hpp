// The C API with ownership and exceptions. It needs C++11, and tilehound.h documents every call.
#pragma once

#include <tilehound/tilehound.h>

#include <memory>
#include <stdexcept>

namespace tilehound {

class Failure : public std::runtime_error {
 public:
  Failure(tilehound_status status, const char* message) : std::runtime_error(message), status_(status) {}
  tilehound_status status() const { return status_; }

 private:
  tilehound_status status_;
};

inline void require(tilehound_status status) {
  if (status != TILEHOUND_OK) throw Failure(status, tilehound_last_error());
}

// Movable. It comes from Context::plan, and its members throw Failure.
class Plan {
 public:
  Plan(tilehound_context* context, const char* operation, const void* args, int32_t flags) : choice_() {
    tilehound_plan* plan = nullptr;
    choice_.struct_size = sizeof choice_;
    require(tilehound_plan_create(context, operation, args, flags, &plan, &choice_));
    plan_.reset(plan);
  }

  const tilehound_choice& choice() const { return choice_; }

  void run(const void* const* operands, void* scratch = nullptr, void* stream = nullptr) const {
    require(tilehound_plan_run(plan_.get(), operands, scratch, stream));
  }

 private:
  struct Destroy {
    void operator()(tilehound_plan* plan) const { tilehound_plan_destroy(plan); }
  };

  tilehound_choice choice_;
  std::unique_ptr<tilehound_plan, Destroy> plan_;
};

// Movable. Its members throw Failure.
class Context {
 public:
  explicit Context(const tilehound_options& options = tilehound_default_options()) {
    tilehound_context* context = nullptr;
    require(tilehound_create(&options, &context));
    context_.reset(context);
  }

  void gemm(const tilehound_gemm_args& args, void* stream = nullptr) const {
    require(tilehound_gemm(get(), &args, stream));
  }

  size_t scratch_bytes(const tilehound_gemm_args& args) const {
    size_t bytes = 0;
    require(tilehound_gemm_scratch_bytes(get(), &args, &bytes));
    return bytes;
  }

  tilehound_choice choice(const tilehound_gemm_args& args) const {
    tilehound_choice result = {};
    result.struct_size = sizeof result;
    require(tilehound_gemm_choice(get(), &args, &result));
    return result;
  }

  tilehound_winner winner(const tilehound_gemm_args& args) const {
    tilehound_winner result = {};
    result.struct_size = sizeof result;
    require(tilehound_gemm_winner(get(), &args, &result));
    return result;
  }

  tilehound_forecast forecast(const tilehound_gemm_args& args) const {
    tilehound_forecast result = {};
    result.struct_size = sizeof result;
    require(tilehound_gemm_forecast(get(), &args, &result));
    return result;
  }

  void attention(const tilehound_attention_args& args, void* stream = nullptr) const {
    require(tilehound_attention(get(), &args, stream));
  }

  size_t attention_scratch_bytes(const tilehound_attention_args& args) const {
    size_t bytes = 0;
    require(tilehound_attention_scratch_bytes(get(), &args, &bytes));
    return bytes;
  }

  tilehound_choice attention_choice(const tilehound_attention_args& args) const {
    tilehound_choice result = {};
    result.struct_size = sizeof result;
    require(tilehound_attention_choice(get(), &args, &result));
    return result;
  }

  Plan plan(const char* operation, const void* args, int32_t flags = 0) const {
    return {get(), operation, args, flags};
  }

  tilehound_stats stats() const {
    tilehound_stats result = {};
    result.struct_size = sizeof result;
    require(tilehound_get_stats(get(), &result));
    return result;
  }

  tilehound_context* get() const { return context_.get(); }

 private:
  struct Destroy {
    void operator()(tilehound_context* context) const { tilehound_destroy(context); }
  };

  std::unique_ptr<tilehound_context, Destroy> context_;
};

}  // namespace tilehound
