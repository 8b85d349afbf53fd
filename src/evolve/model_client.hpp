// Asks a language model, and asks again while its server is busy.
#pragma once

#include <functional>
#include <optional>
#include <stdexcept>
#include <string>

#include "evolve/dialect.hpp"

namespace tilehound::evolve {

struct Endpoint {
  std::string url;  // Such as http://127.0.0.1:8080/v1.
  std::string api = "openai";
  std::string model;
  std::string key;
  search::Seconds patience{600};   // For one reply.
  search::Seconds first_pause{1};  // It doubles with each retry.
};

// The server says that the conversation does not fit the model.
struct ContextOverflow : std::runtime_error {
  using std::runtime_error::runtime_error;
};

class ModelClient {
 public:
  using Say = std::function<void(std::string_view)>;

  // Throws Cause::kBadInput for an endpoint that is malformed, or has a secret in its address.
  ModelClient(Endpoint endpoint, std::function<bool()> stop, Say say);

  const Dialect& dialect() const { return dialect_; }

  // Nothing if it was stopped. The key is in no reply and no error, even if the server echoes it. Throws
  // ContextOverflow, or Cause::kUnavailable once it gives up.
  std::optional<ModelReply> ask(std::string_view system, const Json& messages, bool with_tools,
                                int64_t most_tokens);

  // For a conversation, which a local server's placeholder such as "none" would garble: a short key stays.
  std::string without_key(std::string_view text) const;

 private:
  void pause(search::Seconds time) const;

  Endpoint endpoint_;
  const Dialect& dialect_;
  std::function<bool()> stop_;
  Say say_;
  std::string limit_name_ = "max_tokens";
};

}  // namespace tilehound::evolve
