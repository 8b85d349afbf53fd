// The HTML report. The times here are chosen for easy arithmetic.
#include "base/files.hpp"
#include "listings.hpp"
#include "program.hpp"
#include "report_page.hpp"
#include "support/environment.hpp"

namespace tilehound::cli {
namespace {

// A win of 10 × 100 µs and a loss of 4 × 50 µs, out of 2400 µs.
PageContent two_measured_problems() {
  const auto measured = [](const char* problem, int64_t calls, double us, double baseline_us) {
    return search::Report{.entry = {parse_problem(problem), calls},
                          .status = search::Status::kMeasured,
                          .config = "family:a=1",
                          .comparison = {us, 0.01, {{"cublas", 2 * baseline_us}, {"lt_tuned", baseline_us}}}};
  };
  return {.reports = {measured("gemm:m=1,n=512,k=512", 10, 100, 200),
                      measured("gemm:m=2,n=512,k=512", 4, 150, 100)},
          .target = {gpu::named_device("h100")},
          .versions = Versions{"580", "NVRTC 13", "cuBLAS 13"}};
}

void expect_parts(const std::string& page, const Words& parts) {
  for (const std::string& part : parts) EXPECT_TRUE(contains(page, part)) << part;
}

TEST(ReportPage, TimeSavedIsWeightedByCallsAndIncludesLosses) {
  expect_parts(report_page(two_measured_problems()),
               {"800.0 µs saved", "33.3% of", "2.40 ms with the best", "1.60 ms with tilehound", "1.155×",
                "1 of 2 won", "0 tied, 1 lost", "Speedup by shape", "Roofline", R"(data-value="-200")"});
}

TEST(ReportPage, NamesEachOperationAndItsBaseline) {
  PageContent content = two_measured_problems();
  EXPECT_FALSE(contains(report_page(content), "cuDNN"));
  content.reports[1].entry.problem = parse_problem("attention:heads=8,q=512,d=64");
  content.reports[1].comparison.baselines = {{"cudnn", 100}};
  expect_parts(report_page(content), {"GEMM and attention performance", "The GEMM baseline",
                                      "The attention baseline", "<td>cudnn</td>"});
  content.reports.erase(content.reports.begin());
  EXPECT_TRUE(contains(report_page(content), "Attention performance"));
  for (const char* absent : {"GEMM", "cuBLASLt", "M×N×K"})
    EXPECT_FALSE(contains(report_page(content), absent));
  EXPECT_FALSE(contains(versions_for(content.reports, *content.versions).vendor, "cuBLAS"));
}

TEST(ReportPage, AWorkloadThatGetsSlowerIsSaidToLoseTime) {
  PageContent content = two_measured_problems();
  content.reports.front() = {.entry = content.reports.front().entry};
  expect_parts(report_page(content), {"200.0 µs lost", "cover 1 of 2 problems", "not_reached"});
}

TEST(ReportPage, OfSeveralKernelsForAProblemOnlyTheFastestIsSummed) {
  PageContent content = two_measured_problems();
  content.reports.push_back(content.reports.back());
  content.reports.back().comparison.us = 100;
  expect_parts(report_page(content), {"1.00 ms saved"});
}

// "tokens/context: summed of problems, own time, the baselines' time", where each call takes 1 µs beside 2.
Words totals_of(const Words& sources, const sources::Options& options) {
  const auto reports = mapped(sources::read(sources, options).entries, [](const sources::Entry& entry) {
    search::Report report{.entry = entry, .status = search::Status::kMeasured, .comparison = {.us = 1}};
    if (entry.problem->has_baseline()) report.comparison.baselines = {{"library", 2}};
    return report;
  });
  Words lines;
  for (const auto& [pass, total] : totals_by_pass(reports)) {
    lines.push_back(formatted("{}/{}: {} of {}, {}, {}", pass.tokens, pass.context, total.summed,
                              total.problems, total.own_us, total.baseline_us));
  }
  return lines;
}

constexpr const char* kThreeBlocks = R"({"model_type": "llama", "hidden_size": 256, "num_attention_heads": 4,
    "intermediate_size": 704, "num_hidden_layers": 3, "vocab_size": 1000})";

// A pass has four products and attention in each block, and the head.
TEST(ReportPage, EachPassIsSummedByItselfAndAWholeStepIsPartOfNone) {
  const TempFolder folder;
  EXPECT_EQ(totals_of({folder.write("config.json", kThreeBlocks), "8x8x8"},
                      {.tokens = {1, 600}, .attention = true, .contexts = {10, 20}, .decode = true}),
            (Words{"0/0: 1 of 1, 1, 2", "1/10: 6 of 6, 16, 32", "1/20: 6 of 6, 16, 32", "1/10: 1 of 1, 1, 0",
                   "1/20: 1 of 1, 1, 0", "600/0: 6 of 6, 16, 32"}));
}

// A block has two products for attention, the router's, and the experts' two.
TEST(ReportPage, ExpertsCountOnceInEachPass) {
  const TempFolder folder;
  const std::string config = R"({"model_type": "mixtral", "hidden_size": 256, "num_attention_heads": 4,
      "intermediate_size": 704, "num_hidden_layers": 3, "vocab_size": 1000, "num_local_experts": 8,
      "num_experts_per_tok": 2})";
  EXPECT_EQ(totals_of({folder.write("config.json", config)}, {.tokens = {7}}),
            (Words{"7/0: 6 of 6, 16, 32", "7/0: 1 of 1, 3, 0"}));
}

TEST(ReportPage, AListIsDividedOnlyIfEachTokenCountHasTheSameProblems) {
  EXPECT_EQ(totals_of({"1x8x8", "1x8x16", "5x8x8", "5x8x16", "5x8x16"}, {}),
            (Words{"1/0: 2 of 2, 2, 4", "5/0: 2 of 2, 3, 6"}));
  EXPECT_EQ(totals_of({"1x8x8", "1x8x16", "5x8x8"}, {}), Words{});
}

TEST(ReportPage, AModelsHasItsLayersAndWarningsAndNoSumOverTokenCounts) {
  const ScopedVariable no_gpu("CUDA_VISIBLE_DEVICES", "");
  const TempFolder folder;
  ASSERT_TRUE(ended(run({"tune", folder.write("config.json", kThreeBlocks), "--tokens", "1,2", "--candidates",
                         "1", "--report", folder / "r.html"}),
                    0));
  const std::string page = read_file(folder / "r.html");
  expect_parts(page,
               {"model.layers.*.mlp.down_proj", "the config names no dtype", "Time at each token count"});
  EXPECT_FALSE(contains(page, "the workload's"));
}

TEST(ReportPage, ATraceGivesTheShareOfGemmsAndTheGainEndToEnd) {
  const TempFolder folder;
  PageContent content = two_measured_problems();
  content.gpu_time = read_gpu_time(folder.write("trace.json", R"({"schemaVersion": 1, "traceEvents": [
      {"ph": "X", "cat": "cpu_op", "name": "aten::mm", "dur": 9000},
      {"ph": "X", "cat": "kernel", "name": "nvjet_tst_128x8_64x12_4x1_v_bz_TNT", "dur": 2000},
      {"ph": "X", "cat": "kernel", "name": "sm90_xmma_gemm_bf16bf16", "dur": 400.0},
      {"ph": "X", "cat": "kernel", "name": "fmha_cutlassF<gemm::GemmShape>", "dur": 2000},
      {"ph": "X", "cat": "gpu_memcpy", "name": "Memcpy HtoD", "dur": 400}]})"));
  expect_parts(report_page(content), {"<b>50%</b>of the trace's 4.80 ms", "<b>1.200×</b>to expect"});
  EXPECT_FALSE(read_gpu_time(folder.write("shapes.txt", "16x16x16\n")));
}

TEST(ReportPage, TextFromOutsideNeverBecomesMarkup) {
  const std::string markup = "<img src=\"x\">&";
  PageContent content = two_measured_problems();
  content.command = content.target.device.name = content.reports[0].config = markup;
  content.reports[0].comparison.baselines[1].name = markup;
  content.reports[1] = {
      .entry = content.reports[1].entry, .status = search::Status::kFailed, .reason = markup};
  content.versions = {markup, markup, markup};
  content.unsupported = {{{{"dtype", markup}}, 1, markup, {markup}}};
  content.warnings = content.reports[0].entry.layers = {markup};
  content.reports[1].entry.layers = Words(9, markup);
  const std::string page = report_page(content);
  EXPECT_FALSE(contains(page, "<img"));
  EXPECT_TRUE(contains(page, "&#60;img src=&#34;x&#34;&#62;&#38;"));
}

TEST(ReportPage, WithoutAGpuEveryFigureIsMarkedAsPredicted) {
  const ScopedVariable no_gpu("CUDA_VISIBLE_DEVICES", "");
  const TempFolder folder;
  ASSERT_TRUE(ended(run({"tune", "16x256x256", "--report", folder / "r.html"}), 0, "the report is in"));
  const std::string page = read_file(folder / "r.html");
  expect_parts(page, {"Nothing here was measured", "Roofline (predicted)", "predicted µs", "16x256x256"});
  for (const char* absent : {"Speedup by shape", "saved", "http", "src=", "href="})
    EXPECT_FALSE(contains(page, absent)) << absent;
}

TEST(ReportPage, ANameThatIsNotAWebPagesIsRefusedBeforeAnyWork) {
  const TempFolder folder;
  const auto shapes = folder.write("shapes.csv", "16x16x16\n");
  EXPECT_TRUE(ended(run({"bench", "16x16x16", "--report", shapes}), 2, "ends in .html"));
  EXPECT_EQ(read_file(shapes), "16x16x16\n");
}

}  // namespace
}  // namespace tilehound::cli
