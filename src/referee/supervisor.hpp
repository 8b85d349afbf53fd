// The referee's side of the worker: it keeps the time limit, finds who is to blame, and replaces the worker.
#pragma once

#include <functional>
#include <memory>

#include "base/subprocess.hpp"
#include "referee/referee.hpp"

namespace tilehound::referee {

// A running worker, as Subprocess describes one. Destroying it ends the worker.
class Channel {
 public:
  virtual ~Channel() = default;
  virtual bool send(std::string_view message) = 0;
  virtual Subprocess::Reply receive(std::chrono::milliseconds limit) = 0;
};

struct Surroundings {
  gpu::Device device;
  std::function<std::unique_ptr<Channel>()> start_worker;
  std::function<int()> count_other_users;  // Called only while one worker is running.
};

// How many processes compute on this GPU besides this one and its one running worker; 0 if NVML cannot tell.
// In a container NVML's process ids are not ours, so processes are counted and not identified.
int count_other_users(int ordinal);

std::unique_ptr<Referee> make_supervisor(Options options, Surroundings surroundings);

}  // namespace tilehound::referee
