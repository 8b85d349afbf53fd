#include "referee/trace.hpp"

#include <cstdio>
#include <cstdlib>
#include <map>
#include <string>

#include "base/format.hpp"

namespace tilehound::referee {
namespace {

struct Trace {
  struct Total {
    double seconds = 0;
    long count = 0;
  };

  std::string open_phases;  // "/judge/compare"
  std::map<std::string, Total> totals;
};

Trace& the_trace() {
  static Trace trace;
  return trace;
}

}  // namespace

Phase::Phase(std::string_view name) : outer_length_(the_trace().open_phases.size()) {
  the_trace().open_phases.append("/").append(name);
}

Phase::~Phase() {
  Trace& trace = the_trace();
  Trace::Total& total = trace.totals[trace.open_phases];
  total.seconds += std::chrono::duration<double>(std::chrono::steady_clock::now() - start_).count();
  ++total.count;
  trace.open_phases.resize(outer_length_);
}

void print_trace_if_asked() {
  const char* setting = std::getenv("TILEHOUND_REFEREE_TRACE");
  if (setting == nullptr || std::string_view(setting) != "1") return;
  std::string text = formatted("{:>9} {:>7}  phase of the referee's worker\n", "seconds", "times");
  for (const auto& [path, total] : the_trace().totals) {
    text += formatted("{:9.3f} {:7}  {}\n", total.seconds, total.count, path.substr(1));
  }
  std::fputs(text.c_str(), stderr);
}

}  // namespace tilehound::referee
