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

  static void require(tilehound_status status) {
    if (status != TILEHOUND_OK) throw Failure(status, tilehound_last_error());
  }

  std::unique_ptr<tilehound_context, Destroy> context_;
};

}  // namespace tilehound
