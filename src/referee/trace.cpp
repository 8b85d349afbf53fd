#include "referee/trace.hpp"

#include <cstdio>
#include <map>
#include <string>

#include "base/files.hpp"
#include "base/format.hpp"

namespace tilehound::referee {
namespace {

struct Total {
  double seconds = 0;
  long count = 0;
};

std::string open_phases;  // "/judge/compare"
std::map<std::string, Total> totals;

}  // namespace

Phase::Phase(std::string_view name) : outer_length_(open_phases.size()) {
  open_phases.append("/").append(name);
}

Phase::~Phase() {
  Total& total = totals[open_phases];
  total.seconds += std::chrono::duration<double>(std::chrono::steady_clock::now() - start_).count();
  ++total.count;
  open_phases.resize(outer_length_);
}

void print_trace_if_asked() {
  if (environment("TILEHOUND_REFEREE_TRACE") != "1") return;
  std::string text = formatted("{:>9} {:>7}  phase of the referee's worker\n", "seconds", "times");
  for (const auto& [path, total] : totals) {
    text += formatted("{:9.3f} {:7}  {}\n", total.seconds, total.count, path.substr(1));
  }
  std::fputs(text.c_str(), stderr);
}

}  // namespace tilehound::referee
