#pragma once

#include "referee/referee.hpp"

namespace tilehound {

// One for all of a program's tests, because a worker takes a second or two to start.
inline referee::Referee& shared_referee() {
  static const std::unique_ptr<referee::Referee> one = referee::start_referee({});
  return *one;
}

}  // namespace tilehound
