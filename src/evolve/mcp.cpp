#include "evolve/mcp.hpp"

#include <algorithm>
#include <array>
#include <istream>
#include <ostream>

namespace tilehound::evolve {
namespace {

constexpr std::array kHandshakeRevisions = {"2025-11-25", "2025-06-18", "2025-03-26", "2024-11-05"};
constexpr const char* kStatelessRevision = "2026-07-28";
constexpr const char* kRevisionKey = "io.modelcontextprotocol/protocolVersion";
constexpr const char* kInstructions =
    "Make a CUDA kernel faster under a referee. Call `task` first, then read, edit, compile and score.";

enum RpcCode {
  kParseError = -32700,
  kInvalidRequest = -32600,
  kNoSuchMethod = -32601,
  kInvalidParams = -32602,
  kInternalError = -32603,
  kUnsupportedRevision = -32022,
};

struct RpcError {
  RpcCode code;
  std::string message;
  Json data;
};

class McpServer {
 public:
  McpServer(const Toolbox& toolbox, std::string_view version)
      : toolbox_(toolbox), identity_{{"name", "tilehound"}, {"version", version}} {}

  // Null for a notification, or for a client's own response.
  Json respond(const Json& message) const {
    if (message.is_object() && (message.contains("result") || message.contains("error"))) return nullptr;
    const bool is_request =
        message.is_object() && message.contains("method") && message["method"].is_string();
    if (is_request && !message.contains("id")) return nullptr;
    Json response{{"jsonrpc", "2.0"}, {"id", message.is_object() ? message.value("id", Json()) : Json()}};
    try {
      if (message.is_discarded()) throw RpcError{kParseError, "the line is not JSON"};
      if (!is_request) throw RpcError{kInvalidRequest, "expected an object with a method"};
      response["result"] = result_of(message["method"], message.value("params", Json()));
    } catch (const RpcError& error) {
      response["error"] = {{"code", error.code}, {"message", error.message}};
      if (!error.data.is_null()) response["error"]["data"] = error.data;
    } catch (const Json::exception& error) {
      response["error"] = {{"code", kInvalidParams}, {"message", error.what()}};
    } catch (const std::exception& error) {
      response["error"] = {{"code", kInternalError}, {"message", error.what()}};
    }
    return response;
  }

 private:
  Json result_of(const std::string& method, Json params) const {
    const Json capabilities{{"tools", Json::object()}};
    if (method == "initialize") {
      const auto* const known = std::ranges::find(kHandshakeRevisions, params["protocolVersion"],
                                                  [](const char* text) { return Json(text); });
      return {{"protocolVersion", known != kHandshakeRevisions.end() ? *known : kHandshakeRevisions[0]},
              {"capabilities", capabilities},
              {"serverInfo", identity_},
              {"instructions", kInstructions}};
    }
    const Json revision = params["_meta"][kRevisionKey];
    if (!revision.is_null() && revision != kStatelessRevision) {
      throw RpcError{kUnsupportedRevision,
                     "Unsupported protocol version",
                     {{"supported", Json::array({kStatelessRevision})}, {"requested", revision}}};
    }

    Json result = Json::object();
    if (method == "server/discover") {
      result = {{"supportedVersions", Json::array({kStatelessRevision})},
                {"capabilities", capabilities},
                {"instructions", kInstructions}};
    } else if (method == "tools/list") {
      result["tools"] = tool_listing("inputSchema");
    } else if (method == "tools/call") {
      result = call_tool(params.at("name").get<std::string>(), params.value("arguments", Json()));
    } else if (method != "ping") {
      throw RpcError{kNoSuchMethod, "there is no method " + method};
    }
    if (revision.is_null()) return result;
    if (method == "server/discover" || method == "tools/list")
      result.update({{"ttlMs", 0}, {"cacheScope", "private"}});
    result["resultType"] = "complete";
    result["_meta"]["io.modelcontextprotocol/serverInfo"] = identity_;
    return result;
  }

  Json call_tool(const std::string& name, const Json& arguments) const {
    if (std::ranges::count(all_tools(), name, &Tool::name) == 0)
      throw RpcError{kInvalidParams, "there is no tool " + name};
    const Answer answer = toolbox_.call(name, arguments);
    return {{"content", Json::array({{{"type", "text"}, {"text", answer.text}}})},
            {"isError", answer.failed}};
  }

  const Toolbox& toolbox_;
  Json identity_;
};

}  // namespace

void serve_mcp(const Toolbox& toolbox, std::string_view program_version, std::istream& in,
               std::ostream& out) {
  const McpServer server(toolbox, program_version);
  for (std::string line; out && std::getline(in, line);) {
    if (line.find_first_not_of(" \t\r") == std::string::npos) continue;
    const Json response = server.respond(parse_untrusted(line));
    if (!response.is_null()) out << json_text(response) << '\n' << std::flush;
  }
}

}  // namespace tilehound::evolve
