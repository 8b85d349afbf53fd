#include "runtime/options.hpp"

#include "ops/arguments.hpp"

namespace tilehound::runtime {

Options read_options(const tilehound_options* given) {
  if (given == nullptr) return {.constraints = serving_constraints()};
  const auto options = read_struct(given, tilehound_default_options(), sizeof(size_t), "tilehound_options");
  if (options.gpu < 0) fail(Cause::kBadInput, "gpu is {}; expected an ordinal, from 0", options.gpu);
  return {
      .path = options.path != nullptr ? std::optional<std::string>(options.path) : std::nullopt,
      .gpu = options.gpu,
      .mode = read_constant(options.mode, "mode", "a TILEHOUND_MODE_ constant",
                            std::array{Mode::kMixed, Mode::kOffline, Mode::kServer}),
      .compile = read_constant(
          options.compile, "compile", "a TILEHOUND_COMPILE_ constant",
          std::array<std::optional<CompilePolicy>, 4>{std::nullopt, CompilePolicy::kSync,
                                                      CompilePolicy::kBackground, CompilePolicy::kOff}),
      .cublaslt = read_constant(options.cublaslt, "cublaslt", "a TILEHOUND_CUBLASLT_ constant",
                                std::array<std::optional<bool>, 3>{std::nullopt, true, false}),
      .on_warning = options.on_warning,
      .user_data = options.user_data,
      .constraints = serving_constraints(options.sms, options.batch_invariant),
  };
}

}  // namespace tilehound::runtime
