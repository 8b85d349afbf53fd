#include "console.hpp"

#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cmath>
#include <csignal>
#include <cstdio>
#include <mutex>

#include "base/files.hpp"
#include "base/format.hpp"
#include "jit/compiler.hpp"

namespace tilehound::cli {
namespace {

constexpr search::Seconds kProgressInterval{5};
constexpr const char* kEraseLine = "\r\033[K";

std::mutex console_mutex;  // For these two.
bool progress_on_screen = false;
search::Seconds last_progress_line{0};

std::atomic<double> interrupted_at = 0;  // steady_time(), or 0.

void erase_progress() {
  if (progress_on_screen) std::fputs(kEraseLine, stderr);
  progress_on_screen = false;
}

// `timeout` and other launchers deliver one interrupt twice, so a prompt second one does not count.
void on_interrupt(int signal) {
  const double now = search::steady_time().count();
  if (interrupted_at == 0) {
    interrupted_at = now;
  } else if (now - interrupted_at >= 1) {
    std::signal(signal, SIG_DFL);
    std::raise(signal);
  }
}

}  // namespace

std::string printable(std::string text) {
  std::ranges::replace_if(
      text, [](unsigned char c) { return (c < ' ' && c != '\n') || c == 0x7f; }, ' ');
  return text;
}

void note(std::string_view message) {
  const std::lock_guard lock(console_mutex);
  erase_progress();
  std::fputs(printable(formatted("tilehound: {}\n", message)).c_str(), stderr);
}

void show_progress(std::string_view doing, const search::Progress& progress) {
  static const bool on_terminal = isatty(STDERR_FILENO) == 1 && environment("TERM") != "dumb";
  std::string line = formatted("{}: {} of {} done in {}", doing, progress.done, progress.total,
                               duration_text(progress.elapsed));
  if (interrupted()) {
    line = "stopping after the measurement in progress; Ctrl-C again stops at once";
  } else if (progress.left) {
    line += formatted(", about {} left", duration_text(*progress.left));
  }

  const std::lock_guard lock(console_mutex);
  if (on_terminal) {
    std::fputs((kEraseLine + line).c_str(), stderr);
    progress_on_screen = true;
  } else if (progress.elapsed - last_progress_line >= kProgressInterval) {
    std::fputs((line + "\n").c_str(), stderr);
    last_progress_line = progress.elapsed;
  }
}

void clear_progress() {
  const std::lock_guard lock(console_mutex);
  erase_progress();
}

std::string duration_text(search::Seconds time) {
  const int64_t seconds = std::llround(time.count());
  if (seconds < 60) return formatted("{}s", seconds);
  if (seconds < 3600) return formatted("{}m{:02}s", seconds / 60, seconds % 60);
  return formatted("{}h{:02}m", seconds / 3600, seconds / 60 % 60);
}

void catch_interrupts() { std::signal(SIGINT, on_interrupt); }

bool interrupted() { return interrupted_at != 0; }

search::Host console_host(const char* doing, jit::CompilePool* pool) {
  catch_interrupts();
  return {.compile = [pool](const jit::Program& program) { return pool->submit(program); },
          .is_cached = jit::is_cached,
          .interrupted = interrupted,
          .progress = [doing](const search::Progress& progress) { show_progress(doing, progress); }};
}

}  // namespace tilehound::cli
