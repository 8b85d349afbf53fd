// What evolving needs of the program around it.
#pragma once

#include <functional>

#include "referee/referee.hpp"
#include "search/run.hpp"

namespace tilehound::evolve {

struct Machine {
  search::Host host;
  std::function<referee::Referee&()> referee;  // Starts it on first use. Empty where there is no GPU.
  int gpu = 0;                                 // The referee's.
};

}  // namespace tilehound::evolve
