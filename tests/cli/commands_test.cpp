// Every command, with any GPU hidden from it.
#include <csignal>

#include "base/files.hpp"
#include "base/format.hpp"
#include "db/samples.hpp"
#include "jit/compiler.hpp"
#include "ops/problem.hpp"
#include "program.hpp"
#include "sources/sources.hpp"
#include "support/environment.hpp"

namespace tilehound::cli {
namespace {

class Commands : public ::testing::Test {
 protected:
  // A winner at 8 µs, beside a baseline at 10, and one refused measurement.
  void store(const std::string& fields, const std::string& gpu, const std::string& objective) const {
    const db::Key key{parse_problem("gemm:" + fields)->text(), gpu::named_device(gpu).name, objective};
    const db::Provenance provenance{{"driver", "compiler", "vendor"}, "=HYPERLINK(\"x\")"};
    const jit::CubinPtr cubin = jit::make_cubin(fields);
    db::Database database(path, db::Database::Access::kWrite);
    database.add_measurements(key, provenance,
                              {{"family:a=1,b=2", "hash", {Outcome::kTimed, 8.5}},
                               {"family:a=2,b=2", "hash", {Outcome::kWrong, 0, "row 3 differs"}}});
    database.set_winner(
        {key, "family:a=1,b=2", "hash", cubin->hash, {8, 0.01, {{"lt_tuned", 10}}}, provenance, 32}, *cubin);
  }

  // Adds `times` copies of each, with other configs.
  void repeat_measurements(int times) const {
    db::run_sql(path, formatted(R"(
        CREATE TEMP TABLE copies AS WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n LIMIT {}) SELECT i FROM n;
        INSERT INTO configs SELECT id + 2 * i, config || ',c=' || i, source_hash FROM configs, copies;
        INSERT INTO measurements SELECT NULL, key_id, config_id + 2 * i, provenance_id, outcome, us, reason, stored_at
          FROM measurements, copies)",
                                times));
  }

  void expect_every_command_to_refuse_the_database(std::string_view message) const {
    const std::string before = read_file(path);
    for (const Words& command :
         {Words{"tune", "8x8x8"}, Words{"bench", "8x8x8"}, Words{"verify"}, Words{"db", "list"},
          Words{"db", "export", folder / "pack"}, Words{"db", "merge", path, "--db", folder / "merged.db"}}) {
      EXPECT_TRUE(ended(run(command), 1, message)) << command[0];
    }
    const Result doctor = run({"doctor", "--json"});
    EXPECT_TRUE(doctor.status == 1 && contains(doctor.out, message)) << doctor;
    EXPECT_EQ(read_file(path), before);
  }

  TempFolder folder;
  const std::filesystem::path path = folder / "test.db";
  ScopedVariable no_gpu{"CUDA_VISIBLE_DEVICES", ""};
  ScopedVariable database_variable{"TILEHOUND_DB", path};
};

TEST_F(Commands, ConstraintsSelectWinnersAndAreChecked) {
  store("m=1,n=8,k=8", "h100", "mixed");
  store("m=2,n=8,k=8", "h100", "mixed:sms=100");
  store("m=3,n=8,k=8", "h100", "offline:batch_invariant=1");
  EXPECT_EQ(run({"db", "list", "--json"}).rows().size(), 3U);
  const nlohmann::json limited = run({"db", "list", "--json", "--sms", "100"}).rows();
  EXPECT_TRUE(limited.size() == 1 && limited[0].at("m") == 2 && limited[0].at("sms") == 100) << limited;
  const nlohmann::json invariant = run({"db", "list", "--json", "--batch-invariant"}).rows();
  EXPECT_TRUE(invariant.size() == 1 && invariant[0].at("batch_invariant") == 1) << invariant;
  EXPECT_TRUE(contains(run({"plan", "16x64x64", "--sms", "8"}).out, "at most 8 SMs"));
  EXPECT_TRUE(ended(run({"plan", "8x8x8", "--sms", "0"}), 2, "--sms"));
  EXPECT_TRUE(ended(run({"plan", "8192x8192x33", "--sms", "8"}), 2, "keeps the constraints"));
}

TEST_F(Commands, HelpAndVersionSucceed) {
  EXPECT_TRUE(run({"--version"}).out.starts_with("tilehound "));
  const Result help = run({"tune", "--help"});
  EXPECT_TRUE(help.status == 0 && contains(help.out, "--budget")) << help;
}

TEST_F(Commands, BadUsageExitsWithTwoAndNamesTheCause) {
  const std::pair<Words, std::string> cases[] = {
      {{}, "expected a command"},
      {{"tunes"}, "tunes"},
      {{"db"}, "subcommand"},
      {{"db", "export"}, "OUT"},
      {{"tune"}, "SOURCE"},
      {{"tune", "8x8"}, "8x8"},
      {{"tune", "8x8x8", "--fast"}, "--fast"},
      {{"tune", "8x8x8", "--mode", "warm"}, "warm"},
      {{"tune", "8x8x8", "--budget", "10"}, "a unit"},
      {{"tune", "8x8x8", "--budget", "0s"}, "more than 0"},
      {{"tune", "8x8x8", "--budget", "nanm"}, "a unit"},
      {{"tune", "8x8x8", "--budget=-1m"}, "a unit"},
      {{"tune", "8x8x8", "--candidates", "0"}, "--candidates"},
      {{"tune", "8x8x8", "--jobs", "100000"}, "--jobs"},
      {{"tune", "8x8x8", "--gap", "5ms"}, "--mode server"},
      {{"tune", "8x8x8", "--mode", "server", "--gap", "1m"}, "at most 1s"},
      {{"tune", "8x8x8", "--gpu", "h9000"}, "h9000"},
      {{"tune", "8x8x8", "--db", ""}, "empty"},
      {{"plan", "8x8x8", "--top", "0"}, "--top"},
      {{"shapes", "8x8x8", "--layout", "xy"}, "xy"},
      {{"shapes", "8x8x8", "--tokens", "many"}, "many"},
      {{"shapes", "8x8x8", "--context", "4,096"}, "--context"},
      {{"shapes", "8x8x8", "--json", "--csv"}, "exclude"},
      {{"bench", "--config", "nonesuch:a=1", "8x8x8"}, "nonesuch"},
  };
  for (const auto& [words, message] : cases) {
    const Result result = run(words);
    EXPECT_TRUE(ended(result, 2, message)) << join(words, " ");
    EXPECT_EQ(result.out, "") << join(words, " ");
  }
}

TEST_F(Commands, ShapesAppliesTheOptionsAndCountsCalls) {
  const Result result = run({"shapes", "16x32x64", "16x32x64", "--dtype", "bf16", "--out-dtype", "f32",
                             "--layout", "nn", "--epilogue", "bias", "--json"});
  EXPECT_EQ(result.rows(), nlohmann::json::parse(R"([{"op": "gemm", "m": 16, "n": 32, "k": 64, "batch": 1,
      "dtype": "bf16", "out_dtype": "f32", "layout": "nn", "epilogue": "bias", "calls": 2}])"));
  EXPECT_EQ(run({"shapes", "suite:grid", "--json"}).rows().size(), 1000);
}

TEST_F(Commands, ShapesReadsItsOwnCsv) {
  const Result csv = run({"shapes", "16x32x64", "1x2x3", "--training", "--csv"});
  EXPECT_EQ(run({"shapes", folder.write("shapes.csv", csv.out), "--json"}).rows(),
            run({"shapes", "16x32x64", "1x2x3", "--training", "--json"}).rows());
}

TEST_F(Commands, ShapesReadsItsOwnAttentionProblems) {
  for (const char* format : {"--csv", "--json"}) {
    const Result first =
        run({"shapes", format, "attention:heads=8,q=3,kv=99,d=64,causal,window=5,bottom_right", "8x8x8",
             "attention:batch=2,heads=8,kv_heads=1,q=9,d=8,bf16,varlen",
             "attention:heads=8,q=2,kv=99,d=64,key_ranges,softcap",
             "attention:heads=8,q=2,kv=99,d=64,causal,page=32,cache=e4m3,sinks"});
    EXPECT_TRUE(contains(first.out, "causal window=5 bottom_right")) << first;
    const Result second = run({"shapes", format, folder.write("problems", first.out)});
    EXPECT_EQ(second.out, first.out);
    EXPECT_EQ(second.err, "");
  }
}

TEST_F(Commands, AMalformedShapeLeavesTheOthersDoneAndExitsWithTwo) {
  for (const Words& command :
       {Words{"shapes"}, Words{"plan", "--top", "1"}, Words{"tune", "--candidates", "1"}}) {
    Words words = command;
    words.insert(words.end(), {"64x64x64", "64xx64", "--json"});
    const Result result = run(words);
    EXPECT_TRUE(ended(result, 2, "64xx64"));
    EXPECT_EQ(result.rows().size(), 1) << result;
  }
}

TEST_F(Commands, AnUnsupportedProblemIsListedByShapesAndNamedByTheRest) {
  const std::string file = folder.write("shapes.csv", "m,n,k,dtype\n8,8,8,f16\n9,9,9,f64\n");
  const nlohmann::json rows = run({"shapes", file, "--json"}).rows();
  ASSERT_EQ(rows.size(), 2);
  EXPECT_FALSE(rows[0].contains("unsupported"));
  EXPECT_TRUE(rows[1].at("unsupported").is_string());
  const Result plan = run({"plan", file, "--top", "1", "--json"});
  EXPECT_TRUE(ended(plan, 0, "m=9"));
  EXPECT_EQ(plan.rows().size(), 1);
}

TEST_F(Commands, PlanRanksForTheNamedGpu) {
  const nlohmann::json rows = run({"plan", "4096x4096x4096", "--top", "3", "--gpu", "a100", "--json"}).rows();
  ASSERT_EQ(rows.size(), 3);
  for (size_t i = 0; i < rows.size(); ++i) {
    EXPECT_EQ(rows[i].at("rank"), i + 1);
    EXPECT_TRUE(contains(rows[i].at("gpu").get<std::string>(), "A100"));
    EXPECT_GE(rows[i].at("predicted_us"), rows[0].at("predicted_us"));
    EXPECT_EQ(to_string(parse_config(rows[i].at("config").get<std::string>())), rows[i].at("config"));
  }
  const nlohmann::json server = run({"plan", "8x8x8", "--mode", "server", "--gap", "1.5ms", "--json"}).rows();
  EXPECT_EQ(server.at(0).at("gap_us"), 1500);
}

TEST_F(Commands, TuneCompilesPredictsAndStoresNothing) {
  const ScopedVariable cache("XDG_CACHE_HOME", folder / "cache");
  const Result result = run({"tune", "64x64x64", "--candidates", "1", "--json"});
  EXPECT_TRUE(ended(result, 0, "no GPU"));
  const nlohmann::json row = result.rows().at(0);
  EXPECT_EQ(row.at("status"), "predicted");
  EXPECT_GT(row.at("predicted_us"), 0);
  EXPECT_TRUE(row.at("tilehound_us").is_null() && row.at("speedup").is_null());
  EXPECT_FALSE(std::filesystem::is_empty(folder / "cache"));
  EXPECT_FALSE(std::filesystem::exists(path));
  EXPECT_TRUE(contains(run({"tune", "64x64x64", "--candidates", "1"}).out, "predicted us"));
}

TEST_F(Commands, TuneGoesOnPastAShapeThatIsTooLarge) {
  const Result result = run({"tune", "1000000x1000000x64", "64x64x64", "--candidates", "1", "--json"});
  EXPECT_TRUE(ended(result, 1, "too large"));
  EXPECT_EQ(result.rows().at(0).at("status"), "failed");
  EXPECT_EQ(result.rows().at(1).at("status"), "predicted");
}

TEST_F(Commands, TuneListsWhatTheBudgetDidNotReach) {
  const Result result = run({"tune", "64x64x64", "--budget", "0.001us"});
  EXPECT_TRUE(ended(result, 0, "budget ran out"));
  EXPECT_TRUE(contains(result.out, "(not reached)")) << result;
}

TEST_F(Commands, CtrlCEndsWithTheResultsSoFar) {
  const ScopedVariable cache("XDG_CACHE_HOME", folder / "cache");
  Process tune({"tune", "suite:grid", "--jobs", "1", "--json"});
  ASSERT_TRUE(tune.runs_until([&] { return std::filesystem::exists(folder / "cache"); })) << tune.wait();
  tune.send(SIGINT);
  const Result result = tune.wait();
  EXPECT_TRUE(ended(result, 1, "interrupted"));
  EXPECT_EQ(result.rows().size(), 1000);
}

TEST_F(Commands, BenchAndVerifySayThatTheyNeedAGpu) {
  EXPECT_TRUE(ended(run({"bench", "64x64x64"}), 1, "bench needs a GPU"));
  EXPECT_TRUE(ended(run({"verify"}), 1, "verify needs a GPU"));
  const std::string family = source_path("examples/family");
  EXPECT_TRUE(
      ended(run({"bench", "64x64x64", "--config", "tiled:side=8", "--family", family}), 1, "needs a GPU"));
}

TEST_F(Commands, APlanReadsBackWithItsConfigsAndItsCallsOnce) {
  for (const char* format : {"--csv", "--json"}) {
    const Words plan{"plan", "gemm:m=16,n=256,k=256,calls=7,epilogue=acc/2", "attention:heads=8,q=512,d=64",
                     "--top", "3"};
    const auto printed = [&](const char* flag) {
      Words words = plan;
      words.emplace_back(flag);
      return run(words);
    };
    const sources::Workload workload = sources::read({folder.write("plan", printed(format).out)}, {});
    EXPECT_TRUE(workload.warnings.empty()) << workload.warnings.front();
    ASSERT_EQ(workload.entries.size(), 2);
    EXPECT_EQ(workload.entries[0].calls, 7);
    const nlohmann::json rows = printed("--json").rows();
    ASSERT_EQ(rows.size(), 6);
    for (size_t i = 0; i < rows.size(); ++i)
      EXPECT_EQ(workload.entries[i / 3].planned_configs.at(i % 3), rows[i]["config"]);
  }
}

TEST_F(Commands, DoctorFindsADamagedPolicyFamilyOrCache) {
  const std::pair<const char*, std::string> damages[] = {
      {"TILEHOUND_POLICY", folder.write("policy.json", "{")},
      {"TILEHOUND_FAMILIES", folder.write("families/mine/family.json", "{").parent_path().parent_path()},
      {"XDG_CACHE_HOME", folder.write("file", "")}};
  for (const auto& [variable, value] : damages) {
    const ScopedVariable damaged(variable, value);
    const Result result = run({"doctor"});
    EXPECT_TRUE(result.status == 1 && contains(result.out, "broken")) << variable << result;
  }
}

TEST_F(Commands, DoctorTellsWhatIsThereAndWhatIsMissing) {
  store("m=1,n=8,k=8", "h100", "mixed");
  const Result result = run({"doctor", "--json"});
  EXPECT_EQ(result.status, 0) << result;
  std::map<std::string, nlohmann::json> items;
  for (const nlohmann::json& row : result.rows()) items[row.at("item")] = row;
  EXPECT_EQ(items.at("gpu").at("status"), "missing");
  EXPECT_EQ(items.at("compiler").at("status"), "ok");
  EXPECT_TRUE(contains(items.at("database").dump(), "1 winner"));
}

TEST_F(Commands, ListFiltersBySourceModeAndGpu) {
  EXPECT_EQ(run({"db", "list", "--json"}).rows().size(), 0);
  EXPECT_FALSE(std::filesystem::exists(path));
  store("m=1,n=8,k=8", "h100", "mixed");
  store("m=2,n=8,k=8", "h100", "server:gap_us=0");
  store("m=2,n=8,k=8", "a100", "mixed");

  EXPECT_EQ(run({"db", "list", "--json"}).rows().size(), 3);
  EXPECT_EQ(run({"db", "list", "2x8x8", "--json"}).rows().size(), 2);
  EXPECT_EQ(run({"db", "list", "--mode", "server", "--json"}).rows().size(), 1);
  EXPECT_EQ(run({"db", "list", "--mode", "server", "--gap", "5ms", "--json"}).rows().size(), 0);
  EXPECT_EQ(run({"--db", folder / "other.db", "db", "list", "--json"}).rows().size(), 0);
  const nlohmann::json rows = run({"db", "list", "--gpu", "a100", "--json"}).rows();
  ASSERT_EQ(rows.size(), 1);
  EXPECT_EQ(rows[0].at("lt_tuned_us"), 10);
  EXPECT_EQ(rows[0].at("speedup"), 1.25);
}

TEST_F(Commands, ListsMeasurementsAsCsv) {
  store("m=1,n=8,k=8", "h100", "offline");
  const std::string csv = run({"db", "list", "--measurements", "--csv"}).out;
  EXPECT_TRUE(contains(csv, ",config,outcome,us,")) << csv;
  EXPECT_TRUE(contains(csv, ",\"family:a=1,b=2\",timed,8.5,")) << csv;
  EXPECT_TRUE(contains(csv, ",\"family:a=2,b=2\",wrong,,")) << csv;
  EXPECT_TRUE(contains(run({"db", "list", "--csv"}).out, ",\"'=HYPERLINK(\"\"x\"\")\",measured\n"));
}

TEST_F(Commands, ExportPacksOneModeWithAGeneralKernelForEachKind) {
  const std::filesystem::path pack = folder / "pack";
  EXPECT_TRUE(ended(run({"db", "export", pack}), 1, "no such winner"));
  store("m=1,n=8,k=8", "h100", "offline");
  store("m=2,n=8,k=8", "h100", "offline");
  store("m=2,n=8,k=8,dtype=bf16", "h100", "offline");
  store("m=3,n=8,k=8", "h100", "server:gap_us=0");
  EXPECT_TRUE(ended(run({"db", "export", pack}), 2, "--mode"));
  ASSERT_TRUE(ended(run({"db", "export", pack, "--mode", "offline"}), 0));

  const db::Snapshot packed =
      db::Database(pack, db::Database::Access::kRead).snapshot(gpu::named_device("h100").name);
  EXPECT_EQ(packed.winners.size(), 3);
  EXPECT_EQ(packed.general.size(), 2);

  EXPECT_TRUE(ended(run({"db", "export", pack, "1x8x8", "9x8x8"}), 0, "9x8x8"));
  EXPECT_EQ(run({"db", "list", "--db", pack, "--json"}).rows().size(), 1);
  EXPECT_TRUE(ended(run({"db", "export", path, "1x8x8"}), 2, "name another file"));
  EXPECT_EQ(run({"db", "list", "--json"}).rows().size(), 4);
}

TEST_F(Commands, ExportGoesOnWithoutGeneralKernelsForAnUnknownGpu) {
  store("m=1,n=8,k=8", "h100", "mixed");
  {
    db::Database database(path, db::Database::Access::kWrite);
    db::Winner winner = database.winners().at(0);
    winner.key.gpu = "Example GPU";
    database.set_winner(winner, *database.cubin(winner));
  }
  ASSERT_TRUE(ended(run({"db", "export", folder / "pack"}), 0, "no general kernels for \"Example GPU\""));
  const db::Database pack(folder / "pack", db::Database::Access::kRead);
  EXPECT_EQ(pack.snapshot("Example GPU").winners.size(), 1);
  EXPECT_EQ(pack.snapshot(gpu::named_device("h100").name).general.size(), 1);
}

TEST_F(Commands, ACorruptDatabaseIsRefusedAndLeftAsItIs) {
  store("m=1,n=8,k=8", "h100", "mixed");
  folder.write("test.db", read_file(path).substr(0, 5000));
  expect_every_command_to_refuse_the_database("damaged");
  folder.write("test.db", "m,n,k\n1,2,3\n");
  expect_every_command_to_refuse_the_database("not a tilehound database");
}

TEST_F(Commands, ADatabaseThatHasLostSomeMeasurementsIsRefused) {
  store("m=1,n=8,k=8", "h100", "mixed");
  repeat_measurements(64);
  std::string bytes = read_file(path);
  const size_t end_of_page = (bytes.find("row 3 differs") / 4096 + 1) * 4096;
  folder.write("test.db", bytes.replace(end_of_page - 1024, 512, 512, '\0'));
  expect_every_command_to_refuse_the_database("damaged");
  EXPECT_FALSE(std::filesystem::exists(folder / "merged.db"));
}

TEST_F(Commands, TuneRepairsDamagedKernels) {
  const gpu::Device device = gpu::named_device("h100");
  const ProblemPtr problem = parse_problem("gemm:m=64,n=64,k=64");
  const Config config = problem->general_config(device);
  const jit::CubinPtr cubin = jit::compile(problem->program(device, config));
  store("m=1,n=8,k=8", "h100", "mixed");
  store("m=2,n=8,k=8", "h100", "mixed");
  for (const char* damage : {"UPDATE cubins SET image = x'00'", "DELETE FROM cubins"}) {
    db::Database(path, db::kWrite)
        .set_winner({{problem->text(), device.name, "offline"},
                     to_string(config),
                     config.family->headers->hash,
                     cubin->hash,
                     {8}},
                    *cubin);
    store("m=2,n=8,k=8", "h100", "mixed");
    db::run_sql(path, formatted("{} WHERE image != CAST('m=1,n=8,k=8' AS BLOB)", damage));
    const Result before = run({"doctor", "--json"});
    EXPECT_TRUE(before.status == 1 && contains(before.out, "`tilehound tune` repairs")) << before;

    // No family here can make the second problem's kernel again.
    EXPECT_TRUE(ended(run({"tune", "64x64x64", "--candidates", "1"}), 0, "m=2,n=8,k=8"));
    EXPECT_TRUE(ended(run({"doctor"}), 0));
    const db::Snapshot served = db::Database(path, db::kRead).snapshot(device.name);
    EXPECT_EQ(served.winners.size(), 2);
    EXPECT_TRUE(served.cubins.contains(cubin->hash));
    EXPECT_EQ(db::run_sql(path, "SELECT count(DISTINCT key_id) FROM measurements"), "2");
  }
}

TEST_F(Commands, ListingMeasurementsTakesLittleMemory) {
#ifdef __SANITIZE_ADDRESS__
  GTEST_SKIP() << "the sanitizer cannot start under a limit on memory";
#endif
  store("m=1,n=8,k=8", "h100", "mixed");
  repeat_measurements(6'000);
  for (const char* format : {"--json", "--csv", ""}) {
    const Result result = run_tool(
        "sh", {"-c", R"(ulimit -d 30000 && exec "$0" db list --measurements $1)", cli_path(), format});
    ASSERT_EQ(result.status, 0) << format << ": " << result.err;
    EXPECT_NEAR(std::ranges::count(result.out, '\n'), 12'004, 1) << format;
  }
}

TEST_F(Commands, DoctorSaysWhenTheCompilerIsTooNewForTheDriver) {
  std::filesystem::copy_file(fake_driver_folder() / "libcuda.so.1", folder / "libnvrtc.so.13");
  const ScopedVariable libraries("TILEHOUND_CUDA_LIBS",
                                 fake_driver_folder().string() + ":" + folder.path().string());
  const ScopedVariable driver("FAKE_CUDA_VERSION", "12080");
  const Result result = run({"doctor", "--json"});
  if (contains(result.out, "NVRTC 12")) GTEST_SKIP() << "this machine has an NVRTC that matches";
  EXPECT_EQ(result.status, 1);
  EXPECT_TRUE(contains(result.out, R"("compiler","status":"broken")") &&
              contains(result.out, "pip install nvidia-cuda-nvrtc-cu12"))
      << result;
  EXPECT_TRUE(ended(run({"tune", "64x64x64"}), 1, "the driver runs only CUDA 12"));
}

TEST_F(Commands, TablesFitATerminalAndTheirConfigsReadBack) {
  const Words problems{"16x14336x4096", "8192x8192x8192",
                       "attention:batch=8,heads=32,kv_heads=8,q=4096,d=128,causal"};
  store("m=1,n=8,k=8", "h100", "server:gap_us=5000");
  store("m=16384,n=16384,k=16384,dtype=e4m3,scales=block", "a100", "mixed");
  for (Words command : {Words{"plan"},
                        {"tune", "--candidates", "1"},
                        {"explain"},
                        {"explain", "--ladder"},
                        {"db", "list"},
                        {"db", "list", "--measurements"},
                        {"doctor"}}) {
    if (command[0] != "db" && command[0] != "doctor")
      command.insert(command.end(), problems.begin(), problems.end());
    const Result result = run(command);
    ASSERT_TRUE(ended(result, 0));
    for (const std::string_view line : split(result.out, '\n')) EXPECT_LE(line.size(), 120) << line;
  }

  for (const std::string& problem : problems) {
    const std::string config = run({"plan", problem, "--top", "1", "--json"}).rows().at(0)["config"];
    std::string shown = run({"plan", problem, "--top", "1"}).out;
    shown.erase(0, shown.find(config.substr(0, config.find(':'))));
    shown.erase(shown.find('\n'));
    EXPECT_LT(shown.size(), config.size());
    EXPECT_EQ(run({"explain", problem, "--config", shown, "--json"}).rows().at(0)["config"], config);
  }
}

TEST_F(Commands, ANewerDatabaseIsRefusedAndLeftAsItIs) {
  constexpr size_t kLowByteOfUserVersion = 63;
  store("m=1,n=8,k=8", "h100", "mixed");
  std::string bytes = read_file(path);
  bytes.at(kLowByteOfUserVersion) = 99;
  folder.write("test.db", bytes);
  expect_every_command_to_refuse_the_database("newer");
}

TEST_F(Commands, OutputThatCannotBeWrittenIsAFailure) {
  EXPECT_TRUE(ended(Process({"shapes", "8x8x8"}, "/dev/full").wait(), 1, "No space left"));
}

TEST(Planning, GoesOnAfterAProblemThatHasNoKernel) {
  const char* attention = "attention:heads=8,q=128,d=64";
  const Result older = run({"plan", attention, "64x64x64", "--gpu", "a100", "--top", "1", "--json"});
  EXPECT_TRUE(ended(older, 1, "attention needs 9.0"));
  EXPECT_EQ(older.rows().size(), 1U);

  const Result limited =
      run({"plan", attention, "64x64x64", "--gpu", "h100", "--sms", "50", "--top", "1", "--json"});
  EXPECT_TRUE(ended(limited, 2, "neither an SM limit"));
  EXPECT_EQ(limited.rows().size(), 1U);
}

}  // namespace
}  // namespace tilehound::cli
