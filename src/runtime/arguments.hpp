// The C API's structs, checked and turned into the runtime's own.
#pragma once

#include <tilehound/tilehound.h>

#include <optional>
#include <string>

#include "base/error.hpp"
#include "ops/gemm/shape.hpp"
#include "ops/objective.hpp"

namespace tilehound::runtime {

// A sound request that cannot be met, so that the caller may want to turn to another library.
class Refusal : public Error {
 public:
  Refusal(tilehound_status status, const std::string& message)
      : Error(Cause::kUnavailable, message), status_(status) {}
  tilehound_status status() const { return status_; }

 private:
  tilehound_status status_;
};

enum class CompilePolicy { kSync, kBackground, kOff };

// What is left open depends on the environment, or on whether the file is a pack.
struct Options {
  std::optional<std::string> path;
  int gpu = 0;
  Mode mode = Mode::kMixed;
  std::optional<CompilePolicy> compile;
  std::optional<bool> cublaslt;
  tilehound_warning_callback on_warning = nullptr;
  void* user_data = nullptr;
  Constraints constraints;
};

Options read_options(const tilehound_options* given);

// A valid call in canonical form: K is 0 if alpha is, operands that are not read are null, and strides that
// are never stepped over are those of a dense matrix.
struct Call {
  GemmKind kind;
  GemmParams params;
  size_t scratch_bytes = 0;

  bool empty() const { return params.m == 0 || params.n == 0 || params.batch == 0; }
  int matrices() const { return kind.grouped ? 1 : params.batch; }  // Of A, C and D.
  gemm::Shape shape() const { return {params.m, params.n, params.k, params.batch, kind}; }
};

// Whether the operands' pointers will be used, or only looked at.
enum class Purpose { kLaunch, kQuery };

// Allocates nothing unless it throws, or meets an epilogue's text for the first time.
Call read_call(const tilehound_gemm_args* given, Purpose purpose);

// Copies the fields of `known` that the caller's struct has room for, and zeroes any that it has beyond them.
void write_struct(void* given, const void* known, size_t known_size, const char* name);

}  // namespace tilehound::runtime
