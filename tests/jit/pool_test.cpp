#include "jit/pool.hpp"

#include <unistd.h>

#include <algorithm>
#include <csignal>

#include "base/files.hpp"
#include "jit/compiler.hpp"
#include "programs.hpp"
#include "support/errors.hpp"

namespace tilehound::jit {
namespace {

using Pool = WithEmptyCache;

std::vector<pid_t> own_children() {
  std::vector<pid_t> children;
  for (const auto& entry : std::filesystem::directory_iterator("/proc")) {
    try {
      const std::string status = read_file(entry.path() / "status");
      if (status.find(formatted("\nPPid:\t{}\n", getpid())) != std::string::npos) {
        children.push_back(std::stoi(entry.path().filename()));
      }
    } catch (const Error&) {
      continue;  // Not a process, or one that has just ended.
    }
  }
  return children;
}

TEST_F(Pool, GivesEachProgramItsOwnResult) {
  CompilePool pool(3);
  const auto broken = pool.submit(program_of("oops"));
  std::vector<std::shared_future<CubinPtr>> results(12);
  for (int i = 0; i < 12; ++i) results[i] = pool.submit(program_of(i));
  EXPECT_TRUE(fails_with(Cause::kCompile, "\"oops\" is undefined", [&] { broken.get(); }));
  for (int i = 0; i < 12; ++i) EXPECT_EQ(value_in(results[i].get()), i);
  EXPECT_EQ(cached_files().size(), 12U);
  EXPECT_LE(own_children().size(), 3U);
}

TEST_F(Pool, MakesTheSameCubinAsCompile) {
  Program program = program_of("kValue");
  program.source.insert(0, "#include \"a.h\"\n");
  program.headers =
      collect_headers("a.h", {{"a.h", "#include \"b.h\"\nconstexpr int kValue = 9;"}, {"b.h", ""}});
  CompilePool pool(1);
  const std::string hash = pool.submit(program).get()->hash;
  const ScopedVariable elsewhere("XDG_CACHE_HOME", cache_ / "other");
  EXPECT_EQ(compile(program)->hash, hash);
}

TEST_F(Pool, EqualProgramsFromManyThreadsAreCompiledOnce) {
  CompilePool pool(4);
  std::vector<std::future<CubinPtr>> results(8);
  for (auto& result : results) {
    result = std::async(std::launch::async, [&] { return pool.submit(program_of(5)).get(); });
  }
  const CubinPtr expected = pool.submit(program_of(5)).get();
  for (auto& result : results) EXPECT_EQ(result.get(), expected);
  EXPECT_EQ(own_children().size(), 1U);
}

TEST_F(Pool, ACachedProgramNeedsNoChild) {
  compile(program_of(6));
  CompilePool pool(4);
  EXPECT_EQ(value_in(pool.submit(program_of(6)).get()), 6);
  EXPECT_TRUE(own_children().empty());
}

TEST_F(Pool, AKilledChildFailsOnlyItsProgram) {
  CompilePool pool(1);
  const auto doomed = pool.submit(hopper_program(endless_source()));
  while (doomed.wait_for(std::chrono::milliseconds(20)) != std::future_status::ready) {
    for (const pid_t child : own_children()) kill(child, SIGKILL);
  }
  EXPECT_TRUE(fails_with(Cause::kCompile, "killed by signal 9", [&] { doomed.get(); }));
  EXPECT_EQ(value_in(pool.submit(program_of(7)).get()), 7);
}

TEST_F(Pool, AnEndlessProgramEndsAtTheLimitOnTimeOrMemory) {
  CompilePool hurried(1, {.time = std::chrono::seconds(1)});
  CompilePool cramped(1, {.bytes = 100 << 20});
  const auto late = hurried.submit(hopper_program(endless_source()));
  const auto large = cramped.submit_for_log(hopper_program(endless_source()));
  EXPECT_TRUE(fails_with(Cause::kCompile, "did not finish in 1 s", [&] { late.get(); }));
  EXPECT_TRUE(fails_with(Cause::kCompile, "more than 100 MiB", [&] { large.get(); }));
  EXPECT_TRUE(own_children().empty());
}

TEST_F(Pool, AProgramSeesNoFileOfTheHost) {
  const std::string secret = cache_.write("secret.h", "swordfish\n");
  CompilePool pool(1);
  const auto outcome = [&](const std::string& source) -> std::string {
    try {
      return pool.submit_for_log(hopper_program(source + "\n")).get();
    } catch (const Error& error) {
      EXPECT_TRUE(std::string_view(error.what()).starts_with("the kernel did not compile")) << error.what();
      return error.what();
    }
  };
  const std::vector<std::string> sources{
      formatted("#include \"{}\"", secret), formatted("#define F <{}>\n#include F", secret),
      formatted("#define GLUE(a, b) a##b\n#if GLUE(__has_, include)(\"{}\")\n#error seen\n#endif", secret),
      formatted("#line 1 \"{}\"\noops", secret)};
  std::vector<std::string> with_file;
  std::ranges::transform(sources, std::back_inserter(with_file), outcome);
  std::filesystem::remove(secret);
  for (size_t i = 0; i < sources.size(); ++i) EXPECT_EQ(outcome(sources[i]), with_file[i]);
  EXPECT_EQ(value_in(pool.submit(program_of(7)).get()), 7);
}

TEST_F(Pool, ClosingCancelsWhatIsNotFinished) {
  std::shared_future<CubinPtr> running;
  std::shared_future<CubinPtr> waiting;
  {
    CompilePool pool(1);
    running = pool.submit(hopper_program(endless_source()));
    waiting = pool.submit(program_of(1));
    running.wait_for(std::chrono::milliseconds(200));
  }
  EXPECT_TRUE(fails_with(Cause::kCompile, "cancelled", [&] { running.get(); }));
  EXPECT_TRUE(fails_with(Cause::kCompile, "cancelled", [&] { waiting.get(); }));
  EXPECT_TRUE(own_children().empty());
}

}  // namespace
}  // namespace tilehound::jit
