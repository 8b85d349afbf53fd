// Standard error, and Ctrl-C.
#pragma once

#include <string>
#include <string_view>

#include "jit/pool.hpp"
#include "search/run.hpp"

namespace tilehound::cli {

// Without the control characters that a terminal would act on. Line ends stay.
std::string printable(std::string text);

// A warning or an error, as "tilehound: ...". Thread-safe.
void note(std::string_view message);

// On a terminal, one line that is rewritten. Elsewhere, a new line every few seconds.
void show_progress(std::string_view doing, const search::Progress& progress);
void clear_progress();

// "42s", "3m05s", "2h10m"
std::string duration_text(search::Seconds time);

// From now on, Ctrl-C only sets interrupted(). Another, a second or more later, ends the program.
void catch_interrupts();
bool interrupted();

// Catches interrupts, and shows a run's progress. One that compiles needs a pool.
search::Host console_host(const char* doing, jit::CompilePool* pool = nullptr);

}  // namespace tilehound::cli
