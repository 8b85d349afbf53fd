#include "referee/stopwatch.hpp"

#include <algorithm>
#include <chrono>
#include <thread>

#include "ops/workbench.hpp"
#include "referee/statistics.hpp"
#include "referee/trace.hpp"

namespace tilehound::referee {
namespace {

// Deals out the rounds of one stopwatch. The seats are shuffled whenever the entrants change.
class Dealer {
 public:
  explicit Dealer(std::mt19937& random) : random_(random) {}

  std::vector<size_t> next_round(const std::vector<size_t>& entrants) {
    if (!std::is_permutation(seats_.begin(), seats_.end(), entrants.begin(), entrants.end())) {
      seats_ = entrants;
      std::shuffle(seats_.begin(), seats_.end(), random_);
    }
    std::vector<size_t> order = balanced_order(seats_.size(), round_++);
    for (size_t& seat : order) seat = seats_[seat];
    return order;
  }

 private:
  std::mt19937& random_;
  std::vector<size_t> seats_;
  size_t round_ = 0;
};

Enqueue capture_graph(const Track& track, const Enqueue& work) {
  if (track.capture) return track.capture(work);
  CUstream stream = track.workbench.stream();
  return [stream, graph = std::shared_ptr(gpu::capture(stream, work))] {
    gpu::check(gpu::driver().cuGraphLaunch(graph.get(), stream), "launching a graph");
  };
}

// Mode::kOffline and Mode::kMixed: events around one launch of a graph, after L2 has been flushed.
class GraphStopwatch final : public Stopwatch {
 public:
  GraphStopwatch(Track& track, const Objective& objective, const std::vector<TimedCall>& contenders,
                 int calls)
      : track_(track),
        dealer_(track.random),
        contenders_(contenders.size()),
        calls_(calls),
        mixed_(objective.mode == Mode::kMixed),
        warm_(objective.warm) {
    const Phase phase("capture");
    const auto add_lane = [&](const TimedCall& call) {
      Enqueue launch = capture_graph(track, [&] {
        for (int set = 0; set < calls; ++set) {
          if (mixed_) track.workbench.launch_spacer();
          call(warm_ ? 0 : set);
        }
      });
      lanes_.push_back({std::move(launch), {}});
    };
    for (const TimedCall& call : contenders) add_lane(call);
    if (mixed_) add_lane([](int) {});
  }

  ~GraphStopwatch() override {
    const Phase phase("destroy graphs");
    lanes_.clear();
  }

  size_t contenders() const override { return contenders_; }
  double spent_us() const override { return spent_us_; }
  void rehearse() override {
    for (const Lane& lane : lanes_) lane.launch();
    track_.workbench.synchronize();
  }

  double deducted_us() const override { return mixed_ ? median(lanes_.back().samples) : 0; }

  void sample(const std::vector<size_t>& entrants, int rounds) override {
    const Phase phase("sample");
    std::vector<size_t> order;
    for (int round = 0; round < rounds; ++round) {
      // The spacers alone go between rounds. Among the entrants, they would give one of them a rest.
      if (mixed_) order.push_back(contenders_);
      for (const size_t lane : dealer_.next_round(entrants)) order.push_back(lane);
    }
    while (track_.events.size() < 2 * order.size()) track_.events.push_back(gpu::make_event());

    track_.workbench.enqueue_at_once([&] { enqueue(order); });
    track_.workbench.synchronize();
    for (size_t i = 0; i < order.size(); ++i) {
      float milliseconds = 0;
      gpu::check(gpu::driver().event_elapsed_time(&milliseconds, event(2 * i), event(2 * i + 1)),
                 "reading the GPU's clock");
      lanes_[order[i]].samples.push_back(1e3 * milliseconds / calls_);
      spent_us_ += 1e3 * milliseconds;
    }
  }

  std::vector<double> samples(size_t contender) const override {
    // A kernel that does nothing may come out below the spacers, and ratios need a positive time.
    constexpr double kLeastUs = 0.001;
    const double deducted = deducted_us();
    std::vector<double> net = lanes_[contender].samples;
    for (double& us : net) us = std::max(us - deducted, kLeastUs);
    return net;
  }

 private:
  struct Lane {
    Enqueue launch;
    std::vector<double> samples;
  };

  CUevent event(size_t index) const { return track_.events[index].get(); }

  void enqueue(const std::vector<size_t>& order) const {
    const gpu::Driver& driver = gpu::driver();
    CUstream stream = track_.workbench.stream();
    // One untimed launch, or the very first sample would meet cold TLBs and a rested GPU.
    if (spent_us_ == 0) lanes_[order.back()].launch();
    for (size_t i = 0; i < order.size(); ++i) {
      track_.workbench.flush_l2();
      // A kernel warms L2 itself, so that it depends on no other's cache hints.
      if (warm_) lanes_[order[i]].launch();
      gpu::check(driver.cuEventRecord(event(2 * i), stream), "starting the GPU's clock");
      lanes_[order[i]].launch();
      gpu::check(driver.cuEventRecord(event(2 * i + 1), stream), "stopping the GPU's clock");
    }
  }

  Track& track_;
  Dealer dealer_;
  size_t contenders_;
  int calls_;
  bool mixed_;
  bool warm_;
  std::vector<Lane> lanes_;  // The contenders, and in Mode::kMixed then the spacers alone.
  double spent_us_ = 0;
};

// Mode::kServer: the host's clock from a call to its completion, after the GPU has idled.
class HostStopwatch final : public Stopwatch {
 public:
  HostStopwatch(Track& track, const Objective& objective, std::vector<TimedCall> contenders)
      : track_(track),
        dealer_(track.random),
        gaps_(objective.gap_us - objective.gap_us / 2, int64_t{objective.gap_us} + objective.gap_us / 2),
        calls_(std::move(contenders)),
        samples_(calls_.size()),
        warm_(objective.warm) {
    // A first call pays for things that a server pays for only once.
    HostStopwatch::rehearse();
  }

  void rehearse() override {
    for (const TimedCall& call : calls_) call(0);
  }

  size_t contenders() const override { return calls_.size(); }
  double spent_us() const override { return spent_us_; }
  std::vector<double> samples(size_t contender) const override { return samples_[contender]; }

  void sample(const std::vector<size_t>& entrants, int rounds) override {
    const Phase phase("sample");
    for (int round = 0; round < rounds; ++round) {
      // Waking takes longer after a longer gap, so a round's entrants all get the same one.
      const std::chrono::microseconds gap(gaps_(track_.random));
      for (const size_t i : dealer_.next_round(entrants)) {
        samples_[i].push_back(time_after(gap, calls_[i]));
        spent_us_ += static_cast<double>(gap.count()) + samples_[i].back();
      }
    }
  }

 private:
  double time_after(std::chrono::microseconds gap, const TimedCall& call) const {
    track_.workbench.flush_l2();
    if (warm_) call(0);
    track_.workbench.synchronize();
    std::this_thread::sleep_for(gap);
    const auto start = std::chrono::steady_clock::now();
    call(0);
    track_.workbench.synchronize();
    return std::chrono::duration<double, std::micro>(std::chrono::steady_clock::now() - start).count();
  }

  Track& track_;
  Dealer dealer_;
  std::uniform_int_distribution<int64_t> gaps_;
  std::vector<TimedCall> calls_;
  std::vector<std::vector<double>> samples_;
  bool warm_;
  double spent_us_ = 0;
};

}  // namespace

std::unique_ptr<Stopwatch> make_stopwatch(Track& track, const Objective& objective,
                                          std::vector<TimedCall> contenders, int calls) {
  if (objective.mode == Mode::kServer)
    return std::make_unique<HostStopwatch>(track, objective, std::move(contenders));
  return std::make_unique<GraphStopwatch>(track, objective, contenders, calls);
}

}  // namespace tilehound::referee
