// Logs, traces and problem lists, and the encodings in which files arrive.
#include <zlib.h>

#include <random>

#include "reading.hpp"

namespace tilehound::sources {
namespace {

// The logs, the trace and the tables in data/ all describe this run.
const Lines kRun = {"24 96 64 1 bf16 bf16 tn bias *2", "40 32 48 4 f16 f16 nn *1",
                    "96 64 24 1 bf16 bf16 nt *1", "30 13 7 1 f32 f32 nn *1"};

const Lines kFixtures = {"shapes.csv",       "shapes.txt",          "cublaslt.log", "cublas.log",
                         "tunableop.csv",    "trace.json",          "cutlass.json", "config.json",
                         "fused-trace.json", "attention-trace.json"};

std::string gzipped(const std::string& bytes) {
  const TempFolder folder;
  gzFile file = gzopen((folder / "out").c_str(), "wb1");
  gzwrite(file, bytes.data(), static_cast<unsigned>(bytes.size()));
  gzclose(file);
  return read_file(folder / "out");
}

std::string as_utf16(const std::string& ascii, bool big_endian) {
  std::string bytes;
  for (const char c : ascii) bytes += big_endian ? std::string{'\0', c} : std::string{c, '\0'};
  return bytes;
}

// One operator of a trace, with its inputs' types, sizes, strides and values.
Workload read_event(const char* name, const char* types, const char* sizes, const char* strides,
                    const char* values) {
  return read_bytes(
      formatted(R"([{{"ph": "X", "cat": "cpu_op", "name": "aten::{}", "args": {{"Input type": [{}],
      "Input Dims": [{}], "Input Strides": [{}], "Concrete Inputs": [{}]}}}}])",
                name, types, sizes, strides, values));
}

TEST(Records, EachFormatGivesTheRunAsFarAsItRecordsIt) {
  for (const char* name : {"shapes.csv", "shapes.txt", "cublaslt.log", "trace.json"}) {
    EXPECT_EQ(lines_of(read_bytes(fixture(name))), kRun) << name;
  }
  const Workload cublas = read_bytes(fixture("cublas.log"));
  EXPECT_EQ(lines_of(cublas), Lines(kRun.begin() + 1, kRun.end()));
  EXPECT_TRUE(mentions(cublas.warnings, "fused bias"));

  const Workload tunable = read_bytes(fixture("tunableop.csv"));
  EXPECT_EQ(join(lines_of(tunable), "\n"), replaced(join(kRun, "\n"), "*2", "*1"));
  EXPECT_TRUE(mentions(tunable.warnings, "no call counts"));
}

TEST(Records, EveryEncodingReadsTheSame) {
  for (const std::string& name : kFixtures) {
    const std::string text = fixture(name);
    const std::string windows = replaced(text, "\n", "\r\n");
    const Lines variants = {"\xef\xbb\xbf" + windows,
                            replaced(text, "\n", "\r"),
                            "\xff\xfe" + as_utf16(windows, false),
                            "\xfe\xff" + as_utf16(text, true),
                            gzipped(text),
                            gzipped(text.substr(0, 50)) + gzipped(text.substr(50)),
                            gzipped("\xfe\xff" + as_utf16(text, true))};
    for (size_t at = 0; at < variants.size(); ++at) {
      EXPECT_EQ(lines_of(read_bytes(variants[at])), lines_of(read_bytes(text))) << name << ", variant " << at;
    }
  }
}

TEST(Records, AnyOtherEncodingIsRefusedWithItsLine) {
  EXPECT_TRUE(mentions(read_bytes("m,n,k,note\n1,2,3,caf\xe9s\n").errors, "not text in UTF-8: line 2"));
  EXPECT_TRUE(mentions(read_bytes("\xff\xfe" + as_utf16("1x2x3\n4x5x67", false).substr(0, 23)).errors,
                       "not text in UTF-16: line 2"));
  // Far into a file, and as the last byte of one of its blocks.
  for (const size_t before : {(1 << 19) - 1, 1 << 19}) {
    const std::string text = "1x2x3\n#" + std::string(before - 7, '.') + "\xe9s\n";
    EXPECT_TRUE(mentions(read_bytes(text).errors, R"(not text in UTF-8: line 2 has "\xe9s)"));
  }
  EXPECT_TRUE(mentions(read_bytes(as_utf16("1x2x3\n", false)).errors, "byte-order mark"));
}

TEST(Records, ACharacterMaySpanTwoBlocksOfAFile) {
  for (const char* shift : {"", " ", "  "}) {
    std::string text = shift + std::string("# ");
    for (int count = 0; count < 100'000; ++count) text += "\u20ac";
    EXPECT_EQ(lines_of(read_bytes(text + "\n1\u00d72\u00d73")), Lines{"1 2 3 1 f16 f16 tn *1"});
  }
}

TEST(Records, DamagedAndBinaryFilesAreNamedAsSuch) {
  const std::string packed = gzipped(fixture("cublaslt.log"));
  EXPECT_TRUE(mentions(read_bytes(packed.substr(0, packed.size() - 20)).errors, "gzip data ends early"));
  EXPECT_TRUE(mentions(read_bytes(packed.substr(0, 10) + std::string(99, '\xff')).errors, "damaged"));
  EXPECT_TRUE(mentions(read_bytes("PK\x03\x04 sheet").errors, "save the sheet as CSV"));
  EXPECT_TRUE(mentions(read_bytes("%PDF-1.7\n%\xe2\xe3").errors, "it is a PDF"));
  EXPECT_TRUE(mentions(read_bytes(std::string(64, '\0')).errors, "not text"));
}

TEST(Records, NoCallIsLostBetweenBlocksOfALongFile) {
  const std::string trace = fixture("trace.json");
  const size_t first = trace.find("{\"ph\"");
  const std::string events = trace.substr(first, trace.rfind("\n]") - first);
  const std::string log = replaced(fixture("cublaslt.log"), "\n", "\r\n");
  std::string long_trace =
      R"({"deviceProperties": [], "note": ")" + std::string(3 << 20, 'a') + R"(", "traceEvents": [)";
  std::string long_log = std::string(3 << 20, '.');
  for (int copy = 0; copy < 1000; ++copy) {
    long_trace += events + ",";
    long_log += log;
  }
  const std::string expected = replaced(replaced(join(kRun, "\n"), "*1", "*1000"), "*2", "*2000");
  EXPECT_EQ(join(lines_of(read_bytes(long_trace + "{}]}")), "\n"), expected);
  EXPECT_EQ(join(lines_of(read_bytes(long_log)), "\n"), expected);
}

TEST(Records, AFileCutAnywhereGivesOnlyWholeCalls) {
  for (const char* name : {"cublaslt.log", "cublas.log", "trace.json"}) {
    const std::string text = fixture(name);
    for (size_t size = text.size() * 2 / 3; size < text.size(); size += 7) {
      const Workload workload = read_bytes(text.substr(0, size));
      // A trace that stops between an autocast wrapper and its call leaves the wrapper's f32 product.
      for (const Entry& entry : workload.entries) {
        const std::string line = line_of(entry.problem->fields(), entry.calls);
        ASSERT_TRUE(line == "40 32 48 4 f32 f32 nn *1" || mentions(kRun, line))
            << name << " at " << size << ": " << line;
      }
      ASSERT_EQ(workload.errors, Lines{}) << name << " at " << size;
    }
    const Lines warnings = read_bytes(text.substr(0, text.size() - 100)).warnings;
    EXPECT_TRUE(
        mentions(warnings, name == std::string("trace.json") ? "ends early" : "incomplete calls skipped: 1"));
  }
}

TEST(CublasLtLog, BetaOrderAndEpilogueAreRead) {
  const auto first = [](std::string_view from, std::string_view to) {
    return lines_of(read_bytes(replaced(fixture("cublaslt.log"), from, to)));
  };
  EXPECT_EQ(first("beta=0", "beta=0.5")[0], "24 96 64 1 bf16 bf16 tn beta+bias *2");
  EXPECT_EQ(first("EPILOGUE_BIAS", "EPILOGUE_GELU_BIAS")[0], "24 96 64 1 bf16 bf16 tn bias+gelu_tanh *2");
  EXPECT_EQ(first("EPILOGUE_BIAS", "EPILOGUE_RELU")[0], "24 96 64 1 bf16 bf16 tn relu *2");
  EXPECT_TRUE(mentions(first("EPILOGUE_BIAS", "EPILOGUE_GELU_AUX"), "!24 96 64 1 bf16 bf16 tn gelu_aux *2"));
  // Row-major throughout, the batched call is D[32, 40] = A[32, 48] @ B[48, 40].
  EXPECT_EQ(first(" ld=", " order=ORDER_ROW ld=")[0], "32 40 48 4 f16 f16 nn *1");
  EXPECT_TRUE(mentions(first("[Trace]", "[Api]"), "CUBLASLT_LOG_LEVEL=2"));
}

TEST(CublasLtLog, Fp8HasItsScalesAndItsOperandsExchanged) {
  const auto with = [](const char* attributes) {
    const std::string log =
        replaced(replaced(fixture("cublaslt.log"), "Adesc=[type=R_16BF", "Adesc=[type=R_8F_E4M3"),
                 "Bdesc=[type=R_16BF", "Bdesc=[type=R_8F_E5M2");
    return lines_of(read_bytes(replaced(log, "epilogue=EPILOGUE_BIAS", attributes)));
  };
  EXPECT_EQ(with("fastAccumulationFlag=1")[0], "24 96 64 1 e5m2 bf16 tn e4m3 tensor fast *2");
  EXPECT_EQ(with("aScaleMode=OUTER_VEC_32F bScaleMode=OUTER_VEC_32F")[0],
            "24 96 64 1 e5m2 bf16 tn e4m3 row *2");
  EXPECT_EQ(with("aScaleMode=BLK128x128_32F bScaleMode=VEC128_32F")[0],
            "24 96 64 1 e5m2 bf16 tn e4m3 block *2");
  EXPECT_TRUE(mentions(with("aScaleMode=VEC128_32F bScaleMode=VEC128_32F"), "!24 96 64 1 e5m2"));
}

TEST(CublasLtLog, OnlyF32InputsBecomeTf32AndOnlyIfTheCallAsks) {
  Lines expected = kRun;
  expected.back() = "30 13 7 1 tf32 f32 nn *1";
  EXPECT_EQ(lines_of(read_bytes(replaced(fixture("cublaslt.log"), "COMPUTE_32F", "COMPUTE_32F_FAST_TF32"))),
            expected);
}

TEST(CublasLtLog, CallsAreNotCountedAgainFromACublasLogInTheSameFile) {
  EXPECT_EQ(lines_of(read_bytes(fixture("cublas.log") + fixture("cublaslt.log"))), kRun);
}

TEST(Records, LogsOfTwoRunsInOneFileGiveTheShapesOfBoth) {
  const std::string first = replaced(fixture("cublas.log"), "k: type=int; val=48", "k: type=int; val=56");
  const std::string second = fixture("cublaslt.log");
  Lines expected = kRun;
  expected.emplace_back("40 32 56 4 f16 f16 nn *1");
  for (const std::string& gap : {std::string(), std::string(3 << 20, '.') + "\n"}) {
    EXPECT_EQ(lines_of(read_bytes(first + gap + second)), expected);
    EXPECT_EQ(lines_of(read_bytes(second + gap + first)), expected);
  }
}

TEST(Records, NoPartOfAJoinedFileIsLostWithoutAWord) {
  const std::string trace = fixture("trace.json");
  const std::string list = R"([{"m": 1, "n": 2, "k": 3}])";
  EXPECT_TRUE(mentions(lines_of(read_bytes(trace + trace)), "24 96 64 1 bf16 bf16 tn bias *4"));
  for (const std::string& text : {list + trace, trace + list})
    EXPECT_EQ(read_bytes(text).entries.size(), kRun.size() + 1);
  for (const char* name : {"shapes.csv", "tunableop.csv", "trace.json"}) {
    EXPECT_TRUE(mentions(read_bytes(fixture("cublas.log") + fixture(name)).warnings, "a file of their own"))
        << name;
  }
}

TEST(CublasLog, TheHandlesMathModeMakesF32InputsTf32) {
  const std::string log =
      replaced(fixture("cublas.log"), "seconds\n",
               "seconds\ni!Process=7; Thread=8; GPU=0; MathMode=CUBLAS_TF32_TENSOR_OP_MATH\n");
  EXPECT_EQ(lines_of(read_bytes(log)), (Lines{kRun[1], kRun[2], "30 13 7 1 tf32 f32 nn *1"}));
}

TEST(TunableOp, Tf32IsRead) {
  EXPECT_EQ(lines_of(read_bytes("GemmTunableOp_tf32_NN,nn_13_30_7\n")), Lines{"30 13 7 1 tf32 f32 nn *1"});
}

TEST(CublasLog, ArraysOfPointersAreUnsupported) {
  const Workload workload = read_bytes(replaced(fixture("cublas.log"), "StridedBatched", "Batched"));
  EXPECT_TRUE(mentions(lines_of(workload), "!40 32 48 4 f16"));
}

TEST(TunableOp, ScaledProductsAreReadAndBadRowsAreNamed) {
  const Workload workload = read_bytes(
      "ScaledGemmTunableOp_Float8_e4m3fn_Float8_e4m3fn_BFloat16_TN;tn_64_32_16_ld_16_16_64_rw_1_bias_None\n"
      "GemmTunableOp_Half_TN;tn_64_32\nGemm Half;tn_8_8_8\n");
  EXPECT_TRUE(mentions(workload.errors, "input:3: the operator is"));
  EXPECT_EQ(lines_of(workload)[0], "32 64 16 1 e4m3 bf16 tn row *1");
  EXPECT_TRUE(mentions(workload.errors, "input:2: the parameters are \"tn_64_32\""));
}

TEST(Trace, CTellsABiasFromBeta) {
  const auto addmm = [](const std::string& c, const std::string& beta) {
    return lines_of(read_event("addmm", R"("c10::Half", "c10::Half", "c10::Half", "Scalar", "Scalar")",
                               (c + ", [2, 5], [5, 3], [], []").c_str(), "[], [5, 1], [3, 1], [], []",
                               (R"("", "", "", ")" + beta + R"(", "1")").c_str()));
  };
  EXPECT_EQ(addmm("[3]", "1"), Lines{"2 3 5 1 f16 f16 nn bias *1"});
  EXPECT_EQ(addmm("[2, 3]", "1"), Lines{"2 3 5 1 f16 f16 nn beta *1"});
  EXPECT_EQ(addmm("[3]", "0.5"), Lines{"2 3 5 1 f16 f16 nn beta *1"});
  EXPECT_EQ(addmm("[2, 3]", "0"), Lines{"2 3 5 1 f16 f16 nn *1"});
}

TEST(Trace, ASingleRowIsRowMajorWhateverItsStride) {
  EXPECT_EQ(lines_of(read_event("mm", R"("c10::Half", "c10::Half", "Scalar")", "[1, 5], [5, 3], []",
                                "[1, 1], [1, 5], []", R"("", "", "6")")),
            Lines{"1 3 5 1 f16 f32 tn *1"});
}

// The events are from PyTorch 2.11 on a GPU.
TEST(Trace, ScaledGroupedAndActivatedProductsAreRead) {
  EXPECT_EQ(lines_of(read_bytes(fixture("fused-trace.json"))),
            (Lines{"64 256 512 1 e5m2 f16 tn bias e4m3 tensor fast *1", "64 256 512 1 e4m3 bf16 tn row *2",
                   "64 256 512 1 e4m3 bf16 tn block *1", "64 256 512 1 bf16 bf16 tn 2 *1",
                   "64 256 512 1 e4m3 bf16 tn row 2 *1", "64 256 512 1 bf16 bf16 tn bias+gelu_tanh *1",
                   "!64 256 512 1 e4m3 e4m3 tn *1", "!512 256 64 1 bf16 bf16 nt *1"}));
}

// An f32 product of `id` rows, which runs on the host from 100 * id to 100 * id + 50 microseconds.
std::string f32_event(int id) {
  return formatted(
      R"({{"ph": "X", "cat": "cpu_op", "name": "aten::mm", "pid": 1, "tid": 1, "ts": {0}00, "dur": 50,
      "args": {{"External id": {0}, "Input type": ["float", "float"], "Input Dims": [[{0}, 8], [8, 4]],
      "Input Strides": [[8, 1], [4, 1]]}}}},)",
      id);
}

std::string kernel_event(const char* name, int external_id, int correlation) {
  return formatted(R"({{"ph": "X", "cat": "kernel", "name": "{}", "pid": 0, "tid": 7, "ts": 900, "dur": 5,
      "args": {{"External id": {}, "correlation": {}}}}},)",
                   name, external_id, correlation);
}

std::string launch_event(int start_us, int correlation) {
  return formatted(R"({{"ph": "X", "cat": "cuda_runtime", "name": "cudaLaunchKernel", "pid": 1, "tid": 1,
      "ts": {}, "dur": 5, "args": {{"correlation": {}}}}},)",
                   start_us, correlation);
}

TEST(Trace, AnF32ProductIsTf32IfItsKernelWas) {
  const Lines expected = {"2 4 8 1 tf32 f32 nn *1", "3 4 8 1 f32 f32 nn *1"};
  const std::string products = "[" + f32_event(2) + f32_event(3);
  for (const char* name :
       {"void cutlass::Kernel2<cutlass_80_tensorop_s1688gemm_64x64_32x6_nn_align4>(Params)",
        "sm90_xmma_gemm_f32f32_tf32f32_f32_nn_n", "nvjet_sss_tf32_128x256_TNT"}) {
    const Workload by_id = read_bytes(products + kernel_event(name, 2, 71) +
                                      kernel_event("ampere_sgemm_32x32_nn", 3, 72) + "{}]");
    EXPECT_EQ(lines_of(by_id), expected) << name;
    EXPECT_EQ(by_id.warnings, Lines{});
    // Some versions of PyTorch repeat the correlation as the external id. The last kernel is a convolution's.
    const Workload by_launch = read_bytes(products + kernel_event(name, 3, 3) + launch_event(210, 3) +
                                          kernel_event("ampere_sgemm_32x32_nn", 4, 4) + launch_event(310, 4) +
                                          kernel_event(name, 5, 5) + launch_event(370, 5) + "{}]");
    EXPECT_EQ(lines_of(by_launch), expected) << name;
  }
}

TEST(Trace, WithoutKernelsItCannotTellTf32AndTheOptionDoes) {
  const std::string trace = "[" + f32_event(2) + "{}]";
  EXPECT_TRUE(mentions(read_bytes(trace).warnings, "--dtype tf32"));
  EXPECT_EQ(lines_of(read_bytes(trace, {.dtype = "tf32"})), Lines{"2 4 8 1 tf32 f32 nn *1"});
}

TEST(Trace, AProductThatLaunchedNothingRanOnTheCpuAndIsLeftOut) {
  const Workload workload = read_bytes("[" + f32_event(2) + f32_event(3) + launch_event(310, 4) +
                                       kernel_event("ampere_sgemm_32x32_nn", 3, 4) + "{}]");
  EXPECT_EQ(lines_of(workload), Lines{"3 4 8 1 f32 f32 nn *1"});
  EXPECT_TRUE(mentions(workload.warnings, "on the CPU"));
}

// PyTorch 2.13 wrote the events: one call with grouped heads, two causal ones, and one with a mask.
TEST(Trace, AttentionIsCountedOnceForEachCall) {
  EXPECT_EQ(lines_of(read_bytes(fixture("attention-trace.json"))),
            (Lines{"2 8 2 24 40 64 bf16 equal *1", "2 8 8 24 24 64 bf16 causal equal *2",
                   "!2 8 8 24 24 64 bf16 *1"}));
}

TEST(Trace, EachGpuAttentionOperatorHasItsOwnArguments) {
  const auto call = [](const char* name, const char* values) {
    return lines_of(
        read_event(name, R"("c10::Half")", "[1, 4, 9, 64], [1, 4, 50, 64], [1, 4, 50, 64]", "", values));
  };
  EXPECT_EQ(call("_scaled_dot_product_flash_attention", R"("", "", "", "0.", "True", "False")"),
            Lines{"1 4 4 9 50 64 f16 causal bottom_right equal *1"});
  for (const char* name :
       {"_scaled_dot_product_efficient_attention", "_scaled_dot_product_cudnn_attention"}) {
    EXPECT_EQ(call(name, R"("", "", "", "", "False", "0.", "True")"),
              Lines{"1 4 4 9 50 64 f16 causal equal *1"});
    EXPECT_EQ(call(name, R"("", "", "", "", "True", "0.1", "False")"), Lines{"!1 4 4 9 50 64 f16 *1"});
  }
}

TEST(Trace, SaysWhatItLacks) {
  EXPECT_TRUE(
      mentions(read_bytes(replaced(fixture("trace.json"), "Input Dims", "x")).errors, "record_shapes=True"));
  EXPECT_TRUE(
      mentions(read_bytes(replaced(fixture("trace.json"), "Input Strides", "x")).warnings, "no strides"));
}

TEST(Cutlass, AColumnMajorOutputExchangesTheOperands) {
  EXPECT_EQ(lines_of(read_bytes(fixture("cutlass.json"))),
            (Lines{"24 96 64 1 bf16 f32 tn *1", "40 32 48 4 f16 f16 nn beta *1",
                   "64 32 16 1 e4m3 bf16 tn tensor *1"}));
}

TEST(Cutlass, CommentsAndFencesAroundTheListAreSkipped) {
  const std::string list = fixture("cutlass.json");
  EXPECT_EQ(lines_of(read_bytes("```json\n// Decoding\n" + list + "```\n")), lines_of(read_bytes(list)));
}

TEST(Cutlass, ABadEntryIsNamedAndTheRestIsRead) {
  for (const char* layout : {R"("layout": "tn",)", "", R"("layout" "tnn",)"}) {
    const Workload workload = read_bytes(replaced(fixture("cutlass.json"), R"("layout": "tnn",)", layout));
    EXPECT_TRUE(mentions(workload.errors, "input:2: "));
    EXPECT_TRUE(mentions(workload.errors, "layout"));
    EXPECT_EQ(workload.entries.size(), 2);
  }
}

TEST(Limits, DeepOrEndlessJsonIsRefused) {
  EXPECT_TRUE(
      mentions(read_bytes("{\"m\": " + std::string(100'000, '[') + "}").errors, "nested over 64 deep"));
  EXPECT_TRUE(mentions(read_bytes("{\"m\": \"" + std::string(9 << 20, 'a')).errors, "over 8 MiB"));
}

void mutate(std::string& text, std::mt19937& random) {
  static const Lines kPieces = {"\"",
                                "{",
                                "}",
                                "[",
                                "]",
                                ",",
                                "\n",
                                "0",
                                "-1",
                                "x",
                                "=",
                                "_",
                                " ",
                                "\xff",
                                "null",
                                "1e999",
                                "9223372036854775807"};
  const size_t at = random() % (text.size() + 1);
  const size_t length = random() % 12;
  switch (random() % 4) {
    case 0:
      text.erase(at, length);
      break;
    case 1:
      text.insert(at, kPieces[random() % kPieces.size()]);
      break;
    case 2:
      text.replace(at, 1, 1, static_cast<char>(random()));
      break;
    default:
      text.insert(at, text.substr(random() % (text.size() + 1), 10 * length));
  }
}

TEST(Mutation, AnyDamageGivesValidProblemsOrAMessage) {
  std::mt19937 random(7);
  for (const std::string& name : kFixtures) {
    const std::string original = fixture(name);
    for (int round = 0; round < 200; ++round) {
      std::string text = original;
      for (int count = 0; count <= round % 4; ++count) mutate(text, random);
      const Workload workload = read_bytes(text, {.tokens = {8}, .training = round % 2 == 0});
      ASSERT_FALSE(lines_of(workload).empty()) << text;
      for (const Entry& entry : workload.entries) {
        ASSERT_GT(entry.calls, 0) << text;
        ASSERT_EQ(parse_problem(entry.problem->text())->text(), entry.problem->text()) << text;
      }
    }
  }
}

}  // namespace
}  // namespace tilehound::sources
