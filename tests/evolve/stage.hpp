// A workspace with a stand-in for the compiler and the referee. A kernel's source says how it will do:
//
//   takes 9 us            its time, on every problem
//   takes 7 us if TEXT    where the problem or the config's source has TEXT, as "m=64" or "side = 8"
//   is wrong [if TEXT]    is timed, but fails the checks
//   faults [if TEXT]
//   does not compile
#pragma once

#include <gtest/gtest.h>

#include <random>

#include "base/format.hpp"
#include "evolve/tools.hpp"
#include "evolve/workspace.hpp"
#include "support/temp_folder.hpp"

namespace tilehound::evolve {

class ScriptedReferee : public referee::Referee {
 public:
  const gpu::Device& device() const override { return device_; }
  const Versions& versions() const override { return versions_; }
  std::vector<Verdict> screen(const Problem& problem, const Objective& objective,
                              const std::vector<jit::CubinPtr>& kernels) override;
  referee::Judgement judge(const Problem& problem, const Objective& objective,
                           const std::vector<jit::CubinPtr>& finalists) override;
  Verdict verify(const Problem& problem, const jit::CubinPtr& kernel) override;

  static constexpr double kBaselineUs = 12;
  double jitter = 0;  // The standard deviation of a screened time, as a share of it.

 private:
  gpu::Device device_ = gpu::named_device("h100");
  Versions versions_;
  std::mt19937 random_;
};

constexpr const char* kFirstLine = "// takes 10 us\n";

// Scored on M of 64 and 128, and holds out ten others, among them 56.
class Stage : public ::testing::Test {
 protected:
  Stage();

  // Fails the test if the tool does.
  std::string use(std::string_view tool, const Json& arguments = {}) const;
  // Adds `line` to the best version's source, and scores that.
  std::string submit(const std::string& line) const;
  void remove_gpu() { toolbox.machine.referee = nullptr; }
  Batch scored(Batch batch);
  void score_what_waits(const std::optional<Exam>& exam = std::nullopt);

  Workspace workspace() const { return Workspace(toolbox.workspace); }
  std::vector<std::string> standings() const;

  TempFolder folder;
  ScriptedReferee referee;
  Toolbox toolbox;
};

::testing::AssertionResult has(std::string_view text, std::string_view part);

}  // namespace tilehound::evolve
