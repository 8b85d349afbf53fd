#include "ops/operation.hpp"

#include "base/error.hpp"
#include "vendor/cudnn.hpp"

namespace tilehound {
namespace {

constexpr Operation kGemmOperation{
    .title = "GEMM",
    .legend = "Shapes are M×N×K.",
    .baselines =
        "the fastest of cuBLAS (cublas), cuBLASLt's first choice (lt_heuristic) and the best that cuBLASLt "
        "offers (lt_tuned). A program usually gets one of the first two."};

constexpr Operation kAttentionOperation{
    .title = "attention",
    .legend =
        "Attention has a batch b, heads h (of queries / of keys), queries q, keys kv and a head size d.",
    .baselines = "the fastest engine that cuDNN offers for its fused attention (cudnn)."};

std::string cudnn_version_if_any() {
  try {
    return vendor::cudnn_version();
  } catch (const Error& error) {
    if (error.cause() != Cause::kUnavailable) throw;
    return "";
  }
}

}  // namespace

const Operation& operation_of(const Problem& problem) {
  return problem.text().starts_with("attention:") ? kAttentionOperation : kGemmOperation;
}

Versions versions_for(const Problem& problem, Versions versions) {
  if (&operation_of(problem) == &kAttentionOperation) {
    static const std::string cudnn = cudnn_version_if_any();
    versions.vendor = cudnn;
  }
  return versions;
}

}  // namespace tilehound
