#include <dlfcn.h>

#include <string_view>

#include "interface.hpp"

namespace {
void* chosen_runtime = nullptr;
}

// The frontend opens CUDA 12's runtime and CUDA 13's by name, and throws where it finds both.
#define dlopen(name, flags) (std::string_view(name).ends_with(".13") ? chosen_runtime : nullptr)
#define NV_CUDNN_FRONTEND_USE_DYNAMIC_LOADING
#define CUDNN_FRONTEND_SKIP_JSON_LIB
#include <cudnn_frontend.h>
#undef dlopen

void* cudnn_frontend::cudnn_dlhandle = nullptr;

namespace tilehound::vendor {
namespace {

namespace fe = cudnn_frontend;
using Graph = fe::graph::Graph;

enum Uid : int64_t { kQ = 1, kK, kV, kO, kLogSumExp };

fe::graph::SDPA_attributes attributes_of(const Attention& attention) {
  fe::graph::SDPA_attributes attributes;
  attributes.set_generate_stats(attention.log_sum_exp).set_attn_scale(attention.scale);
  if (attention.causal == Causal::kNo) return attributes;
  attributes.set_diagonal_band_right_bound(0).set_diagonal_alignment(
      attention.causal == Causal::kTopLeft ? fe::DiagonalAlignment_t::TOP_LEFT
                                           : fe::DiagonalAlignment_t::BOTTOM_RIGHT);
  if (attention.window > 0) attributes.set_diagonal_band_left_bound(static_cast<int>(attention.window));
  return attributes;
}

// Null if cuDNN has no engine for it.
std::shared_ptr<Graph> make_graph(cudnnHandle_t handle, const Attention& attention,
                                  fe::AttentionImplementation_t implementation) {
  auto graph = std::make_shared<Graph>();
  graph->set_io_data_type(attention.bf16 ? fe::DataType_t::BFLOAT16 : fe::DataType_t::HALF)
      .set_intermediate_data_type(fe::DataType_t::FLOAT)
      .set_compute_data_type(fe::DataType_t::FLOAT);

  const auto describe = [&](fe::graph::Tensor_attributes& tensor, Uid uid, const HeadStrides& strides) {
    const bool is_cache = uid == kK || uid == kV;
    return tensor.set_uid(uid)
        .set_dim({attention.batch, is_cache ? attention.kv_heads : attention.heads,
                  is_cache ? attention.keys : attention.queries, attention.head_size})
        .set_stride({strides.batch, strides.head, strides.token, 1});
  };
  const auto input = [&](Uid uid, const HeadStrides& strides) {
    fe::graph::Tensor_attributes tensor;
    return graph->tensor(describe(tensor, uid, strides));
  };
  const auto [o, log_sum_exp] =
      graph->sdpa(input(kQ, attention.q), input(kK, attention.k), input(kV, attention.v),
                  attributes_of(attention).set_implementation(implementation));
  describe(o->set_output(true), kO, attention.o);
  if (attention.log_sum_exp) {
    log_sum_exp->set_output(true)
        .set_uid(kLogSumExp)
        .set_data_type(fe::DataType_t::FLOAT)
        .set_dim({attention.batch, attention.heads, attention.queries, 1})
        .set_stride({attention.heads * attention.queries, attention.queries, 1, 1});
  }

  const bool offered =
      graph->validate().is_good() && graph->build_operation_graph(handle).is_good() &&
      graph->create_execution_plans({fe::HeurMode_t::A, fe::HeurMode_t::B, fe::HeurMode_t::FALLBACK})
          .is_good();
  return offered ? graph : nullptr;
}

class Engines final : public CudnnEngines {
 public:
  Engines(cudnnHandle_t handle, const Attention& attention) : handle_(handle) {
    // cuDNN takes attention as one operation or as a graph of small ones, and has other engines for each.
    add(attention, fe::AttentionImplementation_t::UNIFIED, "unified ");
    add(attention, fe::AttentionImplementation_t::COMPOSITE, "composite ");
  }

  size_t count() const override { return engines_.size(); }
  const char* name(size_t engine) const override { return engines_[engine].name.c_str(); }

  bool build(size_t engine, size_t workspace_bytes) override try {
    const auto& [graph, index, name] = engines_[engine];
    int64_t needed = 0;
    return graph->build_plan_at_index(index).is_good() &&
           graph->get_workspace_size_plan_at_index(index, needed).is_good() &&
           static_cast<size_t>(needed) <= workspace_bytes;
  } catch (const std::exception&) {
    return false;
  }

  const char* attend(size_t engine, const AttentionOperands& operands, void* workspace) const override {
    thread_local std::string refusal;
    try {
      std::unordered_map<int64_t, void*> addresses{{kQ, const_cast<void*>(operands.q)},
                                                   {kK, const_cast<void*>(operands.k)},
                                                   {kV, const_cast<void*>(operands.v)},
                                                   {kO, operands.o}};
      if (operands.log_sum_exp != nullptr) addresses[kLogSumExp] = operands.log_sum_exp;
      const auto& [graph, index, name] = engines_[engine];
      fe::error_t status = graph->execute_plan_at_index(handle_, addresses, workspace, index);
      if (status.is_good()) return nullptr;
      refusal = status.get_message();
    } catch (const std::exception& error) {
      refusal = error.what();
    }
    return refusal.c_str();
  }

 private:
  struct Engine {
    std::shared_ptr<Graph> graph;
    int64_t index;
    std::string name;
  };

  void add(const Attention& attention, fe::AttentionImplementation_t implementation, const char* prefix) try {
    const std::shared_ptr<Graph> graph = make_graph(handle_, attention, implementation);
    for (int64_t index = 0; graph && index < graph->get_execution_plan_count(); ++index) {
      std::string name;
      if (graph->get_plan_name_at_index(index, name).is_bad()) continue;
      name.insert(0, prefix);
      if (std::ranges::count(engines_, name, &Engine::name) == 0) engines_.push_back({graph, index, name});
    }
  } catch (const std::exception&) {
    // The frontend throws for what the installed cuDNN lacks. The other implementation may still do.
  }

  cudnnHandle_t handle_;
  std::vector<Engine> engines_;
};

void use_libraries(void* cudnn, void* cuda_runtime) {
  fe::cudnn_dlhandle = cudnn;
  chosen_runtime = cuda_runtime;
}

CudnnEngines* propose(void* handle, const Attention& attention) {
  return new Engines(static_cast<cudnnHandle_t>(handle), attention);
}

}  // namespace

extern "C" [[gnu::visibility("default")]] const CudnnModule tilehound_cudnn_module{CudnnModule::kVersion,
                                                                                   use_libraries, propose};

}  // namespace tilehound::vendor
