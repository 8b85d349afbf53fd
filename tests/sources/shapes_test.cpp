// Typed shapes, suites, tables and the options that complete them.
#include <algorithm>
#include <map>
#include <random>
#include <set>

#include "base/error.hpp"
#include "ops/gemm/problem.hpp"
#include "reading.hpp"

namespace tilehound::sources {
namespace {

TEST(Typed, EverySpellingOfAShapeReadsTheSame) {
  for (const char* text : {"16x4096x128", "16X4096X128", " 16 x 4096 x 128 ", "16\u00d74096\u00d7128",
                           "16*4096*128", "16 4096 128", "16,4096,128", "(16, 4096, 128)", "16 x 4,096 x 128",
                           "16x4096x128 half", "M = 16, N = 4096, K = 128", "gemm:k=128,m=16,n=4096"}) {
    EXPECT_EQ(lines_of(read({text}, {})), Lines{"16 4096 128 1 f16 f16 tn *1"}) << text;
  }
}

TEST(Typed, AProblemsTextAndLabelReadBack) {
  std::mt19937 random(1);
  const auto size = [&] { return 1 + static_cast<int64_t>(random() % gemm::kMaxExtent >> random() % 31); };
  const auto coin = [&] { return random() % 2 == 0; };
  for (int round = 0; round < 200; ++round) {
    const Dtype in = coin() ? Dtype::kF16 : Dtype::kBf16;
    const GemmKind kind{in, coin() ? in : Dtype::kF32, coin(), coin(), coin(), coin()};
    const gemm::Shape shape{size() % 100'000 + 1, size() % 100'000 + 1, size() % 100'000 + 1, size() % 9 + 1,
                            kind};
    const ProblemPtr problem = gemm::make_problem(shape);
    EXPECT_EQ(lines_of(read({problem->text(), problem->label()}, {})), Lines{line_of(problem->fields(), 2)});
  }
}

TEST(Typed, AnEpilogueKeepsItsBracketsCommasAndSpaces) {
  for (const char* text :
       {"8x8x8 epilogue=max(acc, 0) - 2*bias nn", "m=8,n=8,k=8,epilogue = max(acc,0)-2 * bias,layout=nn",
        "(8, 8, 8, nn, EPILOGUE=\"max (acc,0) - (2*bias)\")"}) {
    EXPECT_EQ(lines_of(read({text}, {})), Lines{"8 8 8 1 f16 f16 nn max(acc,0)-2*bias *1"}) << text;
  }
  for (const char* fields :
       {"epilogue=bias+swiglu,groups=3", "epilogue=-acc", "epilogue=relu(acc)+acc", "epilogue=bias+acc*2"}) {
    const ProblemPtr problem = parse_problem(formatted("gemm:m=8,n=16,k=16,{}", fields));
    EXPECT_EQ(lines_of(read({problem->text(), problem->label()}, {})), Lines{line_of(problem->fields(), 2)});
  }
}

TEST(Typed, AMalformedSourceIsNamedAndTheOthersAreRead) {
  const std::map<std::string, std::string> messages = {{"16x4096", "expected MxNxK"},
                                                       {"1x2x3x4", "expected MxNxK"},
                                                       {"16xx8", "expected MxNxK"},
                                                       {"0x8x8", "m is \"0\""},
                                                       {"8x8x4k", "k is \"4k\""},
                                                       {"8x8.5x8", "n is \"8.5\""},
                                                       {"8x8x99999999999999999999", "from 1 to"},
                                                       {"8x8x8 fast", "\"fast\" follows"},
                                                       {"m=1,m=2,n=3,k=4", "states again"},
                                                       {"m=1,n=2,k=3,layout=xy", "expected tn"},
                                                       {"suite:none", "expected grid"},
                                                       {"8x8x8.csv", "no such file"}};
  for (const auto& [text, message] : messages) {
    const Workload workload = read({text, "8x8x8"}, {});
    EXPECT_EQ(workload.entries.size(), 1) << text;
    EXPECT_TRUE(mentions(workload.errors, text + ": "));
    EXPECT_TRUE(mentions(workload.errors, message));
  }
}

TEST(Typed, ANumberBesideTheSizesIsNeverTakenForThousands) {
  for (const char* text : {"16x4096x128 512", "16x4096x128,512", "16 x 4096 x 128 512 bf16",
                           "16*4096*128 512", "3 128x4096x64", "3,128x4096x64", "16 x 4 096 x 128 512"}) {
    const Workload workload = read({text}, {});
    EXPECT_TRUE(workload.entries.empty()) << text;
    EXPECT_TRUE(mentions(workload.errors, "one number or two")) << text;
  }
  EXPECT_EQ(lines_of(read({"1 024 x 12 288 x 4 096", "16 x 4,096 x 14,336"}, {})),
            (Lines{"1024 12288 4096 1 f16 f16 tn *1", "16 4096 14336 1 f16 f16 tn *1"}));
}

TEST(Options, FillInOnlyWhatIsOpen) {
  const Workload workload =
      read({"1x2x3", "4x5x6 f16 nt none"}, {.dtype = "BFloat16", .layout = "NN", .epilogue = "bias"});
  EXPECT_EQ(lines_of(workload), (Lines{"1 2 3 1 bf16 bf16 nn bias *1", "4 5 6 1 f16 f16 nt *1"}));
  EXPECT_TRUE(mentions(workload.warnings, "--dtype bf16 is not applied"));
  EXPECT_TRUE(mentions(read({"1x2x3"}, {.tokens = {8}}).warnings, "--tokens is not applied"));
  EXPECT_THROW(read({"1x2x3"}, {.dtype = "f17"}), Error);
  EXPECT_THROW(read({"1x2x3"}, {.tensor_parallel = 0}), Error);
}

TEST(Options, TrainingAddsEachGradientInItsOperandsLayout) {
  const auto with_gradients = [](const char* shape) { return lines_of(read({shape}, {.training = true})); };
  // y = x @ w.T + b; dx = g @ w; dw = g.T @ x
  EXPECT_EQ(with_gradients("2x3x5 tn bias"),
            (Lines{"2 3 5 1 f16 f16 tn bias *1", "2 5 3 1 f16 f16 nn *1", "3 5 2 1 f16 f16 nt *1"}));
  // y = x @ w; dx = g @ w.T; dw = x.T @ g
  EXPECT_EQ(with_gradients("2x3x5 nn"),
            (Lines{"2 3 5 1 f16 f16 nn *1", "2 5 3 1 f16 f16 tn *1", "5 3 2 1 f16 f16 nt *1"}));
  // y = x.T @ w; dx = w @ g.T; dw = x @ g
  EXPECT_EQ(with_gradients("2x3x5 nt"),
            (Lines{"2 3 5 1 f16 f16 nt *1", "5 2 3 1 f16 f16 tn *1", "5 3 2 1 f16 f16 nn *1"}));
  // Each of 4 groups has its own w, and the gradient's rows, groups, height and width follow.
  EXPECT_EQ(with_gradients("gemm:m=9,n=16,k=8,groups=4"),
            (Lines{"9 16 8 1 f16 f16 tn 4 *1", "9 8 16 1 f16 f16 nn 4 *1", "9 4 16 8 f16 *1"}));
  EXPECT_EQ(with_gradients("gemm:m=9,n=16,k=8,groups=4,layout=nn").back(), "9 4 8 16 f16 *1");
  EXPECT_TRUE(with_gradients("gemm:m=9,n=16,k=8,groups=4,weights=int4").back().starts_with("!"));
}

TEST(Tokens, AreCountsOrTheServingSet) {
  EXPECT_EQ(parse_tokens("1, 16,512,16"), (std::vector<int64_t>{1, 16, 512}));
  const std::vector<int64_t> serving = parse_tokens("serving");
  const std::set<int64_t> counts(serving.begin(), serving.end());
  for (const int count : {1, 2, 4, 8, 24, 248, 256, 272, 512, 8192})
    EXPECT_TRUE(counts.contains(count)) << count;
  EXPECT_FALSE(counts.contains(264));
  for (const char* text : {"", "0", "-1", "1,024", "1.5", "many", "99999999999"}) {
    EXPECT_THROW(parse_tokens(text), Error) << text;
  }
}

TEST(Suites, HaveTheirPublishedSizes) {
  const std::map<std::string, size_t> sizes = {
      {"grid", 1000}, {"grid-sample", 100}, {"llm", 120}, {"training", 12}, {"ragged", 100}};
  for (const auto& [name, size] : sizes) EXPECT_EQ(read({"suite:" + name}, {}).entries.size(), size) << name;
  EXPECT_EQ(lines_of(read({"suite:training"}, {.training = true})), lines_of(read({"suite:training"}, {})));
}

TEST(Suites, TheGridSampleHasEveryPairOfSizesOnce) {
  std::set<std::pair<int64_t, int64_t>> mn;
  std::set<std::pair<int64_t, int64_t>> mk;
  std::set<std::pair<int64_t, int64_t>> nk;
  for (const Entry& entry : read({"suite:grid-sample"}, {}).entries) {
    const gemm::Shape& shape = *gemm::shape_of(*entry.problem);
    mn.emplace(shape.m, shape.n);
    mk.emplace(shape.m, shape.k);
    nk.emplace(shape.n, shape.k);
  }
  EXPECT_EQ(mn.size(), 100);
  EXPECT_EQ(mk, mn);
  EXPECT_EQ(nk, mn);
  EXPECT_EQ(read({"suite:grid", "suite:grid-sample"}, {}).entries.size(), 1000);
}

TEST(Table, ReadsAsPeopleTypeAndSaveIt) {
  for (
      const char* text : {
          "m,n,k,dtype\n16,4096,128,bf16\n8,64,32,f16",
          "K;M;N;DType\r\n128;16;4.096;bfloat16\r\n;;;\r\n32;8;64,0;half\r\n",
          "Shapes for 2025\n\n\tm\tn\tk\tdtype\n0\t16.0\t4 096\t1.28e2\tBF16\n1\t8\t64\t32\t\n",
          "sep=,\n\"m\",\"n\",\"k\",\"note\",\"dtype\"\n16,\"4,096\",'128,\"a "
          "\"\"b\"\",\nc\",bf16\n=\"8\",64,32\nTotal,2\n",
          "| M (tokens) | N | K | Data type |\n|---|---|---|---|\n| 16 | 4096 | 128 | bf16 |\n| 8 | 64 | 32 "
          "| f16 |\n",
          "# m  n    k   dtype\n 16 4096 128 bf16\n  8   64  32 f16\n",
          "layer,shape,dtype\n#1,16x4096x128,bf16\n# 1x1x1\ndown,8x64x32,\n",
          "m,n,k,dtype\n16,4096,128,bf16\nk,n,m\n32,64,8\n",
          "2025 shapes as M x N x K\n16 \u00d7 4096 \u00d7 128 bf16  # up\n[8, 64, 32]\n",
          "op,m,n,k,batch,dtype,out_dtype,layout,epilogue,calls,config,tilehound_us\n"
          "gemm,16,4096,128,1,bf16,bf16,tn,,1,\"a=1,b=2\",3.5\ngemm,8,64,32,1,f16,f16,tn,,1,,\n",
          R"([{"op": "gemm", "m": 16, "n": 4096, "k": 128, "dtype": "bf16", "epilogue": ""}, {"m": 8, "n": 64, "k": 32}])",
      }) {
    EXPECT_EQ(lines_of(read_bytes(text)), (Lines{"16 4096 128 1 bf16 bf16 tn *1", "8 64 32 1 f16 f16 tn *1"}))
        << text;
  }
}

TEST(Table, RowsWithoutMTakeTheTokensAndEqualRowsAddTheirCalls) {
  EXPECT_EQ(lines_of(read_bytes("m,n,k,calls\n,64,32,3\n8,64,32,4\n", {.tokens = {1, 8}})),
            (Lines{"1 64 32 1 f16 f16 tn *3", "8 64 32 1 f16 f16 tn *7"}));
}

TEST(Table, ABlankCellBetweenSpacesIsToldByItsPlace) {
  EXPECT_EQ(lines_of(read_bytes("m    n    k    calls\n     4096 1024 32\n", {.tokens = {7}})),
            Lines{"7 4096 1024 1 f16 f16 tn *32"});
  EXPECT_EQ(lines_of(read_bytes("m n k calls\n16 4096 1024\n- 64 32 5\n", {.tokens = {7}})),
            (Lines{"16 4096 1024 1 f16 f16 tn *1", "7 64 32 1 f16 f16 tn *5"}));
  for (const char* row : {"     4096 1024 32", "\t4096 1024 32"}) {
    const Workload workload = read_bytes(formatted("m n k calls\n{}\n", row));
    EXPECT_TRUE(workload.entries.empty());
    EXPECT_TRUE(mentions(workload.errors, "input:2: the row has 3 cells and the header 4"));
  }
}

TEST(Table, AlignedColumnsReadAsTheirCsvWhicheverCellsAreBlank) {
  std::mt19937 random(3);
  for (int round = 0; round < 200; ++round) {
    Lines names = {"m", "n", "k", "batch", "calls", "dtype", "out_dtype"};
    std::ranges::shuffle(names, random);
    Lines cells;
    for (const std::string& name : names) {
      const std::string value = name.ends_with("dtype") ? "f32" : std::to_string(1 + random() % 3000);
      cells.push_back(name == "n" || name == "k" || random() % 2 == 0 ? value : "");
    }
    std::string header = round % 3 == 0 ? "# " : "  ";
    std::string row = "  ";
    for (size_t at = 0; at < names.size(); ++at) {
      const size_t width = std::max(names[at].size(), cells[at].size()) + random() % 3;
      const bool left = random() % 2 == 0;
      const auto padded = [&](const std::string& text) {
        return left ? formatted("{:<{}} ", text, width) : formatted("{:>{}} ", text, width);
      };
      header += padded(names[at]);
      row += padded(cells[at]);
    }
    ASSERT_EQ(lines_of(read_bytes(header + "\n" + row)),
              lines_of(read_bytes(join(names, ",") + "\n" + join(cells, ","))))
        << header << "\n"
        << row;
  }
}

TEST(Table, ANumberThatItsThousandsMarkCutsInTwoIsRefused) {
  const std::map<std::string, std::string> numbers = {
      {"m,n,k,calls\n16,4,096,1024", "4,096"}, {"m,n,k,calls\n16, 14,336, 1024", "14,336"},
      {"m,n,k,note\n16,64,1,024", "1,024"},    {"m n k calls\n16 4 096 1024", "4 096"},
      {"# Typed\n16,4,096", "4,096"},          {"# Typed\n(12,288, 4096)", "12,288"}};
  for (const auto& [text, number] : numbers) {
    const Workload workload = read_bytes(text);
    EXPECT_TRUE(workload.entries.empty()) << text;
    EXPECT_TRUE(mentions(workload.errors, formatted("input:2: \"{}\"", number)));
  }
  EXPECT_EQ(lines_of(read_bytes("m,n,k,calls,note\n16,64,128,512,\"4,096\"\n")),
            Lines{"16 64 128 1 f16 f16 tn *512"});
}

TEST(Table, ABadRowIsNamedByItsLineAndTheRestIsRead) {
  const std::map<std::string, std::string> messages = {
      {"1,2,40 96", "k is \"40 96\"; expected a whole number"},
      {"1,2", "k is missing"},
      {"NaN,2,3", "m is \"NaN\""},
      {"#DIV/0!,2,3", "m is \"#DIV/0!\""},
      {"-1,2,3", "m is \"-1\""},
      {"16.000,2,3", "m is \"16.000\", which may or may not"},
      {"1,14,336,3", "the row has 4 cells"},
      {"a,b,c", "m is \"a\""}};
  for (const auto& [row, message] : messages) {
    const Workload workload = read_bytes("m,n,k\n\n" + row + "\n8,8,8\n");
    EXPECT_TRUE(mentions(workload.errors, "input:3: " + message));
    EXPECT_EQ(workload.entries.size(), 1) << row;
  }
}

TEST(Table, WhatIsSkippedOrAmbiguousIsSaid) {
  EXPECT_TRUE(mentions(read_bytes("m,n,k,dtpye\n1,2,3,bf16\n").warnings, "ignored columns: \"dtpye\""));
  EXPECT_TRUE(mentions(read_bytes("m,n,k,N\n1,2,3,4\n").errors, "two columns"));
  EXPECT_TRUE(mentions(read_bytes("m,n,k\n1,\"2,3\n4,5,6\n").errors, "input:2: a quote opens here"));
  for (const char* text : {"", "m,n,k\n", "Nothing to see\n"}) {
    EXPECT_TRUE(mentions(read_bytes(text).errors, "no shapes found")) << text;
  }
}

TEST(Table, StopsAfterAHundredErrors) {
  std::string text = "m,n,k\n";
  for (int row = 0; row < 1000; ++row) text += "1,2,x\n";
  const Workload workload = read_bytes(text);
  EXPECT_EQ(workload.errors.size(), 101);
  EXPECT_TRUE(mentions(workload.errors, "the rest was not read"));
}

}  // namespace
}  // namespace tilehound::sources
