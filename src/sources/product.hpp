// A matrix product as a source states it, before it is known whether tilehound can run it.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "sources/sources.hpp"

namespace tilehound::sources {

// Exact as a double, and the sum of two does not overflow.
constexpr int64_t kMaxCalls = 1'000'000'000'000'000;

// Row-major. What the source leaves open is empty.
struct Product {
  std::optional<int64_t> m;
  int64_t n = 0;
  int64_t k = 0;
  int64_t batch = 1;
  std::string dtype;
  std::string out_dtype;
  std::string layout;
  std::string epilogue;  // "none" where the source says that there is none.
  int64_t calls = 1;
  std::string obstacle;  // Why it cannot run, where only the importer can tell.
  std::string b_dtype;   // These three are for FP8.
  std::string scales;
  std::string accumulate;
  std::string weights;           // The format of a packed B.
  int64_t groups = 0;            // 0 if it is not grouped. M then counts the rows of all groups.
  bool epilogue_placed = false;  // The importer has given --epilogue to those products that it is for.
  std::string planned_config;    // In a row that `plan` printed.
  Origin origin;
};

// How the matrices of D[m, n] = A[m, k] @ B[k, n] lie in memory.
struct Storage {
  bool a_k_major = true;
  bool b_k_major = true;
  bool d_row_major = true;
};

// A column-major D is the row-major product of the same operands, exchanged.
Product product_of(int64_t m, int64_t n, int64_t k, Storage storage);

// From the arguments of a BLAS call, which is column-major.
Product blas_product(int64_t m, int64_t n, int64_t k, bool transpose_a, bool transpose_b);

std::string epilogue_of(bool reads_c, bool bias);
// Such as "relu", after an epilogue that epilogue_of gave.
void add_step(Product& product, std::string_view step);

// tilehound's name for a type as cuBLAS, PyTorch or CUTLASS spell it, also for those that it cannot run, such
// as "e2m1". Nothing for any other word.
std::optional<std::string> known_dtype(std::string_view spelling);

// For a name that known_dtype gave.
bool is_fp8_name(std::string_view dtype);

// The types of the product's own A, B and D, as a library's record names them. One that is unknown, or a
// mixed pair other than FP8's, becomes the obstacle.
void set_recorded_types(Product& product, std::string_view a, std::string_view b, std::string_view out);
// After the types. `compute` is cuBLAS's compute type or math mode, by which a program asks for TF32.
void set_recorded_compute(Product& product, std::string_view compute);

// The properties that a user can state, as columns of a table or as name=value.
enum class Property {
  kOp,
  kShape,
  kM,
  kN,
  kK,
  kBatch,
  kDtype,
  kOutDtype,
  kLayout,
  kEpilogue,
  kCalls,
  kBDtype,
  kScales,
  kAccumulate,
  kWeights,
  kGroups
};

// Ignores case, spaces and punctuation, and knows other usual names, such as "Batch count".
std::optional<Property> property_named(std::string_view name);

struct Statement {
  Property property;
  std::string value;  // Empty leaves it open.
};

// Throws Cause::kBadInput.
Product stated_product(const std::vector<Statement>& statements);

// "16x4096x4096", "16 4096 4096 bf16 nn" or "gemm:m=16,n=4096,k=4096". Throws Cause::kBadInput.
Product typed_product(std::string_view text);

// Meant for typed_product, whether or not it is well formed.
bool looks_typed(std::string_view text);

}  // namespace tilehound::sources
