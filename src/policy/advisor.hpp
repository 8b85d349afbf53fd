// What a policy makes of one problem. It needs no GPU.
#pragma once

#include <functional>

#include "policy/features.hpp"

namespace tilehound::policy {

// How many of the cost model's best a policy chooses among, at least.
constexpr size_t kMenuSize = 32;

// Its arguments must outlive it.
class Advisor {
 public:
  Advisor(const Policy& policy, const Problem& problem, const Target& target);

  // Whether any network was trained in the problem's domain. If not, the advice is the cost model's.
  bool is_trained() const { return !trained_.empty(); }

  // The same candidates, with the policy's times, the fastest first.
  std::vector<Candidate> reconsider(std::vector<Candidate> candidates);

  // 0 if no cost model covers the config.
  double time_of(const Config& config);

  // Of the kernel that a program gets without tilehound; 0 if the policy has not learnt it in this domain.
  double stock_us() const;

  // The end of a walk from `start`, which has the policy's time, along neighbours that the policy prefers.
  using Filter = std::function<bool(const Config&)>;
  Candidate polish(Candidate start, const Filter& allowed = {});

  // As Problem::rank: the cost model's best, reconsidered, and the best of those polished. A filter may leave
  // fewer than `count`.
  std::vector<Candidate> rank(size_t count, const Filter& allowed = {});

 private:
  struct Trained {
    const Network* network = nullptr;
    Features features;  // Of the last call, whose names serve the next.
    std::vector<int> places;
  };

  void correct(const Family& family, Trained& trained, std::vector<Candidate>& candidates) const;

  const Problem& problem_;
  const Target& target_;
  Describer describer_;
  std::map<const Family*, Trained> trained_;
  const Network* stock_ = nullptr;
};

}  // namespace tilehound::policy
