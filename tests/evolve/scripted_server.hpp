// A model server on loopback that plays a list of responses, and repeats the last for ever.
#pragma once

#include <mutex>
#include <string>
#include <thread>
#include <vector>

#include "evolve/records.hpp"

namespace tilehound::evolve {

struct Scripted {
  enum Manner { kWhole, kDropsHalfway, kStalls };

  std::string body;
  int status = 200;
  std::string headers;  // Each ends in \r\n.
  Manner manner = kWhole;
};

class ScriptedServer {
 public:
  struct Request {
    std::string head;
    Json body;
  };

  explicit ScriptedServer(std::vector<Scripted> script);
  ~ScriptedServer();

  std::string url() const { return url_; }
  std::vector<Request> requests() const;

 private:
  void serve(int connection);

  std::vector<Scripted> script_;
  int listener_;
  std::string url_;
  mutable std::mutex mutex_;
  std::vector<Request> requests_;
  std::thread thread_;
};

}  // namespace tilehound::evolve
