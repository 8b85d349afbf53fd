// An operation is one folder and one line in the registry: rownorm/ is all that these programs have of it.
#include <cmath>
#include <tilehound/tilehound.hpp>

#include "base/files.hpp"
#include "base/subprocess.hpp"
#include "cli/program.hpp"
#include "gpu/handles.hpp"
#include "rownorm/rownorm.h"
#include "support/child.hpp"
#include "support/environment.hpp"
#include "support/fake_gpu.hpp"
#include "support/gpu.hpp"

namespace tilehound::cli {
namespace {

constexpr const char* kProblem = "rownorm:rows=48,columns=300";
constexpr int kRows = 48;
constexpr int kColumns = 300;

struct Served {
  tilehound_stats stats;
  std::vector<float> y;
};

// The tuned problem, a smaller one, and one of other columns. Y is the first's.
Served serve(const std::string& pack, const std::vector<float>& x) {
  const gpu::Context primary(0);
  primary.make_current();
  const size_t bytes = x.size() * sizeof(float);
  const gpu::Memory input = gpu::allocate(bytes);
  const gpu::Memory output = gpu::allocate(bytes);
  gpu::check(gpu::driver().cuMemcpyHtoD(gpu::address(input.get()), x.data(), bytes), "uploading");

  const Context context({.struct_size = sizeof(tilehound_options), .path = pack.c_str()});
  std::vector<float> y(x.size());
  for (const auto& [rows, columns] : {std::pair{7, 9}, {kRows - 1, kColumns}, {kRows, kColumns}}) {
    float somewhere[2];
    const rownorm_args args{sizeof args, rows, columns, &somewhere[0], &somewhere[1]};
    const Plan plan = context.plan("rownorm", &args);
    const gpu::Memory scratch = gpu::allocate(plan.choice().scratch_bytes);
    const void* operands[] = {input.get(), output.get()};
    plan.run(operands, scratch.get());
    gpu::check(gpu::driver().cuMemcpyDtoH(y.data(), gpu::address(output.get()), bytes), "downloading");
  }
  return {context.stats(), y};
}

std::string sources_of(const tilehound_stats& stats) {
  return formatted("{} winner, {} in range, {} stand-in, {} compiled", stats.winner, stats.range,
                   stats.stand_in, stats.kernels_compiled);
}

constexpr const char* kOneOfEach = "1 winner, 1 in range, 1 stand-in, 0 compiled";

const ChildCommand kServeOnFakeGpu("serve-on-fake-gpu", [](const Words& arguments) {
  const FakeGpu& fake = fake_gpu();
  std::string report = sources_of(serve(arguments.at(0), std::vector<float>(size_t{kRows} * kColumns)).stats);
  report += formatted("; {} launches:", fake.launched);
  for (size_t i = 0; i < 3; ++i) report += formatted(" {}", fake.launches.at(i).kernel);
  send_to_parent(report);
  return 0;
});

class AddedOperation : public ::testing::Test {
 protected:
  static Result tilehound(const Words& words) {
    return Process(words, {}, program_path("tilehound_with_rownorm")).wait();
  }

  Result evolve(Words words) const {
    words.insert(words.begin(), "evolve");
    words.insert(words.end(), {"-w", folder / "workspace"});
    return tilehound(words);
  }

  void tune_verify_and_export() const {
    const Result tune = tilehound({"tune", kProblem, "--mode", "offline", "--json"});
    ASSERT_TRUE(ended(tune, 0));
    const nlohmann::json tuned = tune.rows().at(0);
    EXPECT_EQ(tuned.at("status"), "measured");
    EXPECT_EQ(tilehound({"db", "list", "--measurements", "--json"}).rows().size(), 2);
    ASSERT_TRUE(ended(tilehound({"db", "export", pack}), 0));
    const nlohmann::json packed = tilehound({"db", "list", "--db", pack, "--json"}).rows();
    EXPECT_TRUE(packed.size() == 1 && packed[0].at("rows") == kRows &&
                packed[0].at("config") == tuned.at("config"))
        << packed;
    const Result verify = tilehound({"verify", "--db", pack});
    EXPECT_TRUE(verify.status == 0 && contains(verify.out, "1 of 1 winner")) << verify;
  }

  // The lineage, after one edit of the built-in family has been scored.
  nlohmann::json evolve_with(const std::string& before, const std::string& after) const {
    EXPECT_TRUE(ended(evolve({"init", kProblem, "--mode", "offline"}), 0));
    std::string source = read_file(folder / "workspace/family/kernel.cuh");
    folder.write("workspace/family/kernel.cuh", source.replace(source.find(before), before.size(), after));
    EXPECT_TRUE(ended(evolve({"score"}), 0));
    return evolve({"log", "--json"}).rows();
  }

  TempFolder folder;
  const std::string pack = folder / "pack";
  const ScopedVariable database{"TILEHOUND_DB", folder / "results.db"};
};

TEST_F(AddedOperation, IsReadAndPlannedWithoutAGpu) {
  const ScopedVariable no_gpu("CUDA_VISIBLE_DEVICES", "");
  const nlohmann::json rows = tilehound({"shapes", kProblem, "16x32x64", "--json"}).rows();
  EXPECT_TRUE(rows.at(0).at("op") == "rownorm" && rows[0].at("columns") == kColumns &&
              rows.at(1).at("m") == 16)
      << rows;
  EXPECT_TRUE(ended(tilehound({"shapes", "rownorm:rows=48"}), 2, "columns is missing"));
  for (const auto& [problem, config] :
       {std::pair{kProblem, "sliced:slices=4"}, {"rownorm:rows=48,columns=32", "sliced:slices=1"}})
    EXPECT_EQ(tilehound({"plan", problem, "--gpu", "h100", "--json"}).rows().at(0).at("config"), config);

  EXPECT_STREQ(tilehound_operand_name("rownorm", 1), "y");
  const rownorm_args args{sizeof args, kRows, kColumns};
  EXPECT_EQ(tilehound_check("rownorm", &args), TILEHOUND_BAD_ARGUMENT);
  EXPECT_TRUE(contains(tilehound_last_error(), "x is null"));
}

TEST_F(AddedOperation, IsTunedVerifiedPackedServedAndEvolvedOnAFakeGpu) {
  const ScopedVariable driver = put_fake_gpu_on_path();
  ASSERT_NO_FATAL_FAILURE(tune_verify_and_export());
  EXPECT_EQ(Subprocess({"serve-on-fake-gpu", pack}).receive(std::chrono::seconds(120)).text,
            formatted("{}; 9 launches: tilehound_kernel tilehound_combine tilehound_finish", kOneOfEach));
  const nlohmann::json tries = evolve_with("rsqrtf(", "1 / sqrtf(");
  EXPECT_EQ(tries.at(0).at("standing"), "version");
  EXPECT_EQ(tries.at(1).at("standing"), "tie") << tries;
}

class GpuAddedOperation : public AddedOperation {};

TEST_F(GpuAddedOperation, IsTunedVerifiedPackedServedAndEvolved) {
  TILEHOUND_REQUIRE_GPU();
  ASSERT_NO_FATAL_FAILURE(tune_verify_and_export());

  // A row is r * (1, -7, 1, -7, ...), whose root mean square is 5 r.
  std::vector<float> x;
  for (int row = 1; row <= kRows; ++row) {
    for (int column = 0; column < kColumns; ++column)
      x.push_back(static_cast<float>(column % 2 == 0 ? row : -7 * row));
  }
  const auto [stats, y] = serve(pack, x);
  EXPECT_EQ(sources_of(stats), kOneOfEach);
  for (size_t i = 0; i < y.size(); ++i) ASSERT_NEAR(y[i], i % 2 == 0 ? 0.2 : -1.4, 1e-5) << i;

  const nlohmann::json tries = evolve_with("sum / params.columns", "sum");
  EXPECT_EQ(tries.at(0).at("standing"), "version");
  EXPECT_EQ(tries.at(1).at("standing"), "refused");
  EXPECT_TRUE(contains(tries[1].at("reason").dump(), "instead of")) << tries;
}

}  // namespace
}  // namespace tilehound::cli
