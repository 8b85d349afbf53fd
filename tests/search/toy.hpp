// An operation, a compiler and a referee small enough to reason about by hand.
#pragma once

#include <gtest/gtest.h>

#include <atomic>
#include <map>
#include <set>

#include "search/bench.hpp"
#include "search/tune.hpp"
#include "support/temp_folder.hpp"

namespace tilehound::search {

// The family "toy" has the knobs x and y, each from 0 to 7. Loading it again replaces it.
void load_toy_family(std::string_view source);
Config toy(int x, int y);
std::string toy_text(int x, int y);

// Its model ranks by x + y, and its neighbours are one step away in x, y or both. No config with x = 7 fits,
// but for the general one, (7, 7). Problems share their programs, unless the name begins with #.
sources::Entry toy_entry(const std::string& name, int64_t calls = 1, double bytes = 1e6);

// A toy's cubin is its config's text. The true time is 10 µs at `fastest`, and grows with the distance.
class ToyReferee : public referee::Referee {
 public:
  struct Call {
    std::string problem;
    std::vector<std::string> kernels;
  };

  const gpu::Device& device() const override { return device_; }
  const Versions& versions() const override { return software; }
  std::vector<Verdict> screen(const Problem& problem, const Objective& objective,
                              const std::vector<jit::CubinPtr>& kernels) override;
  referee::Judgement judge(const Problem& problem, const Objective& objective,
                           const std::vector<jit::CubinPtr>& finalists) override;
  Verdict verify(const Problem& problem, const jit::CubinPtr& kernel) override;

  // In order, and with any repeats.
  std::vector<std::string> screened() const;

  Config fastest = toy(4, 3);
  double slowdown = 1;  // Of every time.
  Versions software{"driver 1", "compiler 1", "vendor 1"};
  std::set<std::string> wrong;      // Kernels that are timed, but fail the checks.
  std::set<std::string> faulting;   // Kernels that cannot even be timed.
  std::set<std::string> too_large;  // Problems.
  std::function<void()> during_call = [] {};

  std::vector<Call> screens;
  std::vector<Call> judgings;
  std::atomic<int> steps = 0;  // As Pace counts them.

 private:
  std::vector<Verdict> time(const Problem& problem, const std::vector<jit::CubinPtr>& kernels,
                            std::vector<Call>& log);

  gpu::Device device_ = gpu::named_device("h100");
  std::atomic<bool> busy_ = false;
};

class ToyTest : public ::testing::Test {
 protected:
  ToyTest();

  static void SetUpTestSuite() { load_toy_family("// the first version"); }

  // Forgets the referee's earlier calls first.
  std::vector<Report> run_tune(const std::vector<sources::Entry>& entries);
  Report tune_one() { return run_tune({toy_entry("a")}).at(0); }

  db::Key key(const std::string& problem = "a") const;
  // By config.
  std::map<std::string, Outcome> stored_outcomes() const;

  TempFolder folder;
  db::Database database{folder / "toy.db", db::Database::Access::kWrite};
  ToyReferee referee;
  std::set<std::string> uncompilable;
  Host host;
  TuneOptions options;
};

}  // namespace tilehound::search
