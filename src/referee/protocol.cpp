#include "referee/protocol.hpp"

#include <nlohmann/json.hpp>

namespace tilehound {

void to_json(nlohmann::json& json, const Objective& objective) { json = to_string(objective); }
void from_json(const nlohmann::json& json, Objective& objective) {
  objective = parse_objective(json.get<std::string>());
}

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Versions, driver, compiler, vendor)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Verdict, outcome, us, reason)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Baseline, name, us, recipe)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Comparison, us, noise, baselines)

namespace jit {
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Cubin, image, hash, config)
}  // namespace jit

namespace referee {

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Request, task, gpu, problem, objective, kernels)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Reply, status, cause, error, versions, verdicts, comparison)

namespace {

// Unlike JSON's text, MessagePack carries strings of any bytes.
std::string packed(const nlohmann::json& message) {
  std::string bytes;
  nlohmann::json::to_msgpack(message, bytes);
  return bytes;
}

template <class Message>
Message unpacked(std::string_view bytes) try {
  return nlohmann::json::from_msgpack(bytes).get<Message>();
} catch (const nlohmann::json::exception& error) {
  fail(Cause::kInternal, "a message of the referee's worker is damaged: {}", error.what());
}

}  // namespace

std::string encode(const Request& request) { return packed(request); }
std::string encode(const Reply& reply) { return packed(reply); }
Request decode_request(std::string_view message) { return unpacked<Request>(message); }
Reply decode_reply(std::string_view message) { return unpacked<Reply>(message); }

}  // namespace referee
}  // namespace tilehound
