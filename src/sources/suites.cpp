// The built-in lists of shapes. Published figures refer to them by name, so their contents never change.
#include <span>

#include "sources/importers.hpp"
#include "sources/stated.hpp"
#include "sources/text.hpp"

namespace tilehound::sources {
namespace {

constexpr int64_t kGridSizes[] = {64, 128, 256, 512, 1024, 2048, 4096, 8192, 12288, 16384};

struct Weight {
  int64_t n;
  int64_t k;
};

// Layers of open language models.
constexpr int64_t kLlmTokens[] = {1, 8, 16, 32, 64, 128, 200, 512, 1000, 3000};
constexpr Weight kLlmWeights[] = {{6144, 4096},  {4096, 4096}, {28672, 4096}, {4096, 14336},
                                  {10240, 8192}, {8192, 8192}, {8192, 28672}, {5120, 2048},
                                  {2048, 768},   {2112, 7168}, {5120, 2880},  {2304, 768}};

// Llama 3.1 405B, split over eight GPUs.
constexpr int64_t kTrainingTokens = 8192;
constexpr Weight kTrainingWeights[] = {{2304, 16384}, {16384, 2048}, {13312, 16384}, {16384, 6656}};

struct Ragged {
  int64_t m;
  int64_t n;
  int64_t k;
  const char* layout;
};

// Drawn at random once. Rows are whole multiples of 16 bytes in the first list, and of any length in the
// second.
// clang-format off
constexpr Ragged kRaggedBf16[] = {
    {3, 8512, 6024, "tn"}, {2, 5952, 1800, "tn"}, {1314, 376, 280, "tn"}, {51, 5984, 256, "tn"},
    {11, 7048, 2944, "tn"}, {3668, 288, 280, "nn"}, {1, 9784, 4376, "tn"}, {741, 2264, 6016, "tn"},
    {153, 1064, 4200, "tn"}, {5826, 11800, 1424, "nn"}, {4431, 384, 3448, "nn"}, {2514, 416, 1008, "nn"},
    {7054, 2024, 13968, "nn"}, {1914, 4088, 896, "nn"}, {7067, 2016, 12528, "tn"}, {213, 288, 696, "tn"},
    {43, 520, 2472, "nn"}, {1169, 5416, 360, "nn"}, {102, 6400, 2200, "tn"}, {29, 5296, 1776, "tn"},
    {604, 14920, 2968, "tn"}, {362, 512, 648, "tn"}, {1113, 2384, 8976, "tn"}, {39, 1056, 8512, "tn"},
    {65, 776, 2464, "nn"}, {1, 6536, 7616, "nn"}, {106, 432, 6368, "tn"}, {48, 320, 9344, "nn"},
    {155, 12536, 1408, "tn"}, {43, 256, 2384, "nn"}, {20, 3056, 7128, "nn"}, {5, 2864, 9000, "nn"},
    {1418, 7488, 728, "nn"}, {1, 9272, 1664, "tn"}, {9, 400, 3384, "tn"}, {14, 504, 728, "tn"},
    {394, 3728, 864, "nn"}, {18, 1808, 280, "tn"}, {22, 6888, 744, "tn"}, {3614, 2104, 600, "nn"},
    {50, 14456, 648, "tn"}, {3, 5000, 496, "nn"}, {100, 1488, 7992, "nn"}, {1428, 2160, 640, "nn"},
    {1, 4168, 7096, "nn"}, {312, 320, 880, "tn"}, {2897, 904, 8912, "tn"}, {4233, 872, 488, "nn"},
    {9, 264, 9688, "tn"}, {216, 624, 10616, "tn"}, {4, 9256, 14352, "nn"}, {290, 296, 584, "tn"},
    {6, 4152, 1528, "tn"}, {88, 12376, 1280, "nn"}, {94, 976, 9408, "tn"}, {1, 584, 992, "nn"},
    {1244, 1040, 616, "nn"}, {2, 1224, 2464, "nn"}, {129, 6128, 2312, "tn"}, {739, 360, 512, "nn"},
    {544, 3816, 920, "nt"}, {5112, 944, 208, "nt"}, {720, 5608, 940, "nt"}, {7648, 6024, 64, "nt"},
    {1816, 368, 37, "nt"}, {328, 5584, 2687, "nt"}, {4880, 856, 1002, "nt"}, {4136, 976, 778, "nt"},
    {560, 336, 137, "nt"}, {6096, 1904, 5869, "nt"}, {1304, 680, 2670, "nt"}, {4872, 264, 1373, "nt"},
    {352, 384, 4672, "nt"}, {288, 600, 8412, "nt"}, {1144, 384, 77, "nt"},
};
constexpr Ragged kRaggedF16[] = {
    {67, 1166, 30, "tt"}, {1664, 372, 1780, "nt"}, {970, 101, 55, "nt"}, {21, 18, 4528, "nt"},
    {1056, 104, 157, "tt"}, {24, 3056, 4211, "tt"}, {32, 57, 569, "tt"}, {731, 74, 369, "nt"},
    {52, 131, 1797, "tn"}, {4549, 216, 691, "nt"}, {3570, 156, 97, "nt"}, {49, 1539, 456, "nt"},
    {68, 30, 549, "tn"}, {68, 19, 67, "tn"}, {78, 2355, 1072, "tn"}, {629, 88, 1534, "tt"},
    {244, 2244, 30, "nt"}, {26, 3746, 45, "nn"}, {4588, 1813, 104, "tn"}, {958, 1953, 520, "nn"},
    {2733, 38, 3006, "tn"}, {1429, 1807, 588, "nn"}, {46, 198, 41, "nn"}, {71, 24, 4060, "tt"},
    {385, 368, 2147, "tt"},
};
// clang-format on

void add_grid(Collector& collector) {
  for (const int64_t m : kGridSizes) {
    for (const int64_t n : kGridSizes) {
      for (const int64_t k : kGridSizes) collector.add({.m = m, .n = n, .k = k});
    }
  }
}

// A Latin square: any two dimensions take each pair of sizes once.
void add_grid_sample(Collector& collector) {
  constexpr size_t kCount = std::size(kGridSizes);
  for (size_t i = 0; i < kCount; ++i) {
    for (size_t j = 0; j < kCount; ++j) {
      collector.add({.m = kGridSizes[i], .n = kGridSizes[j], .k = kGridSizes[(3 * i + 7 * j + 1) % kCount]});
    }
  }
}

void add_llm(Collector& collector) {
  for (const int64_t m : kLlmTokens) {
    for (const auto [n, k] : kLlmWeights)
      collector.add({.m = m, .n = n, .k = k, .dtype = "bf16", .layout = "tn"});
  }
}

void add_training(Collector& collector) {
  for (const auto [n, k] : kTrainingWeights) {
    collector.add({.m = kTrainingTokens, .n = n, .k = k, .dtype = "bf16", .layout = "tn"});
    if (collector.options().training) continue;  // The collector has added the gradients.
    collector.add({.m = kTrainingTokens, .n = k, .k = n, .dtype = "bf16", .layout = "nn"});
    collector.add({.m = n, .n = k, .k = kTrainingTokens, .dtype = "bf16", .layout = "nt"});
  }
}

void add_ragged(Collector& collector) {
  const auto add_all = [&](std::span<const Ragged> shapes, const char* dtype) {
    for (const auto [m, n, k, layout] : shapes)
      collector.add({.m = m, .n = n, .k = k, .dtype = dtype, .layout = layout});
  };
  add_all(kRaggedBf16, "bf16");
  add_all(kRaggedF16, "f16");
}

}  // namespace

void read_suite(std::string_view name, Collector& collector) {
  if (name == "grid") return add_grid(collector);
  if (name == "grid-sample") return add_grid_sample(collector);
  if (name == "llm") return add_llm(collector);
  if (name == "training") return add_training(collector);
  if (name == "ragged") return add_ragged(collector);
  std::string names = "grid, grid-sample, llm, training, ragged";
  for (const Operation* operation : operations()) {
    for (const Suite& suite : operation->suites) {
      if (suite.name == name) return read_stated_suite(suite, collector);
      names += formatted(", {}", suite.name);
    }
  }
  fail(Cause::kBadInput, "there is no suite {}; expected {}", in_quotes(name), names);
}

}  // namespace tilehound::sources
