// What a database or pack has for one GPU, arranged for look-up. It never changes once it is made.
#pragma once

#include <map>
#include <span>
#include <vector>

#include "db/database.hpp"
#include "runtime/binary.hpp"
#include "runtime/warnings.hpp"

namespace tilehound::runtime {

struct Tuned {
  Signature signature;
  Mode mode = Mode::kMixed;
  const Binary* binary = nullptr;
  std::unique_ptr<VendorSolution> vendor;  // The best baseline, if it is faster and can be run from here.

  // Against what the vendor runs without tuning, which is what a call gets when it is passed on.
  double speedup = 0;  // 0 if that was not measured.
  double noise = 0;
  bool slower = false;
  int64_t fewest_supported_tokens = 0;  // With fewer, the measurements leave open that the binary is slower.
};

class Catalog {
 public:
  struct Settings {
    Mode preferred = Mode::kMixed;
    std::string driver_version;
    Constraints constraints;
    bool vendor = false;  // Whether to prepare the baselines that won, in the current context.
  };

  // Warns of results that are stale, and skips those that this version cannot run, and those that were
  // tuned under other constraints. `device` must outlive it.
  Catalog(const db::Snapshot& snapshot, const gpu::Device& device, const Settings& settings,
          Warnings& warnings);

  const Constraints& constraints() const { return constraints_; }
  std::span<const Tuned> winners() const { return winners_; }

  // The winners whose range covers the signature's tokens, the preferred mode's first. All were tuned at one
  // token count: the nearest that is not smaller. Allocates nothing.
  std::span<const Tuned> covering(const Signature& signature) const;
  bool has_series(const Signature& signature) const;

  // The nearest problem's winner that can run the call, or else a general kernel, or else null.
  const Binary* stand_in(const Call& call, const Demands& demands) const;

 private:
  const Binary* add_binary(const Problem& problem, const std::string& config, const jit::CubinPtr& cubin);

  const gpu::Device& device_;
  Constraints constraints_;
  std::map<std::string, Binary> binaries_;  // Many winners share one.
  std::vector<Tuned> winners_;              // By series, then tokens, then preference.
  std::vector<const Binary*> general_;
};

}  // namespace tilehound::runtime
