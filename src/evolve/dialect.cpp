#include "evolve/dialect.hpp"

#include <algorithm>

#include "base/error.hpp"

namespace tilehound::evolve {
namespace {

// Servers differ in whether they leave a field out or make it null.
Json field(const Json& object, const char* name) {
  return object.is_object() ? object.value(name, Json()) : Json();
}

std::string text_field(const Json& object, const char* name) {
  const Json value = field(object, name);
  return value.is_string() ? value.get<std::string>() : "";
}

int64_t sum_of(const Json& usage, std::initializer_list<const char*> names) {
  constexpr int64_t kMostTokens = int64_t{1} << 40;
  int64_t sum = 0;
  for (const char* name : names) {
    if (const Json count = field(usage, name); count.is_number_integer())
      sum += std::clamp<int64_t>(count, 0, kMostTokens);
  }
  return sum;
}

class OpenAiChat final : public Dialect {
 public:
  std::string_view path() const override { return "/chat/completions"; }

  std::vector<std::string> headers(const std::string& key) const override {
    if (key.empty()) return {};
    return {"Authorization: Bearer " + key};
  }

  Json request(std::string_view system, const Json& messages, bool with_tools) const override {
    Json body{{"messages", messages}};
    body["messages"].insert(body["messages"].begin(), chat_message("system", system));
    if (!with_tools) return body;
    for (const Json& tool : tool_listing("parameters"))
      body["tools"].push_back({{"type", "function"}, {"function", tool}});
    return body;
  }

  ModelReply parse(const Json& response) const override {
    const Json& choice = response.at("choices").at(0);
    const std::string ending = text_field(choice, "finish_reason");
    ModelReply reply{.message = choice.at("message"),
                     .text = text_field(choice["message"], "content"),
                     .cut_off = ending == "length" || ending == "content_filter",
                     .tokens = sum_of(field(response, "usage"), {"prompt_tokens", "completion_tokens"})};
    reply.message["role"] = "assistant";
    reply.message["content"] = reply.text;
    for (Json& call : reply.message["tool_calls"]) {
      if (text_field(call, "id").empty()) call["id"] = formatted("call_{}", reply.calls.size());
      Json& function = call.at("function");
      Json arguments = field(function, "arguments");
      if (arguments.is_string()) {
        const std::string text = arguments;
        if (Json parsed = parse_untrusted(text.empty() ? "{}" : text); !parsed.is_discarded())
          arguments = std::move(parsed);
      }
      // Servers parse the conversation's earlier calls again, and some refuse it if they cannot.
      function["arguments"] = arguments.is_object() ? json_text(arguments) : "{}";
      reply.calls.push_back({call["id"], text_field(function, "name"), arguments});
    }
    if (reply.calls.empty()) reply.message.erase("tool_calls");
    return reply;
  }

  void add_answers(Json& messages, const std::vector<ToolCall>& calls,
                   const std::vector<Answer>& answers) const override {
    for (size_t i = 0; i < calls.size(); ++i) {
      messages.push_back({{"role", "tool"},
                          {"tool_call_id", calls[i].id},
                          {"content", (answers[i].failed ? "Error: " : "") + answers[i].text}});
    }
  }
};

class AnthropicMessages final : public Dialect {
 public:
  std::string_view path() const override { return "/messages"; }

  std::vector<std::string> headers(const std::string& key) const override {
    std::vector<std::string> all{"anthropic-version: 2023-06-01"};
    if (!key.empty()) all.push_back("x-api-key: " + key);
    return all;
  }

  Json request(std::string_view system, const Json& messages, bool with_tools) const override {
    Json body{{"system", system}, {"messages", messages}};
    if (with_tools) body["tools"] = tool_listing("input_schema");
    return body;
  }

  ModelReply parse(const Json& response) const override {
    const std::string ending = text_field(response, "stop_reason");
    ModelReply reply{
        .message = {{"role", "assistant"}, {"content", response.at("content")}},
        .cut_off = ending == "max_tokens" || ending == "model_context_window_exceeded" || ending == "refusal",
        .tokens = sum_of(
            field(response, "usage"),
            {"input_tokens", "output_tokens", "cache_creation_input_tokens", "cache_read_input_tokens"})};
    for (const Json& block : response["content"]) {
      if (block.at("type") == "text") reply.text += text_field(block, "text");
      if (block["type"] == "tool_use")
        reply.calls.push_back({block.at("id"), block.at("name"), field(block, "input")});
    }
    return reply;
  }

  void add_answers(Json& messages, const std::vector<ToolCall>& calls,
                   const std::vector<Answer>& answers) const override {
    Json results = Json::array();
    for (size_t i = 0; i < calls.size(); ++i) {
      results.push_back({{"type", "tool_result"},
                         {"tool_use_id", calls[i].id},
                         {"content", answers[i].text},
                         {"is_error", answers[i].failed}});
    }
    messages.push_back({{"role", "user"}, {"content", results}});
  }
};

}  // namespace

const Dialect& find_dialect(std::string_view name) {
  static const OpenAiChat openai;
  static const AnthropicMessages anthropic;
  if (name == "openai") return openai;
  if (name == "anthropic") return anthropic;
  fail(Cause::kBadInput, "the API is \"{}\"; expected openai or anthropic", name);
}

}  // namespace tilehound::evolve
