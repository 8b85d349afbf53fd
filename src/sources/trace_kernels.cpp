#include "sources/trace_kernels.hpp"

#include <algorithm>
#include <cstring>
#include <nlohmann/json.hpp>

#include "sources/text.hpp"

namespace tilehound::sources {
namespace {

int64_t event_id(const Json& event, std::string_view key) {
  return plain_number(scalar_text(member(member(event, "args"), key))).value_or(-1);
}

// For a kernel with f32 inputs. CUTLASS names the older ones only by their instruction, m16n8k8 or m16n8k4.
bool names_tf32(std::string_view kernel) {
  return contains(kernel, "tf32") || contains(kernel, "1688gemm") || contains(kernel, "1684gemm");
}

}  // namespace

HostSpan host_span(const Json& event) {
  const auto microseconds = [&](std::string_view key) {
    return member(event, key).is_number() ? member(event, key).get<double>() : 0;
  };
  return {scalar_text(member(event, "pid")) + " " + scalar_text(member(event, "tid")), microseconds("ts"),
          microseconds("dur"), event_id(event, "External id")};
}

bool TracedKernels::may_concern(std::string_view event) {
  // The category "kernel", or a call such as cudaLaunchKernel. This is far quicker than find().
  return memmem(event.data(), event.size(), "ernel", 5) != nullptr;
}

void TracedKernels::take(const Json& event) {
  const std::string category = lowercase(scalar_text(member(event, "cat")));
  const int64_t correlation = event_id(event, "correlation");
  if (is_one_of(category, {"cuda_runtime", "cuda_driver", "runtime"})) {
    const HostSpan launch = host_span(event);
    launches_[launch.thread].emplace(launch.start_us, correlation);
  } else if (category == "kernel") {
    const Execution execution =
        names_tf32(scalar_text(member(event, "name"))) ? Execution::kWithTf32 : Execution::kWithoutTf32;
    const auto note = [&](std::unordered_map<int64_t, Execution>& kernels, int64_t id) {
      if (id >= 0) kernels[id] = std::max(kernels[id], execution);
    };
    note(by_correlation_, correlation);
    note(by_external_id_, event_id(event, "External id"));
  }
}

// Launches come first, because in some versions of PyTorch a kernel's external id is not its operator's.
Execution TracedKernels::execution_of(const HostSpan& call) const {
  const auto look_up = [](const std::unordered_map<int64_t, Execution>& kernels, int64_t id) {
    const auto place = kernels.find(id);
    return place == kernels.end() ? Execution::kUnknown : place->second;
  };
  const auto thread = launches_.find(call.thread);
  if (thread == launches_.end()) return look_up(by_external_id_, call.external_id);
  Execution execution = Execution::kOnCpu;
  for (auto launch = thread->second.lower_bound(call.start_us);
       launch != thread->second.end() && launch->first <= call.start_us + call.duration_us; ++launch) {
    execution = std::max(execution, look_up(by_correlation_, launch->second));
  }
  return execution;
}

}  // namespace tilehound::sources
