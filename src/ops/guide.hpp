// What an operation can say about its kernels, for people. `explain` and `emit` know operations only through
// this.
#pragma once

#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "ops/problem.hpp"

namespace tilehound {

// From a kernel's launch description.
struct Footprint {
  int threads = 0;
  int shared_bytes = 0;
  int cluster = 1;   // Blocks.
  std::string work;  // A sentence on how the problem is divided.
};

// One optimisation, switched on in the config of the step before.
struct LadderStep {
  std::string name;
  std::string meaning;
  Config config;
  std::string obstacle;  // Why this problem cannot take the step; empty if it can.
};

// Makes the steps of a ladder in turn. One that the problem cannot take is listed, and then left out.
class LadderBuilder {
 public:
  LadderBuilder(const Problem& problem, const Target& target) : problem_(problem), target_(target) {}

  // `config` is a whole config's text.
  void start(std::string name, std::string meaning, std::string_view config);
  // `knobs` is "name=value,...".
  void add(std::string name, std::string meaning, std::string_view knobs);
  // Goes back to the last step that the problem could take, of whichever family.
  void resume();

  const Family& family() const { return *base_.family; }
  const std::vector<LadderStep>& steps() const { return steps_; }

 private:
  const Problem& problem_;
  const Target& target_;
  Config base_;
  std::vector<LadderStep> steps_;
};

class Guide {
 public:
  virtual ~Guide() = default;

  virtual Footprint footprint(const Problem& problem, const jit::Cubin& kernel) const = 0;
  // From the plainest kernel that the built-in families have. Without one, `explain` goes knob by knob.
  virtual std::vector<LadderStep> ladder(const Problem& /*problem*/, const Target& /*target*/) const {
    return {};
  }
  // What the operation's templates under standalone/ need to know of a problem, as C++ source.
  virtual std::map<std::string, std::string> standalone_values(const Problem& problem) const = 0;
  // Kernels of other operations that its trial runs, by the paths at which the stand-ins look for their
  // cubins.
  virtual std::map<std::string, jit::Program> helpers(const Problem& /*problem*/,
                                                      const gpu::Device& /*device*/) const {
    return {};
  }
};

const Guide& guide_of(const Problem& problem);

}  // namespace tilehound
