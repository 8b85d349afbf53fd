#include "evolve/agent.hpp"

#include <algorithm>
#include <array>
#include <fstream>
#include <map>
#include <optional>
#include <string>

#include "base/error.hpp"
#include "base/format.hpp"
#include "base/hash.hpp"
#include "evolve/digest.hpp"
#include "evolve/edits.hpp"
#include "evolve/prompts.hpp"

namespace tilehound::evolve {
namespace {

constexpr int64_t kBytesPerToken = 3;  // Of source code, on the safe side.
constexpr size_t kLeastRoom = 2000;
constexpr int kMostIdleReplies = 3;
constexpr size_t kNoteFromReply = 300;

constexpr int kMostRepeats = 4;
constexpr int kMostFailedCalls = 6;
constexpr int kMostCallsWithoutTry = 60;
constexpr int kMostRefusals = 3;
constexpr int kMostTriesWithoutGain = 6;

constexpr std::array kDirections = {
    "Make the smallest change that could gain anything, in one place.",
    "Look at the path from the launch to the first load, and from the last product to the exit.",
    "Look at the main loop's machine code for waits and instructions that need not be there.",
    "Take the problem that is furthest behind its baseline, and find the unit that limits it.",
    "Look at how work is divided among the SMs, and at the order in which memory is read.",
    "Combine earlier tries that each gained on some problems, or choose between them with a knob."};

// Watches for stalls, repeats and runs of failures, and says what to do instead.
class Supervisor {
 public:
  // Those before `first_try` are an earlier run's.
  explicit Supervisor(size_t first_try) : first_try_(first_try) {}

  void saw_call(const ToolCall& call, const Answer& answer) {
    ++calls_;
    failures_in_a_row_ = answer.failed ? failures_in_a_row_ + 1 : 0;
    ++repeats_[call.name + ' ' + content_hash(json_text(call.arguments) + answer.text)];
  }
  void saw_cut_off_reply() { ++failures_in_a_row_; }

  // What it noticed, and a direction that differs each time. The agent then starts afresh from the best
  // version.
  std::optional<std::string> intervene(const Workspace& workspace) {
    const auto forget_calls = [&] {
      tries_seen_ = workspace.tries().size();
      calls_ = failures_in_a_row_ = 0;
      repeats_.clear();
    };
    if (workspace.tries().size() > std::max(tries_seen_, first_try_)) forget_calls();
    const std::optional<std::string> noticed = trouble(workspace);
    if (!noticed) return std::nullopt;
    forget_calls();
    first_try_ = tries_seen_;
    return formatted("{} Leave that approach. {}", *noticed,
                     kDirections[interventions_++ % kDirections.size()]);
  }

 private:
  std::optional<std::string> trouble(const Workspace& workspace) const {
    int refusals = 0;
    int without_gain = 0;
    for (size_t id = first_try_; id < workspace.tries().size(); ++id) {
      const Try& tried = workspace.tries()[id];
      refusals = tried.score && !tried.score->refusal.empty() ? refusals + 1 : 0;
      without_gain = tried.version ? 0 : without_gain + (tried.score ? 1 : 0);
    }
    if (refusals >= kMostRefusals) return formatted("The last {} tries were all refused.", refusals);
    if (without_gain >= kMostTriesWithoutGain)
      return formatted("The last {} tries gained nothing.", without_gain);
    for (const auto& [call, count] : repeats_) {
      if (count >= kMostRepeats)
        return formatted("You called {} {} times with the same result.", split(call, ' ')[0], count);
    }
    if (failures_in_a_row_ >= kMostFailedCalls)
      return formatted("Your last {} steps all failed.", failures_in_a_row_);
    if (calls_ >= kMostCallsWithoutTry) return formatted("You made {} calls and scored nothing.", calls_);
    return std::nullopt;
  }

  size_t first_try_;  // Since the last intervention.
  size_t interventions_ = 0;
  // Since the last try.
  size_t tries_seen_ = 0;
  int calls_ = 0;
  int failures_in_a_row_ = 0;
  std::map<std::string, int> repeats_;  // Of the same call with the same answer.
};

// The workspace is the agent's memory. So its context is bounded, and a crash survived, in the same way: by a
// new conversation that opens with a briefing.
class Agent {
 public:
  Agent(const Toolbox& toolbox, const AgentOptions& options, const ModelClient::Say& say)
      : toolbox_(toolbox),
        interrupted_(toolbox.machine.host.interrupted),
        options_(options),
        say_(say),
        client_(
            options.endpoint, [this] { return must_stop(); }, say),
        tries_(Workspace(toolbox.workspace).tries().size()),
        supervisor_(tries_),
        single_reply_(options.single_reply),
        room_(static_cast<size_t>((options.context_tokens - options.reply_tokens) * kBytesPerToken)) {
    toolbox_.machine.host.interrupted = [this] { return must_stop(); };
    // The agent and its supervisor both discard the working copy.
    if (const auto copy = Workspace(toolbox.workspace).set_aside_unscored_edits())
      say(formatted("the working copy has unscored edits; a copy is in {}", copy->string()));
    if (std::filesystem::exists(state_file())) state_ = read_record<RunState>(state_file());
    if (state_.first_try > 0 && state_.spent_budget.empty()) {
      say(formatted("resuming the run that began at try {}", state_.first_try));
    } else {
      state_ = {.first_try = static_cast<int>(tries_)};
    }
    start_ = search::steady_time() - search::Seconds{state_.seconds};
  }

  RunState run() {
    for (save(); state_.spent_budget.empty() && !interrupted_(); save()) {
      try {
        single_reply_ ? take_single_reply() : take_turn();
      } catch (const ContextOverflow& overflow) {
        room_ = std::min(room_, json_text(messages_).size()) * 2 / 3;
        if (room_ < kLeastRoom)
          fail(Cause::kUnavailable, "the model's context is too small: {}", overflow.what());
        say_("the conversation did not fit the model; starting a shorter one");
        messages_.clear();
      } catch (const Error&) {
        save();
        throw;
      }
      review();
    }
    return state_;
  }

 private:
  std::filesystem::path state_file() const { return toolbox_.workspace / kRunFile; }
  bool is_out_of_time() const { return options_.time && search::steady_time() - start_ >= *options_.time; }
  bool must_stop() const { return is_out_of_time() || interrupted_(); }
  bool is_out_of_tries() const { return static_cast<int64_t>(tries_) - state_.first_try >= options_.tries; }

  void save() {
    state_.seconds = (search::steady_time() - start_).count();
    if (state_.tokens >= options_.tokens) state_.spent_budget = "tokens";
    if (is_out_of_time()) state_.spent_budget = "time";
    if (is_out_of_tries()) state_.spent_budget = "tries";
    write_record(state_file(), state_);
  }

  void add_to_transcript(const Json& message) const {
    const std::filesystem::path file = toolbox_.workspace / kTranscriptFile;
    if (!(std::ofstream(file, std::ios::app) << client_.without_key(json_text(message)) << std::endl))
      fail(Cause::kStorage, "cannot write {}", file.string());
  }

  void tell(const std::string& text) {
    messages_.push_back(chat_message("user", text));
    add_to_transcript(messages_.back());
  }

  std::optional<ModelReply> ask(std::string_view system) {
    const int64_t most = std::min(options_.reply_tokens, options_.tokens - state_.tokens);
    std::optional<ModelReply> reply = client_.ask(system, messages_, !single_reply_, most);
    if (!reply) return reply;
    const auto bytes = static_cast<int64_t>(json_text(messages_).size() + json_text(reply->message).size());
    state_.tokens += reply->tokens > 0 ? reply->tokens : bytes / kBytesPerToken;
    add_to_transcript(reply->message);
    return reply;
  }

  void announce_new_tries(const Workspace& workspace) {
    for (; tries_ < workspace.tries().size(); ++tries_) {
      say_(split(try_headline(workspace.tries()[tries_], workspace.task()), '\n')[0]);
    }
  }

  void review() {
    const Workspace workspace(toolbox_.workspace);
    announce_new_tries(workspace);
    if (const std::optional<std::string> advice = supervisor_.intervene(workspace)) {
      say_("supervisor: " + *advice);
      advice_ = formatted("\nYour supervisor says: {}\n", *advice);
      workspace.check_out(workspace.best());
      messages_.clear();
    }
  }

  void take_turn() {
    if (json_text(messages_).size() > room_) messages_.clear();
    if (messages_.empty()) {
      const Workspace workspace(toolbox_.workspace);
      const std::string unscored =
          difference(workspace.files_or_first(workspace.checked_out()), workspace.working_copy());
      tell(briefing(workspace, room_ / 3) + advice_ +
           (unscored.empty() ? ""
                             : "\nYour edits that are not scored yet:\n" + shortened(unscored, room_ / 8)));
    }
    const std::optional<ModelReply> reply = ask(kToolsPrompt);
    if (!reply) return;
    if (reply->cut_off || reply->calls.empty()) return prompt_again(*reply);

    idle_replies_ = 0;
    has_called_tools_ = true;
    std::vector<Answer> answers;
    for (const ToolCall& call : reply->calls) {
      const bool may_go_on = !is_out_of_tries() && !must_stop();
      Answer answer = may_go_on ? toolbox_.call(call.name, call.arguments) : Answer{"The run is over.", true};
      answer.text = shortened(answer.text, room_ / 3);
      supervisor_.saw_call(call, answer);
      add_to_transcript({{"role", "tool"}, {"name", call.name}, {"content", answer.text}});
      answers.push_back(std::move(answer));
      announce_new_tries(Workspace(toolbox_.workspace));
    }
    messages_.push_back(reply->message);
    client_.dialect().add_answers(messages_, reply->calls, answers);
  }

  // The calls of a reply that was cut off may be incomplete, so they neither run nor stay in the
  // conversation.
  void prompt_again(const ModelReply& reply) {
    const bool is_idle = reply.calls.empty() && (!reply.cut_off || !has_called_tools_);
    if (is_idle && ++idle_replies_ >= kMostIdleReplies) {
      say_("the model calls no tools, so each reply is now taken as one try");
      single_reply_ = true;
      return;
    }
    if (reply.cut_off) supervisor_.saw_cut_off_reply();
    const bool is_blank = reply.text.find_first_not_of(" \n") == std::string::npos;
    messages_.push_back(chat_message("assistant", is_blank ? "..." : reply.text));
    tell(reply.cut_off ? "Your reply was cut off, so nothing in it was done. Take smaller steps."
                       : "Go on, by calling a tool.");
  }

  // Edits, or else one block of code, which is the whole of the family's source.
  Answer apply(const std::string& text) const {
    constexpr std::string_view kFence = "```";
    const size_t start = text.find('\n', text.find(kFence));
    const size_t end = text.find(kFence, start);
    if (end == std::string::npos || text.find("<<<<<<<") != std::string::npos)
      return toolbox_.call("patch", {{"edits", text}});
    const std::string source = make_family(Workspace(toolbox_.workspace).best().files).source_path;
    return toolbox_.call("write", {{"path", source}, {"text", text.substr(start + 1, end - start - 1)}});
  }

  void take_single_reply() {
    messages_.clear();
    {
      const Workspace workspace(toolbox_.workspace);
      workspace.check_out(workspace.best());
      const std::string opening = briefing(workspace, room_ / 2) + advice_;
      tell(opening + source_listing(workspace.best().files, room_ - std::min(room_ / 2, opening.size())) +
           "\nNow give your edits.");
    }
    const std::optional<ModelReply> reply = ask(kSingleReplyPrompt);
    if (!reply) return;
    const std::string note = reply->text.substr(0, std::min(reply->text.find('\n', 1), kNoteFromReply));
    Answer answer = reply->cut_off ? Answer{"the reply was cut off", true} : apply(reply->text);
    if (!answer.failed) answer = toolbox_.call("score", {{"note", note}});

    // A reply that leads to no kernel is remembered too, and counts against the budget.
    Workspace workspace(toolbox_.workspace);
    if (!answer.failed || must_stop()) return;
    if (workspace.tries().size() > tries_) throw Error(Cause::kUnavailable, answer.text);
    workspace.check_out(workspace.best());
    workspace.add_try({.note = note,
                       .author = toolbox_.author,
                       .files = workspace.best().files,
                       .score = Score{.rival = workspace.best().id, .refusal = "unusable: " + answer.text}});
  }

  Toolbox toolbox_;  // Its host also counts as interrupted once the time is spent.
  const std::function<bool()> interrupted_;
  const AgentOptions& options_;
  const ModelClient::Say& say_;
  ModelClient client_;
  size_t tries_;  // In the workspace.
  Supervisor supervisor_;
  bool single_reply_;
  size_t room_;  // For a conversation, in bytes.
  RunState state_;
  search::Seconds start_{};
  Json messages_ = Json::array();
  std::string advice_;
  int idle_replies_ = 0;
  bool has_called_tools_ = false;
};

}  // namespace

RunState run_agent(const Toolbox& toolbox, const AgentOptions& options, const ModelClient::Say& say) {
  if ((options.context_tokens - options.reply_tokens) * kBytesPerToken < static_cast<int64_t>(kLeastRoom)) {
    fail(Cause::kBadInput, "a context of {} tokens leaves no room beside a reply of {}; lower --reply-tokens",
         options.context_tokens, options.reply_tokens);
  }
  return Agent(toolbox, options, say).run();
}

}  // namespace tilehound::evolve
