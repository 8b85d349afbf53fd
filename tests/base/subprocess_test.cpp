#include "base/subprocess.hpp"

#include <gtest/gtest.h>
#include <unistd.h>

#include <csignal>
#include <future>
#include <random>

#include "base/error.hpp"
#include "base/files.hpp"
#include "support/child.hpp"

namespace tilehound {
namespace {

using Status = Subprocess::Reply::Status;
using Words = std::vector<std::string>;
constexpr std::chrono::minutes kPatience{1};

const ChildCommand kEcho("echo", [](const Words& arguments) {
  for (const std::string& argument : arguments) send_to_parent(argument);
  while (const auto message = receive_from_parent()) {
    if (*message == "exit") return 7;
    if (*message == "kill") raise(SIGTERM);
    if (*message == "interrupt") raise(SIGINT);
    send_to_parent(*message);
  }
  return 0;
});

// Never looks at the channel again, like a worker inside a GPU call.
const ChildCommand kStuck("stuck", [](const Words&) {
  send_to_parent(std::to_string(getpid()));
  sleep(300);
  return 0;
});

const ChildCommand kDoomedParent("doomed-parent", [](const Words&) {
  Subprocess child({"stuck"});
  send_to_parent(child.receive(kPatience).text);
  return raise(SIGKILL);
});

bool is_running(const std::string& pid) try {
  return read_file("/proc/" + pid + "/stat").find(") Z ") == std::string::npos;
} catch (const Error&) {
  return false;
}

TEST(Subprocess, ArgumentsArriveAsTheyAre) {
  Subprocess child({"echo", "two words; $HOME", ""});
  EXPECT_EQ(child.receive(kPatience).text, "two words; $HOME");
  EXPECT_EQ(child.receive(kPatience).status, Status::kReceived);
}

TEST(Subprocess, MessagesOfAnySizeSurviveTimeoutsInTheirMiddle) {
  Subprocess child({"echo"});
  std::mt19937 random(1);
  for (const size_t size : {0, 1, 7, 8, 9, 262'144, 262'145, 3'000'000, 0}) {
    std::string message(size, '\0');
    for (char& byte : message) byte = static_cast<char>(random());
    ASSERT_TRUE(child.send(message));
    Subprocess::Reply reply{Status::kTimedOut};
    while (reply.status == Status::kTimedOut) reply = child.receive(std::chrono::milliseconds(0));
    ASSERT_EQ(reply.status, Status::kReceived);
    EXPECT_TRUE(reply.text == message) << size;
  }
}

TEST(Subprocess, SaysHowTheChildEnded) {
  for (const auto& [order, ending] :
       {std::pair{"exit", "exited with status 7"}, {"kill", "was killed by signal 15 (Terminated)"}}) {
    Subprocess child({"echo"});
    child.send(order);
    for (int repeat = 0; repeat < 2; ++repeat) {
      const Subprocess::Reply reply = child.receive(std::chrono::milliseconds::max());
      EXPECT_EQ(reply.status, Status::kDied);
      EXPECT_EQ(reply.text, ending);
      EXPECT_FALSE(child.send("anyone there?"));
    }
  }
}

TEST(Subprocess, TheChildIgnoresCtrlC) {
  Subprocess child({"echo"});
  child.send("interrupt");
  EXPECT_EQ(child.receive(kPatience).text, "interrupt");
}

TEST(Subprocess, AStuckChildTimesOutAndEndsWithItsOwner) {
  std::optional<Subprocess> child(std::in_place, Words{"stuck"});
  const std::string pid = child->receive(kPatience).text;
  EXPECT_EQ(child->receive(std::chrono::milliseconds(10)).status, Status::kTimedOut);
  EXPECT_TRUE(is_running(pid));
  child.reset();
  EXPECT_FALSE(is_running(pid));
}

TEST(Subprocess, TheChildOutlivesTheThreadThatStartedIt) {
  std::optional<Subprocess> child;
  std::thread([&] {
    child.emplace(Words{"echo", "ready"});
    child->receive(kPatience);
  }).join();
  for (int i = 0; i < 100; ++i) {
    child->send("still here");
    ASSERT_EQ(child->receive(kPatience).text, "still here");
  }
}

TEST(Subprocess, AStuckChildEndsWhenItsParentIsKilled) {
  Subprocess parent({"doomed-parent"});
  const Subprocess::Reply orphan = parent.receive(kPatience);
  ASSERT_EQ(orphan.status, Status::kReceived);
  EXPECT_EQ(parent.receive(kPatience).text, "was killed by signal 9 (Killed)");
  for (int i = 0; i < 6000 && is_running(orphan.text); ++i) usleep(10'000);
  EXPECT_FALSE(is_running(orphan.text));
}

TEST(Subprocess, ManyThreadsStartChildrenAtOnce) {
  std::vector<std::future<std::string>> replies(16);
  for (size_t i = 0; i < replies.size(); ++i) {
    replies[i] = std::async(std::launch::async, [i] {
      return Subprocess({"echo", std::to_string(i)}).receive(kPatience).text;
    });
  }
  for (size_t i = 0; i < replies.size(); ++i) EXPECT_EQ(replies[i].get(), std::to_string(i));
}

}  // namespace
}  // namespace tilehound
