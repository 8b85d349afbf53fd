// Reads a profiler's trace for the report.
#include <algorithm>
#include <filesystem>
#include <nlohmann/json.hpp>

#include "report_page.hpp"
#include "sources/json.hpp"
#include "sources/text.hpp"

namespace tilehound::cli {
namespace {

bool has_any(std::string_view text, std::initializer_list<std::string_view> parts) {
  return std::ranges::any_of(parts, [&](std::string_view part) { return sources::contains(text, part); });
}

// Attention and convolution kernels are built from GEMM templates, and often bear their names.
bool is_gemm_kernel(const std::string& name) {
  const std::string lower = lowercase(name);
  return has_any(lower, {"gemm", "gemv", "nvjet", "splitkreduce", "tilehound_"}) &&
         !has_any(lower, {"flash", "fmha", "attention", "implicit", "conv"});
}

void add_event(std::string_view text, GpuTime& time) {
  if (!has_any(text, {"\"kernel\"", "\"gpu_mem"})) return;  // This spares most events the parser.
  const sources::Json event = sources::parse_object(text);
  const std::string category = sources::scalar_text(sources::member(event, "cat"));
  const sources::Json& duration = sources::member(event, "dur");
  if (!is_one_of(category, {"kernel", "gpu_memcpy", "gpu_memset"}) || !duration.is_number()) return;
  time.all_us += duration.get<double>();
  if (is_gemm_kernel(sources::scalar_text(sources::member(event, "name"))))
    time.gemm_us += duration.get<double>();
}

}  // namespace

std::optional<GpuTime> read_gpu_time(const std::string& source) try {
  constexpr std::string_view kEvents = "\"traceEvents\"";
  std::error_code ignored;
  if (!std::filesystem::is_regular_file(source, ignored)) return std::nullopt;
  sources::Input input(source);
  const size_t start = input.peek().find(kEvents);
  if (start == std::string_view::npos) return std::nullopt;
  input.skip(start + kEvents.size());
  input.skip(std::min(input.peek().find('['), input.peek().size()));

  GpuTime time;
  sources::ObjectStream events(input);
  while (const std::optional<std::string_view> text = events.next()) add_event(*text, time);
  return time.all_us > 0 ? std::optional(time) : std::nullopt;
} catch (const Error&) {
  return std::nullopt;  // A share of a damaged trace would mislead.
}

}  // namespace tilehound::cli
