// The two chat APIs. A conversation stays in its API's own form, so that what a model said goes back
// unchanged.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "evolve/tools.hpp"

namespace tilehound::evolve {

struct ToolCall {
  std::string id;
  std::string name;
  Json arguments;  // A string, if the model's were not JSON.
};

struct ModelReply {
  Json message;  // For the conversation.
  std::string text;
  std::vector<ToolCall> calls;
  bool cut_off = false;
  int64_t tokens = 0;  // Read and written; 0 if the server does not say.
};

class Dialect {
 public:
  virtual ~Dialect() = default;

  // After the endpoint, which ends in /v1 or the like.
  virtual std::string_view path() const = 0;
  virtual std::vector<std::string> headers(const std::string& key) const = 0;

  // Without the model and the limit on tokens, which both name alike.
  virtual Json request(std::string_view system, const Json& messages, bool with_tools) const = 0;
  // Throws Json::exception if it is no reply.
  virtual ModelReply parse(const Json& response) const = 0;
  // One answer for each call.
  virtual void add_answers(Json& messages, const std::vector<ToolCall>& calls,
                           const std::vector<Answer>& answers) const = 0;
};

// "openai" or "anthropic". Throws Cause::kBadInput.
const Dialect& find_dialect(std::string_view name);

}  // namespace tilehound::evolve
