#include "ops/family_set.hpp"

#include "search/tune.hpp"
#include "stage.hpp"
#include "support/errors.hpp"
#include "support/paths.hpp"

namespace tilehound::evolve {
namespace {

// A copy of a built-in family, with one more knob before the others.
Family heir_of(std::string_view name) {
  FamilyFiles files = renamed(copy_of(find_family(name)), "heir");
  Json manifest = Json::parse(files["family.json"]);
  manifest["knobs"].insert(manifest["knobs"].begin(),
                           Json::parse(R"({"name": "trick", "values": [5, 6], "meaning": ""})"));
  files["family.json"] = manifest.dump();
  return make_family(files);
}

class Heirs : public ::testing::Test {
 protected:
  const Target target_{gpu::named_device("h100")};
  const ProblemPtr problem_ = parse_problem("gemm:m=16,n=128,k=512");
  const Family heir_ = heir_of("hopper");
  const FamilySet only_{.named = {&heir_}, .only = true};
};

TEST_F(Heirs, RankAsTheirBaseDoes) {
  std::vector<Candidate> original = problem_->rank(target_, 8);
  std::erase_if(original, [](const Candidate& each) { return each.config.family->name != "hopper"; });
  const std::vector<Candidate> ranked = rank_among(only_, *problem_, target_, 8);
  ASSERT_EQ(ranked.size(), 8U);
  ASSERT_FALSE(original.empty());
  for (size_t i = 0; i < original.size(); ++i) {
    EXPECT_EQ(to_string(ranked[i].config), "heir:trick=5," + settings_of(original[i].config));
    EXPECT_EQ(ranked[i].predicted_us, original[i].predicted_us);
  }
}

TEST_F(Heirs, HaveTheirOwnKnobsAndThenTheirBasesAsNeighbours) {
  const Config config = rank_among(only_, *problem_, target_, 1).at(0).config;
  const Config tricky = with_settings(config, "trick=6");
  const std::vector<Candidate> original = problem_->neighbours(target_, carried_to(*heir_.base, config));
  const std::vector<Candidate> next = neighbours_among(only_, *problem_, target_, tricky);
  ASSERT_EQ(next.size(), original.size() + 1);
  EXPECT_EQ(next[0].config, config);
  EXPECT_EQ(to_string(next[1].config), "heir:trick=6," + settings_of(original.at(0).config));
}

TEST_F(Heirs, AreTheFirstNeighbourOfTheirBasesConfig) {
  const Config config = rank_among(only_, *problem_, target_, 1).at(0).config;
  EXPECT_EQ(
      neighbours_among({.named = {&heir_}}, *problem_, target_, carried_to(*heir_.base, config)).at(0).config,
      config);
}

TEST_F(Heirs, OfAnOutrankedFamilyStillHaveConfigs) {
  const Family heir = heir_of("portable");
  const ProblemPtr large = parse_problem("gemm:m=64,n=2048,k=512");
  EXPECT_EQ(rank_among({.named = {&heir}, .only = true}, *large, target_, 2).size(), 2U);
}

TEST_F(Heirs, AreRefusedWhereTheirBaseCannotRun) {
  EXPECT_TRUE(fails_with(Cause::kUnavailable, "does not run on",
                         [&] { rank_among(only_, *problem_, {gpu::named_device("a100")}, 1); }));
}

TEST_F(Heirs, ThatWereCopiedByHandUseTheirOwnFiles) {
  FamilyFiles files;
  for (const auto& [path, text] : jit::embedded_files()) {
    if (path.starts_with("gemm/hopper/")) files[path.substr(12)] = text;
  }
  files["store.cuh"] += "// changed\n";
  const Family copy = make_family(renamed(files, "copy"));
  EXPECT_TRUE(copy.headers->files.at("store.cuh").ends_with("// changed\n"));
  EXPECT_FALSE(copy.headers->files.contains("gemm/hopper/store.cuh"));
}

TEST_F(Heirs, AFamilyWithoutABaseOffersItsWholeSpace) {
  const Family& tiled = load_family(source_path("examples/family"));
  const std::vector<Candidate> ranked =
      rank_among({.named = {&tiled}, .only = true}, *problem_, target_, 100);
  EXPECT_EQ(ranked.size(), 9U);
  EXPECT_EQ(to_string(ranked.at(0).config), "tiled:side=16,depth=32");
}

// The built-in kernels take 10 us.
TEST(AdoptedFamily, IsSearchedWhereAWinnerWasSettledBefore) {
  const TempFolder folder;
  db::Database database(folder / "db", db::Database::Access::kWrite);
  ScriptedReferee referee;
  const search::Host host{.compile = [](const jit::Program& program) {
    std::promise<jit::CubinPtr> promise;
    promise.set_value(jit::make_cubin(program.source + '\0' + kFirstLine + "// takes 5 us if trick = 6"));
    return promise.get_future().share();
  }};
  FamilyFiles files{{"kernel.cuh", ""}, {"family.json", R"({"format": 1, "name": "guest", "operation": "gemm",
    "source": "kernel.cuh", "compute": [80, 999], "knobs": [{"name": "trick", "values": [5, 6], "meaning": ""}]})"}};
  write_family_files(folder / "guest", files);
  const auto tune = [&](const FamilySet& families) {
    return search::tune({{parse_problem("gemm:m=16,n=64,k=64")}}, {.candidates = 16, .families = families},
                        referee, database, host)
        .at(0);
  };

  EXPECT_EQ(tune({}).comparison.us, 10);
  const FamilySet with_guest{.named = {&load_family(folder / "guest")}};
  EXPECT_EQ(tune(with_guest).config, "guest:trick=6");
  EXPECT_EQ(tune(with_guest).status, search::Status::kStored);
}

}  // namespace
}  // namespace tilehound::evolve
