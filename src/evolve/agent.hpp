// The built-in agent: a model, the tools and a supervisor, until a budget is spent.
#pragma once

#include <optional>

#include "evolve/model_client.hpp"

namespace tilehound::evolve {

struct AgentOptions {
  Endpoint endpoint;
  bool single_reply = false;  // For a model without tool calls: each reply is one try.
  int64_t context_tokens = 64'000;
  int64_t reply_tokens = 8'000;

  int64_t tries = 20;
  int64_t tokens = 5'000'000;
  std::optional<search::Seconds> time;
};

// A run that did not end on its budget, for whatever cause, is taken up again with what it had spent. Throws
// Cause::kUnavailable if the endpoint is dead. `say` gets each try's headline, and what else happens.
RunState run_agent(const Toolbox& toolbox, const AgentOptions& options, const ModelClient::Say& say);

}  // namespace tilehound::evolve
