// A plan of the C API, run on tensors.
#pragma once

#include <optional>
#include <vector>

#include "arguments.hpp"
#include "tensors.hpp"
#include "tilehound/tilehound.hpp"

namespace tilehound::python {

// With, for each of the operation's operands, the place of its tensor among those that it runs on.
class NativePlan {
 public:
  NativePlan(const Context& context, const char* operation, const nb::dict& fields, const nb::dict& places,
             bool tuned_only)
      : plan_(made(context, operation, arguments_of(operation, fields).get(), tuned_only)) {
    while (const char* name = tilehound_operand_name(operation, places_.size()))
      places_.push_back(places.contains(name) ? nb::cast<int>(places[name]) : kUnused);
  }

  const tilehound_choice& choice() const { return plan_.choice(); }

  // Places count through the inputs, and then what was made for the call, the scratch memory last.
  std::optional<const char*> run(const Tensors& tensors, const nb::tuple& inputs, const nb::list& made,
                                 uintptr_t stream) const {
    const auto address = [&](size_t place) {
      return tensors.address(place < inputs.size() ? nb::handle(inputs[place])
                                                   : nb::handle(made[place - inputs.size()]));
    };
    std::array<const void*, 32> operands{};
    for (size_t i = 0; i < places_.size(); ++i) {
      if (places_[i] != kUnused) operands.at(i) = address(places_[i]);
    }
    void* scratch = choice().scratch_bytes > 0 ? address(inputs.size() + made.size() - 1) : nullptr;
    const nb::gil_scoped_release unlocked;  // A launch waits when the stream's queue is full.
    try {
      plan_.run(operands.data(), scratch, reinterpret_cast<void*>(stream));
    } catch (const Failure& failure) {
      if (failure.status() != TILEHOUND_UNSUPPORTED) throw;
      return "operands";
    }
    return std::nullopt;
  }

 private:
  static constexpr int kUnused = -1;

  static Plan made(const Context& context, const char* operation, const void* args, bool tuned_only) {
    const nb::gil_scoped_release unlocked;  // Compiling takes a while.
    return context.plan(operation, args, tuned_only ? TILEHOUND_PLAN_TUNED_ONLY : 0);
  }

  Plan plan_;
  std::vector<int> places_;
};

}  // namespace tilehound::python
