#include "ops/gemm/space.hpp"

#include <algorithm>
#include <tuple>

#include "base/error.hpp"
#include "ops/gemm/model.hpp"
#include "ops/gemm/traits.hpp"

namespace tilehound::gemm {
namespace {

constexpr size_t kShortList = 32;

std::array<const Model*, 4> builtin_models() {
  return {&hopper_model(), &portable_model(), &simt_model(), &packed_model()};
}

const Model* model_of(const Family& family) {
  for (const Model* model : builtin_models()) {
    if (&model->family() == &family) return model;
  }
  return nullptr;
}

// The part of the GPU that the query's SM limit leaves to it.
gpu::Device allowed_part(const Query& query) {
  gpu::Device part = query.device;
  const int sms = query.constraints.sms;
  if (sms == 0 || sms >= part.sms) return part;
  part.sustained_flops *= static_cast<double>(sms) / part.sms;
  part.sms = sms;
  for (int size = 1; size < std::ssize(part.clusters); ++size)
    part.clusters.at(size) = std::min(part.clusters.at(size), sms / size);
  return part;
}

Query moved_to(const gpu::Device& device, const Query& query) {
  return {query.shape, query.alignment, device, query.mode, query.scratch, query.constraints};
}

const char* family_violation(const Query& query, const Family& family) {
  const Model* model = model_of(family);
  if (query.shape.kind.is_packed() && model != nullptr && model != &packed_model())
    return "it takes no packed weight";
  return violation(query.constraints, family.name, query.shape, query.device);
}

// "Dtype::kBf16" from "bf16".
template <class Enum>
std::string enumerator(std::string_view type, Enum value) {
  const std::string_view name = to_string(value);
  return formatted("{}::k{:c}{}", type, name.front() - 'a' + 'A', name.substr(1));
}

}  // namespace

std::vector<Candidate> rank(const Query& asked, size_t count) {
  const gpu::Device part = allowed_part(asked);
  const Query query = moved_to(part, asked);
  std::vector<Candidate> candidates;
  for (const Model* model : builtin_models()) {
    if (!runs_on(model->family(), query.device.compute) ||
        family_violation(query, model->family()) != nullptr)
      continue;
    // Where another family fills a short list, the portable one's best would hardly ever be on it.
    if (model == &portable_model() && count <= kShortList && candidates.size() >= count) continue;
    std::ranges::move(model->propose(query, count), std::back_inserter(candidates));
  }
  if (query.constraints.any()) {  // A model's last resort may break them.
    std::erase_if(candidates,
                  [&](const Candidate& each) { return cannot_run(asked, each.config) != nullptr; });
  } else if (candidates.empty() && count > 0) {
    if (query.device.compute >= 80) {
      fail(Cause::kUnavailable, "no kernel takes this {} product on {}{}", to_string(query.shape.kind.in),
           query.device.name,
           query.shape.kind.is_packed() && query.device.compute != 90
               ? "; packed weights need compute capability 9.0"
           : is_fp8(query.shape.kind.in)
               ? "; FP8 needs compute capability 9.0, and A and B aligned to 16 bytes"
               : "");
    }
    fail(Cause::kUnavailable, "{} has compute capability {}.{}; tilehound needs 8.0 or later",
         query.device.name, query.device.compute / 10, query.device.compute % 10);
  }
  std::ranges::stable_sort(candidates, {}, &Candidate::predicted_us);
  candidates.resize(std::min(count, candidates.size()));
  return candidates;
}

std::vector<Candidate> neighbours(const Query& asked, const Config& config) {
  const gpu::Device part = allowed_part(asked);
  const Query query = moved_to(part, asked);
  std::vector<Candidate> candidates;
  const Model* model = model_of(*config.family);
  if (model == nullptr || family_violation(query, *config.family) != nullptr) return candidates;
  for (Config& next : model->neighbours(query, config)) {
    if (next == config || !has_declared_values(next) || model->cannot_run(query, next) != nullptr) continue;
    if (std::ranges::find(candidates, next, &Candidate::config) != candidates.end()) continue;
    const double us = model->predict_us(query, next);
    candidates.push_back({std::move(next), us});
  }
  return candidates;
}

double predict_us(const Query& asked, const Config& config) {
  const gpu::Device part = allowed_part(asked);
  const Model* model = model_of(*config.family);
  return model == nullptr ? 0 : model->predict_us(moved_to(part, asked), config);
}

const char* cannot_run(const Query& query, const Config& config) {
  if (const char* reason = family_violation(query, *config.family)) return reason;
  const Model* model = model_of(*config.family);
  return model == nullptr ? nullptr : model->cannot_run(query, config);
}

Profile profile(const Query& asked, const Config& config) {
  constexpr size_t kUsualTraits = 64;
  const Model* model = model_of(*config.family);
  if (model == nullptr) return {};
  const gpu::Device part = allowed_part(asked);
  const Query query = moved_to(part, asked);
  Profile found{.predicted_us = model->predict_us(query, config)};
  found.traits.reserve(kUsualTraits);
  add_common_traits(query, config, found);
  model->add_traits(query, config, found);
  return found;
}

Config general_config(const GemmKind& kind, const gpu::Device& device) {
  if (kind.is_packed()) return packed_general_config();
  if (size_of(kind.in) == 4) return simt_general_config();
  if (!is_fp8(kind.in)) return portable_general_config(kind, device);
  if (kind.scaling == Scaling::kDynamic)
    return parse_config("hopper:tile_m=8,swap=1");  // It needs no scratch.
  // TMA is FP8's only loader. Swapped, a direct store takes any D.
  return parse_config("hopper:tile_m=64,tile_n=128,swap=1");
}

// Names only the later fields that are set, so that a plain kind reads as one.
std::string kind_source(const GemmKind& kind) {
  std::string fields =
      formatted(".in = {}, .out = {}, .a_k_major = {}, .b_k_major = {}, .bias = {}, .reads_c = {}",
                enumerator("Dtype", kind.in), enumerator("Dtype", kind.out), kind.a_k_major, kind.b_k_major,
                kind.bias, kind.reads_c);
  if (is_fp8(kind.in)) {
    fields += formatted(", .scaling = {}, .fast_sums = {}, .mixed_fp8 = {}",
                        enumerator("Scaling", kind.scaling), kind.fast_sums, kind.mixed_fp8);
  }
  if (kind.grouped) fields += ", .grouped = true";
  if (!kind.formula.empty()) fields += formatted(", .formula = {}", formula_source(kind.formula));
  if (kind.is_packed())
    fields += formatted(", .format = packed::Format{{{}}}", static_cast<int>(kind.format));
  return formatted("  static constexpr GemmKind kind{{{}}};\n", fields);
}

jit::Program program(const GemmKind& kind, const Config& config, const gpu::Device& device) {
  const std::string constants =
      kind_source(kind) + formatted("  static constexpr int compute = {};\n", device.compute);
  jit::Program program = instantiate(config, "gemm/launch.h", constants, gpu::architecture(device));
  if (is_fp8(kind.in)) program.source.insert(0, "#define TILEHOUND_FP8\n");
  if (kind.in == Dtype::kTf32) program.source.insert(0, "#define TILEHOUND_TF32\n");
  return program;
}

}  // namespace tilehound::gemm
