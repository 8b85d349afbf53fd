#include "scripted_server.hpp"

#include <netinet/in.h>
#include <sys/socket.h>
#include <unistd.h>

#include <array>

#include "base/error.hpp"

namespace tilehound::evolve {
namespace {

bool receive_more(int connection, std::string& bytes) {
  std::array<char, 16384> chunk{};
  const ssize_t count = recv(connection, chunk.data(), chunk.size(), 0);
  if (count > 0) bytes.append(chunk.data(), count);
  return count > 0;
}

}  // namespace

ScriptedServer::ScriptedServer(std::vector<Scripted> script)
    : script_(std::move(script)), listener_(socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0)) {
  sockaddr_in address{.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
  auto* const generic = reinterpret_cast<sockaddr*>(&address);
  socklen_t size = sizeof address;
  if (bind(listener_, generic, size) != 0 || listen(listener_, 4) != 0 ||
      getsockname(listener_, generic, &size) != 0) {
    fail(Cause::kInternal, "cannot listen on loopback");
  }
  url_ = formatted("http://127.0.0.1:{}/v1", ntohs(address.sin_port));
  thread_ = std::thread([this] {
    for (int connection = 0; (connection = accept4(listener_, nullptr, nullptr, SOCK_CLOEXEC)) >= 0;
         close(connection))
      serve(connection);
  });
}

ScriptedServer::~ScriptedServer() {
  shutdown(listener_, SHUT_RDWR);
  thread_.join();
  close(listener_);
}

std::vector<ScriptedServer::Request> ScriptedServer::requests() const {
  const std::lock_guard lock(mutex_);
  return requests_;
}

void ScriptedServer::serve(int connection) {
  constexpr std::string_view kLength = "Content-Length: ";
  std::string bytes;
  while (bytes.find("\r\n\r\n") == std::string::npos) {
    if (!receive_more(connection, bytes)) return;
  }
  const size_t start = bytes.find("\r\n\r\n") + 4;
  const size_t length = std::stoul(bytes.substr(bytes.find(kLength) + kLength.size()));
  while (bytes.size() < start + length) {
    if (!receive_more(connection, bytes)) return;
  }

  std::unique_lock lock(mutex_);
  const Scripted& next = script_[std::min(requests_.size(), script_.size() - 1)];
  requests_.push_back({bytes.substr(0, start), Json::parse(bytes.substr(start))});
  lock.unlock();
  while (next.manner == Scripted::kStalls && receive_more(connection, bytes)) {
  }
  const std::string response = formatted(
      "HTTP/1.1 {} X\r\nConnection: close\r\n{}{}{}\r\n\r\n{}", next.status, next.headers, kLength,
      next.body.size(), next.body.substr(0, next.body.size() / (next.manner == Scripted::kWhole ? 1 : 2)));
  send(connection, response.data(), response.size(), MSG_NOSIGNAL);
}

}  // namespace tilehound::evolve
