// Plans, which serve every operation alike.
#include "runtime/api/entry.hpp"

using namespace tilehound;
using namespace tilehound::runtime;

struct tilehound_plan {
  Engine& engine;
  const Operation& operation;
  std::unique_ptr<Call> call;
  Plan plan;
  std::array<int, Pointers().size()> alignments{};  // 0 for an operand that is not used.
};

namespace {

const Operation& named_operation(const char* name) { return find_operation(&required(name, "operation")); }

}  // namespace

void tilehound::runtime::write_choice(const Engine& engine, const Plan& plan, const Call& call,
                                      tilehound_choice* choice) {
  const policy::Estimate estimate = engine.estimate(plan, call).value_or(policy::Estimate{});
  const Binary* binary = plan.choice.binary;
  const char* other = plan.choice.source == Source::kCublasLt ? "cublaslt" : "";
  const tilehound_choice known{.source = static_cast<int32_t>(plan.choice.source),
                               .miss = static_cast<int32_t>(plan.choice.miss),
                               .config = binary != nullptr ? binary->config().c_str() : other,
                               .scratch_bytes = plan.scratch_bytes,
                               .expected_us = estimate.us,
                               .margin = estimate.margin};
  write_struct(choice, &known, sizeof known, "tilehound_choice");
}

tilehound_status tilehound_check(const char* operation, const void* args) {
  return guarded([&] { named_operation(operation).read_call(args); });
}

tilehound_status tilehound_plan_create(tilehound_context* context, const char* operation, const void* args,
                                       int32_t flags, tilehound_plan** plan, tilehound_choice* choice) {
  return guarded([&] {
    required(plan, "plan") = nullptr;
    const Scope scope = read_constant(flags, "flags", "0 or TILEHOUND_PLAN_TUNED_ONLY",
                                      std::array{Scope::kAnyKernel, Scope::kTunedOnly});
    const Operation& named = named_operation(operation);
    std::unique_ptr<Call> call = named.read_call(args);
    std::unique_ptr<tilehound_plan> made(
        new tilehound_plan{required(context, "context").engine, named, std::move(call)});
    made->plan = made->engine.plan(*made->call, most_scratch(*made->call), scope);
    std::ranges::transform(made->call->pointers(), made->alignments.begin(), [](const void* pointer) {
      return pointer == nullptr ? 0 : 1 << std::countr_zero(reinterpret_cast<uintptr_t>(pointer) | 16);
    });
    write_choice(made->engine, made->plan, *made->call, choice);
    *plan = made.release();
  });
}

const char* tilehound_operand_name(const char* operation, size_t index) {
  const char* name = nullptr;
  guarded([&] {
    const std::span<const char* const> names = named_operation(operation).operands;
    if (index < names.size()) name = names[index];
  });
  return name;
}

tilehound_status tilehound_plan_run(const tilehound_plan* plan, const void* const* operands, void* scratch,
                                    void* stream) {
  return guarded([&] {
    const std::span<const char* const> names = required(plan, "plan").operation.operands;
    Pointers at{};
    for (size_t i = 0; i < names.size(); ++i) {
      if (plan->alignments[i] == 0) continue;
      at[i] = (&required(operands, "operands"))[i];
      check_pointer(at[i], names[i], plan->alignments[i], Purpose::kLaunch);
    }
    const Workspace workspace = read_scratch(scratch, plan->plan.scratch_bytes, Purpose::kLaunch);
    const Choice choice =
        plan->engine.run(plan->plan, *plan->call, at, workspace, static_cast<CUstream>(stream));
    if (choice.source == Source::kNone && choice.miss != Miss::kNone)
      throw Refusal(TILEHOUND_NO_KERNEL, "the plan has no kernel; make it without TILEHOUND_PLAN_TUNED_ONLY");
  });
}

void tilehound_plan_destroy(tilehound_plan* plan) { delete plan; }
