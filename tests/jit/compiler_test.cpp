#include "jit/compiler.hpp"

#include <sys/stat.h>

#include <list>
#include <random>

#include "base/files.hpp"
#include "base/subprocess.hpp"
#include "jit/nvrtc.hpp"
#include "programs.hpp"
#include "support/child.hpp"
#include "support/errors.hpp"

namespace tilehound::jit {
namespace {

using Compiler = WithEmptyCache;

// A file that is written again gets another.
ino_t inode_of(const std::filesystem::path& file) {
  struct stat status {};
  stat(file.c_str(), &status);
  return status.st_ino;
}

TEST_F(Compiler, CompilesAProgramOnce) {
  EXPECT_TRUE(compiler_version().starts_with("NVRTC 1"));
  const CubinPtr first = compile(program_of("6 * 7"));
  EXPECT_EQ(value_in(first), 42);
  ASSERT_EQ(cached_files().size(), 1U);
  const ino_t inode = inode_of(cached_files()[0]);
  EXPECT_EQ(compile(program_of("6 * 7"))->hash, first->hash);
  EXPECT_EQ(inode_of(cached_files()[0]), inode);
}

TEST_F(Compiler, HeadersArchitectureAndDeadlinesAreInTheKey) {
  Program program = program_of("kBase + __CUDA_ARCH__ + kDeadlines");
  program.source.insert(0, "#include \"a.h\"\n");
  const std::string common =
      "#ifdef TILEHOUND_DEADLINES\n#define kDeadlines 5\n#else\n#define kDeadlines 0\n#endif\n";
  const ScopedVariable off("TILEHOUND_DEADLINES", std::nullopt);
  program.headers = collect_headers("a.h", {{"a.h", common + "constexpr int kBase = 1;"}});
  EXPECT_EQ(value_in(compile(program)), 901);
  program.headers = collect_headers("a.h", {{"a.h", common + "constexpr int kBase = 2;"}});
  EXPECT_EQ(value_in(compile(program)), 902);
  program.architecture = "sm_80";
  EXPECT_EQ(value_in(compile(program)), 802);
  const ScopedVariable on("TILEHOUND_DEADLINES", "1");
  EXPECT_EQ(value_in(compile(program)), 807);
}

TEST_F(Compiler, SaysWhatIsCached) {
  const Program program = hopper_program("extern \"C\" __global__ void kernel() {}");
  EXPECT_FALSE(is_cached(program));
  compile(program);
  EXPECT_TRUE(is_cached(program));
}

TEST_F(Compiler, ErrorsComeWithTheLogAndAreNotCached) {
  EXPECT_TRUE(fails_with(Cause::kCompile, "\"oops\" is undefined", [] { compile(program_of("oops")); }));
  EXPECT_TRUE(fails_with(Cause::kCompile, "-arch", [] { compile({"", nullptr, "sm_1"}); }));
  EXPECT_TRUE(fails_with(Cause::kCompile, "no cubin", [] { compile({"", nullptr, "compute_80"}); }));
  EXPECT_TRUE(cached_files().empty());
}

TEST_F(Compiler, DoesNotSeeTheCurrentFolder) {
  const std::filesystem::path previous = std::filesystem::current_path();
  std::filesystem::current_path(cache_.write("local.h", "").parent_path());
  EXPECT_TRUE(
      fails_with(Cause::kCompile, "local.h", [] { compile(hopper_program("#include \"local.h\"")); }));
  std::filesystem::current_path(previous);
}

TEST_F(Compiler, RefusesAKernelThatSpillsUnlessItMayAndRemembersIt) {
  Program program = hopper_program(R"(
extern "C" __global__ __launch_bounds__(1024, 2) void kernel(volatile float* data) {
  float held[64];
#pragma unroll
  for (int i = 0; i < 64; ++i) held[i] = data[i];
#pragma unroll
  for (int i = 0; i < 64; ++i) data[i] = held[63 - i];
})");
  for (int repeat = 0; repeat < 2; ++repeat) {
    EXPECT_TRUE(fails_with(Cause::kCompile, "spills registers", [&] { compile(program); }));
    EXPECT_EQ(cached_files().size(), 1U);
  }
  program.may_spill = true;
  EXPECT_EQ(read_registers(*compile(program), "kernel"), 32);
}

TEST_F(Compiler, RefusesAKernelWhoseWgmmaWasSerialised) {
  const std::string head = R"(
extern "C" __global__ void kernel(float* out, unsigned long long tile) {
  float d[4] = {};
  asm volatile("wgmma.fence.sync.aligned;");
  for (int i = 0; i < 2; ++i) {
    asm volatile("wgmma.mma_async.sync.aligned.m64n8k16.f32.f16.f16 {%0,%1,%2,%3}, %4, %4, 1, 1, 1, 0, 0;"
                 : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3]) : "l"(tile));)";
  const std::string tail = R"(
  }
  asm volatile("wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;" ::: "memory");
  for (int i = 0; i < 4; ++i) out[i] = d[i];
})";
  EXPECT_NO_THROW(compile(hopper_program(head + tail)));
  EXPECT_TRUE(
      fails_with(Cause::kCompile, "(C75", [&] { compile(hopper_program(head + "printf(\"x\");" + tail)); }));
}

TEST_F(Compiler, ADamagedEntryIsCompiledAgain) {
  compile(program_of(1));
  const std::string other = read_file(cached_files()[0]);
  std::filesystem::remove(cached_files()[0]);
  const std::string image = compile(program_of(2))->image;
  const std::filesystem::path file = cached_files()[0];
  const std::string sound = read_file(file);
  std::string flipped = sound;
  flipped[sound.size() / 2] ^= 1;
  for (const std::string& damaged : {std::string(), sound.substr(0, sound.size() - 1), flipped, other}) {
    write_file_atomically(file, damaged);
    EXPECT_TRUE(compile(program_of(2))->image == image);
    EXPECT_TRUE(read_file(file) == sound);
  }
}

// The cache's 1 GiB is shared evenly among 256 folders. The old entries here are sparse files.
TEST_F(Compiler, AFullCacheDropsWhatWasUsedLeastRecently) {
  namespace fs = std::filesystem;
  const auto age = [](const fs::path& file, int hours) {
    fs::last_write_time(file, fs::file_time_type::clock::now() - std::chrono::hours(hours));
  };
  const auto key = [](char last) { return std::string(31, '0') + last; };
  write_cached(key('a'), {Compiled::Kind::kCubin, "the oldest, and in use"});
  const fs::path folder = cached_files().at(0).parent_path();
  age(cached_files()[0], 100);
  for (int hours = 1; hours <= 9; ++hours) {
    const fs::path file = cache_.write(folder / std::to_string(hours), "");
    fs::resize_file(file, 1 << 20);
    age(file, hours);
  }

  ASSERT_TRUE(read_cached(key('a')));
  write_cached(key('b'), {Compiled::Kind::kCubin, "the newest"});
  EXPECT_TRUE(read_cached(key('a')) && read_cached(key('b')));
  for (int hours = 1; hours <= 9; ++hours)
    EXPECT_EQ(fs::exists(folder / std::to_string(hours)), hours <= 3) << hours;
}

const ChildCommand kCrowdCache("crowd-cache", [](const std::vector<std::string>& arguments) {
  receive_from_parent();
  std::mt19937 random(std::stoi(arguments[0]));
  int wrong = 0;
  for (int i = 0; i < 30; ++i) {
    const std::string key = formatted("{:032}", random() % 40);
    const std::string image = key + std::string(300'000, 'x');
    const std::optional<Compiled> found = read_cached(key);
    if (!found) write_cached(key, {Compiled::Kind::kCubin, image});
    wrong += found && found->bytes != image ? 1 : 0;
  }
  send_to_parent(std::to_string(wrong) + cache_warning());
  return 0;
});

TEST_F(Compiler, ProcessesThatEvictEachOthersEntriesKeepTheBound) {
  std::list<Subprocess> children;
  for (int i = 0; i < 6; ++i)
    children.emplace_back(std::vector<std::string>{"crowd-cache", std::to_string(i)});
  for (Subprocess& child : children) child.send("go");
  for (Subprocess& child : children) EXPECT_EQ(child.receive(std::chrono::minutes(2)).text, "0");
  uintmax_t bytes = 0;
  for (const std::filesystem::path& file : cached_files()) bytes += std::filesystem::file_size(file);
  EXPECT_LE(bytes, 4 << 20);
  EXPECT_GT(bytes, 1 << 20);
}

TEST_F(Compiler, AnUnwritableCacheIsOnlyAWarning) {
  // Permissions would not stop root; a file in the folder's place does.
  const std::string file = cache_.write("file", "");
  const ScopedVariable blocked("XDG_CACHE_HOME", file);
  EXPECT_EQ(value_in(compile(program_of(3))), 3);
  EXPECT_NE(cache_warning().find(file), std::string::npos) << cache_warning();
}

const ChildCommand kCompileFive("compile-five", [](const std::vector<std::string>&) {
  receive_from_parent();
  std::string values;
  for (int i = 0; i < 5; ++i) values += std::to_string(value_in(compile(program_of(i))));
  send_to_parent(values + cache_warning());
  return 0;
});

TEST_F(Compiler, EightProcessesShareOneCache) {
  std::list<Subprocess> children;
  for (int i = 0; i < 8; ++i) children.emplace_back(std::vector<std::string>{"compile-five"});
  for (Subprocess& child : children) child.send("go");
  for (Subprocess& child : children) EXPECT_EQ(child.receive(std::chrono::minutes(2)).text, "01234");
  EXPECT_EQ(cached_files().size(), 5U);
  for (int i = 0; i < 5; ++i) EXPECT_EQ(value_in(compile(program_of(i))), i);
}

}  // namespace
}  // namespace tilehound::jit
