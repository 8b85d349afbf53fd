// What evolving needs of the program around it.
#pragma once

#include <functional>
#include <future>
#include <stdexcept>

#include "referee/referee.hpp"
#include "search/run.hpp"

namespace tilehound::evolve {

struct Machine {
  search::Host host;
  std::function<std::shared_future<std::string>(const jit::Program&)> compile_for_log;  // As in CompilePool.
  std::function<referee::Referee&()> referee;  // Starts it on first use. Empty where there is no GPU.
  int gpu = 0;                                 // The referee's.
};

// It is no Error, so that it cannot be recorded as a try's fault.
struct Interrupted : std::runtime_error {
  Interrupted() : std::runtime_error("interrupted, or out of time") {}
};

// What the compiler gives or throws, unless the host is interrupted first.
template <class Result>
Result await_compiler(const search::Host& host, const std::shared_future<Result>& pending) {
  while (pending.wait_for(std::chrono::milliseconds(50)) != std::future_status::ready) {
    if (host.interrupted()) throw Interrupted();
  }
  return pending.get();
}

}  // namespace tilehound::evolve
