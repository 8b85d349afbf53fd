// `tilehound run` on programs that need no GPU, with the stand-in for cuBLAS.
#include <dlfcn.h>

#include <csignal>

#include "dropin/settings.hpp"
#include "support/child.hpp"
#include "support/environment.hpp"
#include "support/fake_gpu.hpp"
#include "support/stored.hpp"
#include "user.hpp"

namespace tilehound::dropin {
namespace {

Words with_fake(const Words& steps) { return user_command(library_folder() / "fake-cublas", steps); }

const ChildCommand kLoadLocally("load-locally", [](const Words& arguments) {
  void* module = dlopen(arguments.at(0).c_str(), RTLD_NOW | RTLD_LOCAL);
  const char* argv[] = {"module", "linear", "bias"};
  return module == nullptr ? 3 : reinterpret_cast<int (*)(int, const char**)>(dlsym(module, "main"))(3, argv);
});

// Calls by problem, as the file's readers see them.
std::map<std::string, int> recorded(const std::filesystem::path& file) {
  const Result shapes = cli::run({"shapes", file, "--json"});
  EXPECT_TRUE(shapes.status == 0 && shapes.err.empty()) << shapes;
  std::map<std::string, int> calls;
  for (const nlohmann::json& row : shapes.rows()) {
    calls[nlohmann::json{row["m"], row["n"], row["k"], row["batch"], row["layout"], row["epilogue"]}.dump()] =
        row["calls"];
  }
  return calls;
}

TEST(Run, ArgumentsReachTheProgramAsTheyAre) {
  const Result result =
      cli::run({"run", "--", "printf", "<%s>", "", "a b", "--json", "--", "[x,y]", "$HOME", "tune"});
  EXPECT_EQ(result.out, "<><a b><--json><--><[x,y]><$HOME><tune>") << result;
}

TEST(Run, ExitStatusAndSignalsPassThrough) {
  EXPECT_TRUE(ended(cli::run({"run", "--", "sh", "-c", "exit 42"}), 42));
  for (const int signal : {SIGTERM, SIGXFSZ}) {
    EXPECT_TRUE(ended(cli::run({"run", "--", "sh", "-c", "ulimit -c 0; kill -$0 $$", std::to_string(signal)}),
                      128 + signal));
  }
  const TempFolder folder;
  cli::Process process({"run", "--", "sh", "-c",
                        "trap 'exit 7' USR1; : > \"$0\"; while sleep 0.05; do :; done", folder / "ready"});
  ASSERT_TRUE(process.runs_until([&] { return std::filesystem::exists(folder / "ready"); }));
  process.send(SIGUSR1);
  EXPECT_TRUE(ended(process.wait(), 7));
}

TEST(Run, MistakesAreNamedBeforeTheProgramStarts) {
  const TempFolder folder;
  const auto notes = folder.write("notes.csv", "my own notes\n");
  EXPECT_TRUE(ended(cli::run({"run"}), 2, "expected a program"));
  EXPECT_TRUE(ended(cli::run({"run", "true"}), 2, "put -- before the program"));
  EXPECT_TRUE(ended(cli::run({"run", "--", folder / "absent"}), 127, "absent"));
  EXPECT_TRUE(ended(cli::run({"run", "--", notes}), 126, "notes.csv"));
  EXPECT_TRUE(ended(cli::run({"run", "--db", notes, "--", "true"}), 1, "notes.csv"));
  EXPECT_TRUE(ended(cli::run({"run", "--record", folder / "no/such.csv", "--", "true"}), 1, "cannot write"));
  EXPECT_TRUE(ended(cli::run({"run", "--record", notes, "--", "true"}), 2, "name a new file"));
  EXPECT_EQ(read_file(notes), "my own notes\n");
}

TEST(Run, OtherPreloadedLibrariesStayFirst) {
  const ScopedVariable preload("LD_PRELOAD", "libm.so.6");
  const std::string list = cli::run({"run", "--", "printenv", "LD_PRELOAD"}).out;
  EXPECT_TRUE(list.starts_with("libm.so.6:") && contains(list, kLibraryName)) << list;
}

TEST(Run, OnlyANamedDatabaseIsNamedToTheProgramAndByItsAbsolutePath) {
  EXPECT_EQ(cli::run({"run", "--", "printenv", "TILEHOUND_DB"}).out, "");
  EXPECT_EQ(cli::run({"run", "--db", "absent.db", "--", "printenv", "TILEHOUND_DB"}).out,
            (std::filesystem::current_path() / "absent.db").string() + "\n");
}

TEST(Run, CallsThatAreNotServedReachCublasUntouchedAndAreCountedOnce) {
  const Words command =
      with_fake({"stream", "workspace=4096", "linear", "batched", "half", "bias", "relu", "invalid",
                 "device-scalars", "sms=8", "linear", "sms=0", "math=18", "linear"});
  const Result plain = run_without_drop_in(command);
  const Result result = run_with_drop_in(command);
  ASSERT_TRUE(contains(plain.out, "invalid: status 7") && !contains(plain.err, "served")) << plain;
  EXPECT_EQ(result.out, plain.out);
  expect_summary(result, {"served 0 of 9 ", " 4 passed on: not tuned", " 1 passed on: an epilogue",
                          " 1 passed on: empty or invalid", " 1 passed on: alpha and beta are on",
                          " 1 passed on: not tuned for the program's SM count", " 1 passed on: pedantic"});
}

TEST(Run, RepeatedCallsWithNoWinnerKeepTheirReasons) {
  const Words steps{"linear", "bias", "relu", "invalid", "sms=8", "linear", "sms=0"};
  const Words command = with_fake(steps + steps + steps);
  const Result result = run_with_drop_in(command);
  EXPECT_EQ(result.out, run_without_drop_in(command).out);
  expect_summary(result, {"served 0 of 15 ", " 6 passed on: not tuned;", " 3 passed on: an epilogue",
                          " 3 passed on: empty or invalid", " 3 passed on: not tuned for the program's SM"});
}

// At 64 tokens the winner splits K, and at 16 it does not.
const ChildCommand kStoreForFakeGpu("store-for-fake-gpu", [](const Words& arguments) {
  fake_gpu();
  for (const auto& [m, fields] : {std::pair{64, kCutting}, {16, ""}}) {
    store_winner(arguments.at(0), {formatted("gemm:m={},n=192,k=2048,epilogue=bias", m),
                                   "hopper",
                                   described_gemm(fields, "{.bias = true}"),
                                   {{"lt_heuristic", 20}}});
  }
  return 0;
});

TEST(Run, AnAlgorithmWithoutAReductionKeepsKWhole) {
  const TempFolder folder;
  ASSERT_TRUE(ended(cli::run_tool(executable_path(), {"store-for-fake-gpu", folder / "db"}), 0));
  const ScopedVariable driver = put_fake_gpu_on_path();
  const Words steps{"gpu",         "bias", "counts", "reduction=2", "bias", "counts",
                    "reduction=0", "bias", "counts", "m=16",        "bias", "counts"};
  const Result result = run_with_drop_in(with_fake(steps), {"--db", folder / "db"});
  for (const char* served : {"\n1 of 1\n", "\n2 of 2\n", "\n2 of 3\n", "\n3 of 4\n"})
    EXPECT_TRUE(contains(result.out, served)) << served << result;
  expect_summary(result, {" 1 passed on: the program's algorithm keeps K whole"});
}

TEST(Run, TheAlgorithmThatAnUnrestrictedHeuristicHasJustReturnedAsksForNothing) {
  const TempFolder folder;
  ASSERT_TRUE(ended(cli::run_tool(executable_path(), {"store-for-fake-gpu", folder / "db"}), 0));
  const ScopedVariable driver = put_fake_gpu_on_path();
  const auto expect = [&](const Words& steps, const Words& summary) {
    expect_summary(run_with_drop_in(with_fake(Words{"gpu"} + steps), {"--db", folder / "db"}), summary);
  };
  // PyTorch's, by default and without reduced precision.
  const std::string usual = "heuristic=1,mask=7,kib=1024";
  expect({usual, "bias", usual, "bias", "heuristic=1,mask=2,kib=1024", "bias"}, {"served 3 of 3 "});
  expect({"heuristic=1,mask=0,kib=1024", "bias", "heuristic=1,mask=7,kib=1", "bias",
          "heuristic=2,mask=7,kib=1024", "bias"},
         {"served 0 of 3 ", " 3 passed on: the program's algorithm keeps K whole"});
  // One that is kept for other token counts is how a program makes them all agree.
  expect({"m=16", usual, "bias", "m=64", "bias"},
         {"served 1 of 2 ", " 1 passed on: the program's algorithm"});
}

TEST(Run, ConstraintsReachTheProgramAndACallThatEscapesThemIsAWarning) {
  const Words printenv{"--", "printenv", "TILEHOUND_SMS", "TILEHOUND_BATCH_INVARIANT"};
  EXPECT_EQ(cli::run(Words{"run", "--sms", "100", "--batch-invariant"} + printenv).out, "100\n1\n");
  EXPECT_EQ(cli::run(Words{"run"} + printenv).out, "");
  expect_summary(run_with_drop_in(with_fake({"relu"}), {"--batch-invariant"}),
                 {"does not keep the constraints (batch-invariant)"});
  const ScopedVariable bad("TILEHOUND_SMS", "many");
  EXPECT_TRUE(ended(cli::run({"run", "--", "true"}), 2, "TILEHOUND_SMS"));
}

TEST(Run, AProgramCanReadItsCounts) {
  const Result result = run_with_drop_in(with_fake({"linear", "relu", "counts"}));
  EXPECT_TRUE(contains(result.out, "\n0 of 2\n")) << result;
}

TEST(Run, ACublasThatWasLoadedLocallyIsFound) {
  const Result result = run_with_drop_in({with_fake({}).front(), executable_path(), "load-locally",
                                          library_folder() / "fake-cublas/libcublas_user_module.so"});
  expect_summary(result, {"served 0 of 2 "});
  EXPECT_TRUE(contains(result.out, "linear: status 0") && contains(result.out, "bias: status 0")) << result;
}

TEST(Record, CountsAreExactAfterAKillAndGrowWithEachRun) {
  const TempFolder folder;
  const Words options{"--record", folder / "shapes.csv"};
  const Words steps = Words(11, "linear") + Words{"batched", "half", "bias", "relu", "invalid", "kill"};
  for (const int runs : {1, 2}) {
    EXPECT_TRUE(ended(run_with_drop_in(with_fake(steps), options), 128 + SIGKILL));
    EXPECT_EQ(recorded(folder / "shapes.csv"),
              (std::map<std::string, int>{{R"([64,192,2048,1,"tn",""])", 11 * runs},
                                          {R"([64,192,2048,3,"nt",""])", runs},
                                          {R"([64,192,2048,1,"nn","beta"])", runs},
                                          {R"([64,192,2048,1,"tn","bias"])", runs}}));
  }
}

// The numbers are those of cublasMath_t, cublasComputeType_t and cublasGemmAlgo_t.
TEST(Record, FloatsAreTf32OnlyWhereTheProgramAllowsThat) {
  const auto type_of = [](const Words& steps) -> std::string {
    const TempFolder folder;
    const Result result = run_with_drop_in(with_fake(steps), {"--record", folder / "shapes.csv"});
    EXPECT_EQ(result.out, run_without_drop_in(with_fake(steps)).out);
    expect_summary(result, {"served 0 of 1 "});
    if (!contains(result.err, "not tuned")) return "left";
    return cli::run({"shapes", folder / "shapes.csv", "--json"}).rows().at(0)["dtype"];
  };
  EXPECT_EQ(type_of({"single"}), "f32");
  EXPECT_EQ(type_of({"math=16", "single-batched"}), "f32");
  EXPECT_EQ(type_of({"math=19", "single"}), "tf32");
  EXPECT_EQ(type_of({"compute=77,algorithm=99"}), "tf32");
  // Pedantic math, and the ways of asking for 16-bit products or for emulation.
  for (const char* math : {"math=2", "math=1", "math=4"})
    EXPECT_EQ(type_of({math, "single"}), "left") << math;
  for (const char* call : {"compute=69,algorithm=-1", "compute=75,algorithm=-1", "compute=68,algorithm=99"})
    EXPECT_EQ(type_of({"math=0", call}), "left") << call;
  const ScopedVariable forbidden("NVIDIA_TF32_OVERRIDE", "0");
  EXPECT_EQ(type_of({"math=3", "single"}), "f32");
  EXPECT_EQ(type_of({"compute=77,algorithm=-1"}), "f32");
}

TEST(Record, ForkedWorkersShareOneFile) {
  const TempFolder folder;
  expect_summary(
      run_with_drop_in(with_fake({"linear", "fork", "linear"}), {"--record", folder / "shapes.csv"}),
      {"served 0 of 2 ", "served 0 of 200 "});  // The parent's counts, and each worker's.
  const std::map<std::string, int> calls = recorded(folder / "shapes.csv");
  EXPECT_EQ(calls.size(), 1 + 8 * 50);
  EXPECT_EQ(calls.at(R"([64,192,2048,1,"tn",""])"), 2 + 8 * 150);
}

TEST(Record, AFailedWriteIsAWarningAndTheProgramGoesOn) {
  const TempFolder folder;
  const Result result =
      run_with_drop_in(Words{"TILEHOUND_RECORD=" + folder.path().string()} + with_fake({"linear", "half"}));
  expect_summary(result, {"recording stops here", "served 0 of 2 "});
  EXPECT_TRUE(contains(result.out, "half: status 0")) << result;
}

}  // namespace
}  // namespace tilehound::dropin
