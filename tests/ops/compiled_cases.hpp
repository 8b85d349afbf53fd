// Compiles cases side by side, and puts them through the referee.
#pragma once

#include <gtest/gtest.h>

#include <thread>

#include "jit/pool.hpp"
#include "ops/random_cases.hpp"
#include "support/shared_referee.hpp"

namespace tilehound {

// Calls `check` with each case's kernel. A kernel that does not compile is a failure.
template <class Check>
void for_each_compiled(const std::vector<Case>& cases, const gpu::Device& device, Check check) {
  jit::CompilePool pool(static_cast<int>(std::thread::hardware_concurrency()));
  std::vector<std::shared_future<jit::CubinPtr>> cubins;
  cubins.reserve(cases.size());
  for (const Case& each : cases) cubins.push_back(pool.submit(each.problem->program(device, each.config)));
  for (size_t i = 0; i < cases.size(); ++i) {
    SCOPED_TRACE(cases[i].problem->text() + " " + to_string(cases[i].config));
    EXPECT_NO_THROW(check(cases[i], cubins[i].get()));
  }
}

inline void expect_right(const std::vector<Case>& cases) {
  for_each_compiled(cases, shared_referee().device(), [&](const Case& each, const jit::CubinPtr& cubin) {
    const Verdict verdict = shared_referee().verify(*each.problem, cubin);
    EXPECT_EQ(verdict.outcome, Outcome::kTimed) << verdict.reason;
  });
}

}  // namespace tilehound
