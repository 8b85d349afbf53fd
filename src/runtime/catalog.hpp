// What a database or pack has for one GPU and operation, arranged for look-up. It never changes once it is
// made. M stands for any operation's Op::tokens.
#pragma once

#include <map>
#include <span>
#include <vector>

#include "db/database.hpp"
#include "runtime/binary.hpp"
#include "runtime/warnings.hpp"

namespace tilehound::runtime {

template <class Op>
struct Tuned {
  typename Op::Shape shape;
  Mode mode = Mode::kMixed;
  const Binary<Op>* binary = nullptr;
  // Against the best baseline, tuned or not.
  bool lost = false;           // It beat the binary by more than the noise.
  std::string vendor_recipe;   // Its recipe, if it won and has one.
  std::string vendor_version;  // That the recipe is for.
  // Against what cuBLAS runs without tuning, which is what a call gets when it is passed on.
  double speedup_over_default = 0;  // 0 if that was not measured.
  int64_t lowest_supported_m = 0;   // Below it, the measurements leave open that the binary is slower.
  double noise = 0;
};

template <class Op>
class Catalog {
 public:
  using Call = typename Op::Call;
  using Shape = typename Op::Shape;

  // Warns of results that are stale, and skips those that this version cannot run, and those that were
  // tuned under other constraints. `device` must outlive it.
  Catalog(const db::Snapshot& snapshot, const gpu::Device& device, Mode preferred,
          const std::string& driver_version, Warnings& warnings, const Constraints& constraints = {});

  const Constraints& constraints() const { return constraints_; }

  // Whether a kernel, stored or not, takes the call and keeps the constraints.
  bool admits(const Binary<Op>& binary, const Call& call, Scratch scratch) const;

  std::span<const Tuned<Op>> winners() const { return winners_; }

  // The winners whose range covers the shape's M, the preferred mode's first. All were tuned at one M: the
  // nearest that is not smaller. Allocates nothing.
  std::span<const Tuned<Op>> covering(const Shape& shape) const;

  bool tuned_at_any_m(const Shape& shape) const;

  // The nearest problem's winner that takes the call, or else a general kernel, or else null.
  const Binary<Op>* stand_in(const Call& call, Scratch scratch) const;

 private:
  const Binary<Op>* add_binary(const std::string& config, const jit::CubinPtr& cubin);

  const gpu::Device& device_;
  Constraints constraints_;
  std::map<std::string, Binary<Op>> binaries_;  // Many winners share one.
  std::vector<Tuned<Op>> winners_;              // By problem, then M, then preference.
  std::vector<const Binary<Op>*> general_;
};

}  // namespace tilehound::runtime
