// What a database or pack has for one GPU, arranged for look-up. It never changes once it is made.
#pragma once

#include <map>
#include <span>
#include <vector>

#include "db/database.hpp"
#include "runtime/binary.hpp"
#include "runtime/warnings.hpp"

namespace tilehound::runtime {

using gemm::code_of;

struct Tuned {
  gemm::Shape shape;
  Mode mode = Mode::kMixed;
  const Binary* binary = nullptr;
  // Against the best baseline, tuned or not.
  bool lost = false;           // It beat the binary by more than the noise.
  std::string vendor_recipe;   // Its recipe, if it won and has one.
  std::string vendor_version;  // That the recipe is for.
  // Against what cuBLAS runs without tuning, which is what a call gets when it is passed on.
  double speedup_over_default = 0;  // 0 if that was not measured.
  int64_t lowest_supported_m = 0;   // Below it, the measurements leave open that the binary is slower.
  double noise = 0;
};

class Catalog {
 public:
  // Warns of results that are stale, and skips those that this version cannot run, and those that were
  // tuned under other constraints. `device` must outlive it.
  Catalog(const db::Snapshot& snapshot, const gpu::Device& device, Mode preferred,
          const std::string& driver_version, Warnings& warnings, const Constraints& constraints = {});

  const Constraints& constraints() const { return constraints_; }

  // Whether a kernel, stored or not, takes the call and keeps the constraints.
  bool admits(const Binary& binary, const Call& call, Scratch scratch) const;

  std::span<const Tuned> winners() const { return winners_; }

  // The winners whose range covers the shape's M, the preferred mode's first. All were tuned at one M: the
  // nearest that is not smaller. Allocates nothing.
  std::span<const Tuned> covering(const gemm::Shape& shape) const;

  bool tuned_at_any_m(const gemm::Shape& shape) const;

  // The nearest problem's winner that takes the call, or else a general kernel, or else null.
  const Binary* stand_in(const Call& call, Scratch scratch) const;

 private:
  const Binary* add_binary(const std::string& config, const jit::CubinPtr& cubin);

  const gpu::Device& device_;
  Constraints constraints_;
  std::map<std::string, Binary> binaries_;  // Many winners share one.
  std::vector<Tuned> winners_;              // By problem, then M, then preference.
  std::vector<const Binary*> general_;
};

}  // namespace tilehound::runtime
