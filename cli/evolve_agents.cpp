// `evolve run`, `evolve export` and `mcp`.
#include <cstdio>
#include <iostream>

#include "base/error.hpp"
#include "base/files.hpp"
#include "console.hpp"
#include "evolve/mcp.hpp"
#include "evolve/prompts.hpp"
#include "evolve_commands.hpp"

namespace tilehound::cli {

Exit evolve_run_command(const Arguments& arguments) {
  const EvolveArguments& given = arguments.evolve;
  evolve::AgentOptions options = given.agent;
  options.time = arguments.budget;
  options.endpoint.key =
      environment(given.key_variable.empty() ? "TILEHOUND_API_KEY" : given.key_variable.c_str());
  // The value is not quoted: it may be the key itself.
  if (!given.key_variable.empty() && options.endpoint.key.empty()) {
    fail(Cause::kBadInput, "--key-variable must name an environment variable that is set");
  }
  if (options.reply_tokens == 0)
    options.reply_tokens = std::min(evolve::AgentOptions{}.reply_tokens, options.context_tokens / 4);

  // The agent keeps the time itself, across runs.
  Arguments untimed = arguments;
  untimed.budget.reset();
  if (given.author.empty()) untimed.evolve.author = options.endpoint.model;
  const LocalTools tools(untimed);
  if (!tools.machine().referee)
    note("there is no GPU here, so tries are compiled and left for `evolve batch`");
  catch_interrupts();
  const evolve::RunState state = evolve::run_agent(tools.toolbox(), options, note);

  evolve_log_command(arguments);
  note(formatted("{}, after {} tokens and {}",
                 state.spent_budget.empty() ? "interrupted; the same command resumes"
                                            : "the budget of " + state.spent_budget + " is spent",
                 state.tokens, duration_text(search::Seconds{state.seconds})));
  return state.spent_budget.empty() ? Exit::kFailed : Exit::kDone;
}

Exit evolve_export_command(const Arguments& arguments) {
  require_own_format(arguments, "evolve export, which prints JSON Lines,");
  std::fputs(evolve::training_examples(evolve::Workspace(arguments.evolve.workspace, note)).c_str(), stdout);
  return Exit::kDone;
}

Exit mcp_command(const Arguments& arguments) {
  require_own_format(arguments, "mcp");
  note(formatted("serving the tools of {}", evolve::Workspace(arguments.evolve.workspace).task().name));
  evolve::serve_mcp(LocalTools(arguments).toolbox(), TILEHOUND_VERSION, std::cin, std::cout);
  return Exit::kDone;
}

}  // namespace tilehound::cli
