// The protocol, and the referee's handling of workers, with a scripted worker in place of the GPU.
#include "referee/supervisor.hpp"

#include <gtest/gtest.h>

#include <deque>
#include <map>

#include "ops/gemm/problem.hpp"
#include "referee/protocol.hpp"
#include "support/errors.hpp"

namespace tilehound::referee {
namespace {

using Received = Subprocess::Reply;

struct WorkerLog {
  int workers = 0;
  int images = 0;
  int quits = 0;
  int set_ups_to_fail = 0;
  int other_users = 0;
  std::vector<std::string> warnings;
  bool compiles_checks = false;
  std::vector<std::chrono::milliseconds> limits;
};

// A kernel's image says what it does: "fault", "crash", "hang", "wrong 3" or "right 5", with its time.
class ScriptedWorker final : public Channel {
 public:
  explicit ScriptedWorker(WorkerLog& log) : log_(log) { ++log.workers; }

  bool send(std::string_view message) override {
    const Request request = decode_request(message);
    for (const jit::Cubin& kernel : request.kernels) {
      if (!kernel.image.empty()) ++log_.images;
      images_.emplace(kernel.hash, kernel.image);
    }
    if (request.task == Task::kQuit) ++log_.quits;
    if (request.task == Task::kOpen || request.task == Task::kQuit) {
      reply({.versions = {"driver", "compiler", "vendor"}});
    } else if (parse_problem(request.problem)->tokens() > 1'000'000) {
      reply({.status = Reply::Status::kFailed, .cause = Cause::kOutOfMemory, .error = "too large"});
    } else if (log_.set_ups_to_fail-- > 0) {
      reply({.status = Reply::Status::kFailed, .cause = Cause::kGpu, .error = "cuBLAS failed"});
    } else {
      reply({.status = Reply::Status::kStarted});
      if (log_.compiles_checks) {
        reply({.status = Reply::Status::kCompiling});
        reply({.status = Reply::Status::kStarted});
      }
      run(request);
    }
    return true;
  }

  Received receive(std::chrono::milliseconds limit) override {
    log_.limits.push_back(limit);
    if (outbox_.empty()) return {Received::Status::kTimedOut, ""};
    const Received next = outbox_.front();
    outbox_.pop_front();
    return next;
  }

 private:
  void reply(const Reply& reply) { outbox_.push_back({Received::Status::kReceived, encode(reply)}); }

  void run(const Request& request) {
    Reply done;
    for (const jit::Cubin& kernel : request.kernels) {
      const std::string& script = images_.at(kernel.hash);
      if (script == "hang") return;
      if (script == "crash") return outbox_.push_back({Received::Status::kDied, "was killed by signal 11"});
      if (script == "fault") return reply({.status = Reply::Status::kFailed, .error = "illegal address"});
      const bool checked = request.task == Task::kJudge || request.task == Task::kVerify;
      done.comparison.us = std::stod(script.substr(6));
      done.verdicts.push_back(checked && script.starts_with("wrong")
                                  ? Verdict{Outcome::kWrong, 0, "wrong"}
                                  : Verdict{Outcome::kTimed, done.comparison.us});
    }
    reply(done);
  }

  WorkerLog& log_;
  std::map<std::string, std::string> images_;
  std::deque<Received> outbox_;
};

class Supervising : public ::testing::Test {
 protected:
  static std::vector<jit::CubinPtr> kernels(const std::vector<std::string>& scripts) {
    std::vector<jit::CubinPtr> cubins;
    for (const std::string& script : scripts) cubins.push_back(jit::make_cubin(script));
    return cubins;
  }

  WorkerLog log_;
  ProblemPtr problem_ = gemm::make_problem({64, 64, 64});
  std::unique_ptr<Referee> referee_ =
      make_supervisor({.warn = [this](const std::string& text) { log_.warnings.push_back(text); }},
                      {.device = gpu::named_device("h100"),
                       .start_worker = [this] { return std::make_unique<ScriptedWorker>(log_); },
                       .count_other_users = [this] { return log_.other_users; }});
};

TEST_F(Supervising, CompilingTheChecksIsNotHeldAgainstAKernel) {
  log_.compiles_checks = true;
  EXPECT_EQ(referee_->verify(*problem_, kernels({"right 1"})[0]).outcome, Outcome::kTimed);
  EXPECT_GT(log_.limits.end()[-2], std::chrono::minutes(1));
  EXPECT_EQ(referee_->verify(*problem_, kernels({"hang"})[0]).outcome, Outcome::kTimeout);
  EXPECT_LT(log_.limits.back(), std::chrono::seconds(11));
}

TEST_F(Supervising, ACubinIsSentOnceAndTheWorkerIsAskedToQuit) {
  referee_->screen(*problem_, {}, kernels({"right 1", "right 2", "right 1"}));
  EXPECT_EQ(referee_->screen(*problem_, {}, kernels({"right 2", "right 3"})).at(0).us, 2);
  EXPECT_EQ(referee_->versions().vendor, "vendor");
  referee_.reset();
  EXPECT_EQ(log_.images, 3);
  EXPECT_EQ(log_.workers, 1);
  EXPECT_EQ(log_.quits, 1);
  EXPECT_TRUE(log_.warnings.empty());
}

TEST_F(Supervising, AFaultOrHangCostsOnlyTheGuiltyKernel) {
  const std::vector<Verdict> verdicts =
      referee_->screen(*problem_, {}, kernels({"right 1", "fault", "right 2", "hang", "crash", "right 3"}));
  ASSERT_EQ(verdicts.size(), 6U);
  EXPECT_EQ(verdicts[0].us, 1);
  EXPECT_EQ(verdicts[1].outcome, Outcome::kFault);
  EXPECT_EQ(verdicts[1].reason, "illegal address");
  EXPECT_EQ(verdicts[2].us, 2);
  EXPECT_EQ(verdicts[3].outcome, Outcome::kTimeout);
  EXPECT_EQ(verdicts[4].outcome, Outcome::kFault);
  EXPECT_EQ(verdicts[4].reason, "the referee's worker was killed by signal 11");
  EXPECT_EQ(verdicts[5].us, 3);
}

TEST_F(Supervising, TheFastestFinalistThatPassesWins) {
  const Judgement judgement =
      referee_->judge(*problem_, {}, kernels({"right 9", "wrong 1", "fault", "right 4"}));
  EXPECT_EQ(judgement.winner, 3U);
  EXPECT_EQ(judgement.comparison.us, 4);
  EXPECT_EQ(judgement.verdicts[1].outcome, Outcome::kWrong);
  EXPECT_EQ(judgement.verdicts[2].outcome, Outcome::kFault);
  EXPECT_FALSE(referee_->judge(*problem_, {}, kernels({"wrong 1"})).winner);
  EXPECT_FALSE(referee_->judge(*problem_, {}, {}).winner);
}

TEST_F(Supervising, AProblemThatIsTooLargeThrowsAndKeepsTheWorker) {
  const auto kernel = kernels({"right 1"});
  EXPECT_TRUE(fails_with(Cause::kOutOfMemory, "too large",
                         [&] { referee_->screen(*problem_->with_tokens(2'000'000), {}, kernel); }));
  EXPECT_EQ(referee_->screen(*problem_, {}, kernel).at(0).us, 1);
  EXPECT_EQ(log_.workers, 1);
}

TEST_F(Supervising, AFailureBeforeAKernelRunsIsNeverItsFault) {
  const jit::CubinPtr kernel = jit::make_cubin("right 1");
  log_.set_ups_to_fail = 1;
  EXPECT_EQ(referee_->verify(*problem_, kernel).outcome, Outcome::kTimed);
  log_.set_ups_to_fail = 2;
  EXPECT_TRUE(fails_with(Cause::kGpu, "cuBLAS failed", [&] { referee_->verify(*problem_, kernel); }));
  EXPECT_EQ(referee_->verify(*problem_, kernel).outcome, Outcome::kTimed);
}

TEST_F(Supervising, AnotherUserOfTheGpuGetsOneWarning) {
  log_.other_users = 2;
  for (int i = 0; i < 3; ++i) referee_->screen(*problem_, {}, kernels({"right 1"}));
  ASSERT_EQ(log_.warnings.size(), 1U);
  EXPECT_NE(log_.warnings[0].find("2 other processes"), std::string::npos);
}

TEST(Protocol, MessagesArriveAsTheyWereSent) {
  const std::string image("\0\xff\x7f elf", 7);
  const Request request =
      decode_request(encode(Request{Task::kRace, 3, "gemm:m=1", {Mode::kServer, 7}, {{image, "h"}}}));
  EXPECT_EQ(request.task, Task::kRace);
  EXPECT_EQ(request.gpu, 3);
  EXPECT_EQ(request.problem, "gemm:m=1");
  EXPECT_EQ(to_string(request.objective), "server:gap_us=7");
  EXPECT_EQ(request.kernels.at(0).image, image);

  const Objective demanding{Mode::kServer, 7, {100, true}, true, {0.1, 0.2, 0.3}, {16, kNoLimit, 0.5}};
  EXPECT_TRUE(decode_request(encode(Request{.objective = demanding})).objective == demanding);
  EXPECT_EQ(decode_request(encode(Request{.kernels = {{image, "h", "hopper"}}})).kernels.at(0).config,
            "hopper");

  const Reply reply =
      decode_reply(encode(Reply{.verdicts = {{Outcome::kWrong, 0, "why"}, {Outcome::kTimed, 0.1}},
                                .comparison = {2.5, 0.01, {{"cublas", 3.25, "ab"}}}}));
  EXPECT_EQ(reply.verdicts.at(0).reason, "why");
  EXPECT_EQ(reply.verdicts.at(1).us, 0.1);
  EXPECT_EQ(reply.comparison.noise, 0.01);
  EXPECT_EQ(reply.comparison.baselines.at(0).us, 3.25);
  EXPECT_EQ(reply.comparison.baselines.at(0).recipe, "ab");
}

TEST(Protocol, AMessageOfTheWrongLengthIsRefused) {
  const std::string message = encode(Reply{.error = "error", .verdicts = {{Outcome::kWrong, 0, "why"}}});
  for (size_t size = 0; size < message.size(); ++size) {
    EXPECT_TRUE(fails_with(Cause::kInternal, "damaged", [&] { decode_reply(message.substr(0, size)); }));
  }
  EXPECT_TRUE(fails_with(Cause::kInternal, "damaged", [&] { decode_reply(message + "x"); }));
}

}  // namespace
}  // namespace tilehound::referee
