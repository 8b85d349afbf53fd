#include "evolve/agent.hpp"

#include <csignal>
#include <sstream>

#include "base/files.hpp"
#include "cli/program.hpp"
#include "evolve/edits.hpp"
#include "evolve/mcp.hpp"
#include "evolve/prompts.hpp"
#include "jit/programs.hpp"
#include "scripted_server.hpp"
#include "stage.hpp"
#include "support/environment.hpp"
#include "support/errors.hpp"

namespace tilehound::evolve {
namespace {

constexpr const char* kKey = "sk-not-a-real/key-0123456789";
constexpr int kTokensOfAReply = 110;

using Calls = std::vector<std::pair<std::string, Json>>;

Calls speed_up(const std::string& to) {
  return {{"write", {{"path", "kernel.cuh"}, {"text", "// takes " + to + " us\n"}}},
          {"score", {{"note", "now " + to}}}};
}

// The parameter is the API.
class Agents : public Stage, public ::testing::WithParamInterface<std::string> {
 protected:
  bool is_openai() const { return GetParam() == "openai"; }

  Scripted reply(const std::string& text, const Calls& calls = {}, bool cut_off = false) {
    Json blocks = Json::array({{{"type", "thinking"}, {"thinking", "hm"}, {"signature", "sealed"}},
                               {{"type", "text"}, {"text", text}}});
    Json message{
        {"role", "assistant"}, {"content", text.empty() ? Json() : Json(text)}, {"tool_calls", nullptr}};
    for (const auto& [name, arguments] : calls) {
      const std::string id = formatted("id{}", ++ids_);
      blocks.push_back({{"type", "tool_use"}, {"id", id}, {"name", name}, {"input", arguments}});
      // Some servers give an object, and a string need not be JSON.
      const Json wire = ids_ % 2 == 0 || arguments.is_string() ? arguments : Json(arguments.dump());
      message["tool_calls"].push_back(
          {{"id", id}, {"type", "function"}, {"function", {{"name", name}, {"arguments", wire}}}});
    }
    const Json openai{
        {"choices", Json::array({{{"message", message}, {"finish_reason", cut_off ? "length" : "stop"}}})},
        {"usage", {{"prompt_tokens", 100}, {"completion_tokens", 10}}}};
    const Json anthropic{{"content", blocks},
                         {"stop_reason", cut_off ? "max_tokens" : "end_turn"},
                         {"usage", {{"input_tokens", 100}, {"output_tokens", 10}}}};
    return {(is_openai() ? openai : anthropic).dump()};
  }

  RunState play(std::vector<Scripted> script) {
    server_.emplace(std::move(script));
    options_.endpoint.url = server_->url();
    return run_agent(toolbox, options_, [this](std::string_view line) { said_ += formatted("{}\n", line); });
  }

  std::string sent(size_t request) const { return server_->requests().at(request).body.dump(); }

  std::string all_files() const {
    std::string text;
    for (const auto& entry : std::filesystem::recursive_directory_iterator(folder.path())) {
      if (entry.is_regular_file()) text += read_file(entry.path());
    }
    return text;
  }

  AgentOptions options_{
      .endpoint = {.api = GetParam(), .model = "small", .key = kKey, .first_pause = search::Seconds{0.001}},
      .tries = 1};
  std::optional<ScriptedServer> server_;
  std::string said_;
  int ids_ = 0;
};

INSTANTIATE_TEST_SUITE_P(Both, Agents, ::testing::Values("openai", "anthropic"),
                         [](const auto& info) { return info.param; });

TEST_P(Agents, ReadEditAndScoreThroughToolCalls) {
  const RunState state = play({reply("", {{"read", {{"path", "kernel.cuh"}}}, {"read", "{\"path\": "}}),
                               reply("Faster.", speed_up("8"))});
  EXPECT_EQ(state.spent_budget, "tries");
  EXPECT_EQ(state.tokens, 2 * kTokensOfAReply);
  EXPECT_TRUE(has(said_, "try 1 (from 0): version 1, +25.00%"));

  const auto [head, body] = server_->requests().at(1);
  EXPECT_EQ(body["tools"].size(), all_tools().size());
  EXPECT_EQ(body["model"], "small");
  const Json& messages = body["messages"];
  if (is_openai()) {
    EXPECT_TRUE(has(head, "POST /v1/chat/completions") &&
                has(head, std::string("Authorization: Bearer ") + kKey));
    ASSERT_EQ(messages.size(), 5U);
    EXPECT_EQ(messages[2]["tool_calls"][1]["function"]["arguments"], "{}");
    EXPECT_EQ(messages[3],
              (Json{{"role", "tool"}, {"tool_call_id", "id1"}, {"content", "1\t// takes 10 us\n"}}));
    EXPECT_EQ(messages[4]["content"], "Error: the arguments must be a JSON object");
  } else {
    EXPECT_TRUE(has(head, "POST /v1/messages") && has(head, std::string("x-api-key: ") + kKey) &&
                has(head, "anthropic-version"));
    ASSERT_EQ(messages.size(), 3U);
    EXPECT_EQ(messages[1]["content"][0]["signature"], "sealed");
    EXPECT_EQ(messages[2]["content"][0]["tool_use_id"], "id1");
    EXPECT_EQ(messages[2]["content"][1]["is_error"], true);
  }
}

TEST_P(Agents, RunNothingOfAReplyThatWasCutOff) {
  play({reply("Half", speed_up("5"), true), reply("", speed_up("8"))});
  EXPECT_EQ(workspace().best().note, "now 8");
  EXPECT_TRUE(has(sent(1), "was cut off"));
  EXPECT_FALSE(has(sent(1), "id1"));
}

TEST_P(Agents, WaitOutRateLimitsErrorsDropsAndStalls) {
  options_.endpoint.patience = search::Seconds{1};
  Scripted dropped = reply("", speed_up("5"));
  dropped.manner = Scripted::kDropsHalfway;
  const search::Seconds start = search::steady_time();
  play({{"{}", 429, "Retry-After: 1\r\n"},
        {"overloaded", 529},
        dropped,
        {"<html>"},
        {.manner = Scripted::kStalls},
        reply("", speed_up("8"))});
  EXPECT_GE(search::steady_time() - start, search::Seconds{2});
  EXPECT_EQ(workspace().best().note, "now 8");
}

TEST_P(Agents, GiveUpOnADeadEndpointAndResumeWithWhatWasSpent) {
  options_.tries = 2;
  EXPECT_TRUE(fails_with(Cause::kUnavailable, "in 7 attempts: HTTP 503", [&] {
    play({reply("", speed_up("9")), {"down", 503}});
  }));
  const RunState state = play({reply("", speed_up("8")), reply("", speed_up("7"))});
  EXPECT_TRUE(has(said_, "resuming"));
  EXPECT_EQ(state.tokens, 2 * kTokensOfAReply);
  EXPECT_EQ(workspace().best().note, "now 8");
  EXPECT_TRUE(has(sent(0), "Compare these changes") && has(sent(0), "+// takes 9 us"));
}

TEST_P(Agents, KeepTheKeyOutOfEveryFileAndMessage) {
  options_.tries = 2;
  const Calls leak{{"write", {{"path", "kernel.cuh"}, {"text", std::string("// takes 9 us\n// ") + kKey}}},
                   {"score", {{"note", kKey}}}};
  EXPECT_TRUE(fails_with(Cause::kUnavailable, "HTTP 401: {\"error\": \"bad key [key]\"}", [&] {
    play({{kKey, 500}, reply(kKey, leak), {R"({"error": "bad key sk-not-a-real\/key-0123456789"})", 401}});
  }));
  EXPECT_EQ(server_->requests().size(), 3U);
  EXPECT_EQ((said_ + all_files()).find("0123456789"), std::string::npos);
}

TEST_P(Agents, KeepOutAKeyInAnyEscapes) {
  const std::string& key = options_.endpoint.key = "sk-\"quoted\"\\<key>-0123456789";
  std::string escaped;
  for (const char c : key) escaped += formatted("\\u{:04X}", static_cast<int>(c));
  const std::string quoted = Json{{"error", key}}.dump();
  const Calls leak{{"write", {{"path", "kernel.cuh"}, {"text", "// takes 9 us\n// " + key}}},
                   {"score", is_openai() ? Json("{\"note\": \"" + escaped + "\"}") : Json{{"note", key}}}};
  options_.tries = 2;
  EXPECT_TRUE(fails_with(Cause::kUnavailable, "HTTP 401: {\"error\":\"[key]\"}", [&] {
    play({{quoted.substr(0, quoted.size() - 1), 500},
          {Json{{"upstream", quoted}}.dump(), 500},
          {"<p>sk-&quot;quoted&#34;\\&lt;key&#x3e;-0123456789", 500},
          {"?key=sk-%22quoted%22%5C%3Ckey%3E-0123456789", 500},
          reply(key, leak),
          {quoted, 401}});
  }));
  EXPECT_EQ(workspace().best().note, "[key]");
  EXPECT_FALSE(has(said_ + all_files(), "0123456789"));

  options_.endpoint.key = "hunter2";
  EXPECT_TRUE(fails_with(Cause::kUnavailable, "bad [key]", [&] { play({{"bad hunter2", 401}}); }));
}

TEST_P(Agents, SetAsideTheUsersUnscoredEdits) {
  options_.single_reply = true;
  folder.write("workspace/family/kernel.cuh", "// an evening's work\n");
  play({reply("All new.\n```\n// takes 5 us\n```")});
  EXPECT_TRUE(has(all_files(), "// an evening's work\n"));
  EXPECT_TRUE(has(said_, "unscored"));
}

TEST_P(Agents, EndOnTimeWhileAMacroExpandsForEver) {
  const ScopedVariable hidden("CUDA_VISIBLE_DEVICES", "");
  for (const auto& [tool, arguments] : Calls{{"compile", Json::object()}, {"score", {{"note", "endless"}}}}) {
    const Json source{{"path", "kernel.cuh"}, {"text", jit::endless_source()}};
    server_.emplace(std::vector{reply("", {{"write", source}, {tool, arguments}})});
    cli::Process run({"evolve", "run", "-w", toolbox.workspace, "--endpoint", server_->url(), "--model",
                      "small", "--api", GetParam(), "--budget", "1s"});
    const search::Seconds deadline = search::steady_time() + search::Seconds{15};
    ASSERT_FALSE(run.runs_until([&] { return search::steady_time() > deadline; })) << tool;
    EXPECT_TRUE(cli::ended(run.wait(), 0, "the budget of time is spent"));
    EXPECT_EQ(workspace().tries().size(), 1U);
  }
}

TEST_P(Agents, FollowNoRedirect) {
  const ScriptedServer other({reply("")});
  EXPECT_TRUE(fails_with(Cause::kUnavailable, "HTTP 307", [&] {
    play({{"", 307, "Location: " + other.url() + "\r\n"}});
  }));
  EXPECT_TRUE(other.requests().empty());
}

TEST_P(Agents, EndOnTheBudgetOfTokensOrOfTime) {
  options_.tokens = 2 * kTokensOfAReply + 5;
  EXPECT_EQ(play({reply("", {{"list", Json::object()}})}).spent_budget, "tokens");
  EXPECT_EQ(server_->requests().back().body["max_tokens"], 5);
  options_.time = search::Seconds{0.2};
  EXPECT_EQ(play({{.manner = Scripted::kStalls}}).spent_budget, "time");
}

TEST_P(Agents, KeepTheirContextWithinItsBound) {
  options_.context_tokens = 5000;
  options_.reply_tokens = 1000;
  std::vector<Scripted> script;
  for (int i = 1; i <= 8; ++i)
    script.push_back(reply("", {{"read", {{"path", "notes/hopper.md"}, {"from", i}}}}));
  script.push_back({R"({"error": "the prompt is too long"})", 400});
  script.push_back(reply("", speed_up("8")));
  play(script);
  for (const auto& request : server_->requests()) EXPECT_LT(request.body["messages"].dump().size(), 13'000U);
  EXPECT_TRUE(has(said_, "starting a shorter one"));
}

TEST_P(Agents, AreRedirectedAfterRepeatsFailuresAndStalls) {
  options_.tries = 9;
  std::vector<Scripted> script(4, reply("", {{"list", Json::object()}}));
  for (int i = 0; i < 3; ++i)
    script.push_back(reply("", speed_up(formatted("{} us\n// is wrong, as it takes 1", i + 1))));
  for (int i = 0; i < 6; ++i) script.push_back(reply("", speed_up(std::to_string(20 + i))));
  play(script);
  EXPECT_TRUE(has(sent(4), "Your supervisor says: You called list 4 times"));
  EXPECT_TRUE(has(sent(7), "The last 3 tries were all refused"));
  EXPECT_TRUE(has(said_, "The last 6 tries gained nothing"));
  EXPECT_EQ(workspace().working_copy().at("kernel.cuh"), kFirstLine);
}

TEST_P(Agents, WithoutToolCallsMakeATryOfEachReply) {
  options_.tries = 4;
  const std::string edit =
      "Halve it.\n```\n" + to_string({{"kernel.cuh", kFirstLine, "// takes 5 us\n"}}) + "```";
  play({reply("Hello."), reply(""), reply("Hel", {}, true), reply("No idea."), reply(edit, {}, true),
        reply(to_string({{"../x.h", "", "// x\n"}})), reply(edit)});
  EXPECT_EQ(standings(), (std::vector<std::string>{"version", "refused", "refused", "refused", "version"}));
  EXPECT_FALSE(server_->requests().back().body.contains("tools"));
  EXPECT_TRUE(has(sent(6), "outside the workspace") && has(sent(6), "// takes 10 us"));
}

TEST_P(Agents, TakeABlockOfCodeForTheWholeSource) {
  options_.single_reply = true;
  play({reply("All new.\n```cuda\n// takes 5 us\n```\nDone.")});
  EXPECT_EQ(workspace().best().files.at("kernel.cuh"), "// takes 5 us\n");
  EXPECT_EQ(workspace().best().note, "All new.");
}

TEST_P(Agents, TheProgramResumesAfterAKill) {
  const ScopedVariable hidden("CUDA_VISIBLE_DEVICES", "");
  const ScopedVariable key("MY_KEY", kKey);
  server_.emplace(
      std::vector{reply("", speed_up("9")), Scripted{.manner = Scripted::kStalls}, reply("", speed_up("8"))});
  const cli::Words command{"evolve",  "run",   "-w",    toolbox.workspace, "--endpoint",     server_->url(),
                           "--model", "small", "--api", GetParam(),        "--key-variable", "MY_KEY",
                           "--tries", "2",     "--json"};
  cli::Process first(command);
  ASSERT_TRUE(first.runs_until([&] { return server_->requests().size() == 2; })) << first.wait();
  first.send(SIGKILL);
  first.wait();

  const cli::Result second = cli::run(command);
  EXPECT_TRUE(cli::ended(second, 0, "the budget of tries is spent, after 220 tokens"));
  EXPECT_EQ(second.rows().at(2)["author"], "small");
  EXPECT_TRUE(has(server_->requests().at(2).head, kKey));
}

TEST_P(Agents, NameTheLimitOnTokensAsTheServerAsks) {
  play({{R"({"error": "use max_completion_tokens instead"})", 400}, reply("", speed_up("8"))});
  EXPECT_TRUE(has(sent(1), "max_completion_tokens") && !has(sent(1), "\"max_tokens"));
}

TEST(ModelClient, RefusesAnAddressThatIsNotPlainHttp) {
  for (const char* url :
       {"file:///v1", "127.0.0.1/v1", "http://me:hunter2@127.0.0.1/v1", "http://127.0.0.1/v1?key=hunter2"}) {
    EXPECT_TRUE(fails_with(Cause::kBadInput, "the endpoint", [&] {
      ModelClient({.url = url}, nullptr, nullptr);
    })) << url;
  }
}

using Export = Stage;

TEST_F(Export, HasEachScoredTryAsACompletionThatReproducesIt) {
  submit("// takes 8 us");
  submit("// is wrong");
  const Workspace opened = workspace();
  const std::string text = training_examples(opened);
  const std::vector<std::string_view> lines = split(text, '\n');
  ASSERT_EQ(lines.size(), 3U);
  for (const int id : {1, 2}) {
    const Json example = Json::parse(lines[id - 1]);
    const FamilyFiles& before = opened.find_try(id - 1).files;
    EXPECT_TRUE(has(example["prompt"][1]["content"].get<std::string>(), before.at("kernel.cuh") + "```"));
    EXPECT_EQ(with_edits(before, parse_edits(example["completion"][0]["content"].get<std::string>())),
              opened.find_try(id).files);
    EXPECT_EQ(example["label"], id == 1);
  }
}

using Mcp = Stage;

// The official client is in tests/python. These are what it never sends.
TEST_F(Mcp, AnswersBadMessagesWithErrorsAndGoesOn) {
  std::istringstream in("{\n[]\n" + std::string(100'000, '[') + std::string(100'000, ']') + R"(
{"jsonrpc": "2.0", "method": "notifications/initialized"}

{"jsonrpc": "2.0", "id": 1, "method": "resources/list"}
{"jsonrpc": "2.0", "id": 2, "method": "tools/call", "params": {"name": "shell"}}
{"jsonrpc": "2.0", "id": 3, "method": "tools/call", "params": 4}
{"jsonrpc": "2.0", "id": 4, "method": "tools/list", "params": {"_meta": {"io.modelcontextprotocol/protocolVersion": "1"}}}
{"jsonrpc": "2.0", "id": "last", "method": "ping"})");
  std::stringstream out;
  serve_mcp(toolbox, "1", in, out);
  std::string line;
  for (const int code : {-32700, -32600, -32700, -32601, -32602, -32602, -32022}) {
    ASSERT_TRUE(std::getline(out, line));
    EXPECT_EQ(Json::parse(line)["error"]["code"], code) << line;
  }
  std::getline(out, line, '\0');
  EXPECT_EQ(line, "{\"jsonrpc\":\"2.0\",\"id\":\"last\",\"result\":{}}\n");
}

}  // namespace
}  // namespace tilehound::evolve
