#include "evolve_arguments.hpp"

#include <CLI/CLI.hpp>

#include "base/files.hpp"
#include "evolve_commands.hpp"

namespace tilehound::cli {
namespace {

// Its rows are the lineage that it leaves.
template <Exit (*kCommand)(const Arguments&)>
Exit with_lineage(const Arguments& arguments) {
  const Exit status = kCommand(arguments);
  if (arguments.format == Format::kTable) return status;
  Arguments without_plot = arguments;
  without_plot.evolve.out.clear();
  evolve_log_command(without_plot);
  return status;
}

void add_model_options(CLI::App& run, EvolveArguments& arguments) {
  constexpr int64_t kLargestCount = int64_t{1} << 40;
  const auto add_count = [&](const char* name, int64_t& count, const char* help) {
    run.add_option(name, count, help)
        ->check(CLI::Range(int64_t{1}, kLargestCount).description(""))
        ->type_name("N");
  };
  run.add_option("--endpoint", arguments.agent.endpoint.url,
                 "The API's address, such as http://127.0.0.1:8080/v1")
      ->required()
      ->type_name("URL");
  run.add_option("--model", arguments.agent.endpoint.model, "The model's name there")->required();
  run.add_option("--api", arguments.agent.endpoint.api, "openai (default) or anthropic");
  run.add_option("--key-variable", arguments.key_variable,
                 "The environment variable with the key (default TILEHOUND_API_KEY)")
      ->type_name("NAME");
  run.add_flag("--single-reply", arguments.agent.single_reply,
               "For a model without tool calls: each reply is one try");
  add_count("--tries", arguments.agent.tries, "Stop after this many tries (default 20)");
  add_count("--max-tokens", arguments.agent.tokens,
            "Stop after this many tokens, read and written (default 5000000)");
  add_count("--context", arguments.agent.context_tokens,
            "Tokens that a conversation may have (default 64000)");
  add_count("--reply-tokens", arguments.agent.reply_tokens,
            "Tokens that a reply may have (default 8000, or a quarter of --context)");
}

}  // namespace

void add_evolve_commands(CLI::App& app, EvolveArguments& arguments, const SharedOptions& shared) {
  if (const std::string named = environment("TILEHOUND_WORKSPACE"); !named.empty())
    arguments.workspace = named;
  arguments.author = environment("TILEHOUND_AUTHOR");
  const auto add = [&](CLI::App& parent, const char* name, const char* help, Exit (*run)(const Arguments&)) {
    CLI::App& command = shared.command(parent, name, help, run);
    command
        .add_option("-w,--workspace", arguments.workspace,
                    "The workspace (default: TILEHOUND_WORKSPACE, else .)")
        ->type_name("DIR");
    return &command;
  };
  const auto add_author = [&](CLI::App* command) {
    command->add_option("--author", arguments.author,
                        "Who writes the tries, such as a model (default: TILEHOUND_AUTHOR)");
    shared.machine(*command);
  };
  const auto add_try = [&](CLI::App* command) {
    return command->add_option_function<int>(
        "--try", [&](int id) { arguments.chosen_try = id; }, "This version's try (default: the best)");
  };

  CLI::App& evolve = *app.add_subcommand("evolve", "Let an agent rewrite a kernel, under the referee");
  evolve.require_subcommand(1);

  CLI::App* init = add(evolve, "init", "Make a workspace", with_lineage<evolve_init_command>);
  shared.problems(*init);
  init->add_option("--from", arguments.from, "Start from this workspace's best version")
      ->excludes("--family")
      ->type_name("DIR");
  init->add_option("--name", arguments.name, "The new family's name (default: evolved)");
  init->add_option("--held-out", arguments.held_out, "Sources of at least ten problems that decide adoption")
      ->type_name("SOURCE");
  init->add_option("--notes", arguments.notes, "A folder of text for the agent to read; may be repeated")
      ->allow_extra_args(false)
      ->check(CLI::ExistingDirectory.description(""))
      ->type_name("DIR");

  add(evolve, "notes", "Name the folders of text that the agent may read, in place of any others",
      with_lineage<evolve_notes_command>)
      ->add_option("DIR", arguments.notes, "A folder; with none, the agent reads no folder of yours")
      ->check(CLI::ExistingDirectory.description(""));

  CLI::App* tool = add(evolve, "tool", "Call one of the agent's tools, or list them", evolve_tool_command);
  tool->add_option("WORD", arguments.words,
                   "The tool, then NAME=VALUE; NAME@FILE reads the value, and NAME@- standard input");
  add_author(tool);

  CLI::App* score =
      add(evolve, "score", "Check and time the working copy, or a batch", with_lineage<evolve_score_command>);
  score->add_option("-m,--note", arguments.note, "What was changed");
  score->add_option("--batch", arguments.batch, "Score this file instead; needs no workspace")
      ->type_name("FILE");
  score->add_option("-o,--out", arguments.out, "Where the scored batch goes (default: the same file)")
      ->needs("--batch")
      ->type_name("FILE");
  shared.budget(*score);
  add_author(score);

  CLI::App* batch = add(evolve, "batch", "Write the tries that wait for a GPU to a file",
                        with_lineage<evolve_batch_command>);
  batch->add_option("FILE", arguments.out, "The batch to write")->required();
  batch->add_flag("--held-out", arguments.exam, "Then also score the best version on the held-out problems");
  add_try(batch)->needs("--held-out");

  add(evolve, "import", "Bring a scored batch into the lineage", with_lineage<evolve_import_command>)
      ->add_option("FILE", arguments.batch, "What `evolve score --batch` wrote")
      ->required();

  add(evolve, "log", "Show the lineage", evolve_log_command)
      ->add_option("--plot", arguments.out, "Also draw it")
      ->type_name("FILE.svg");

  CLI::App* adopt =
      add(evolve, "adopt", "Make a version a family that tune searches, if it wins on the held-out problems",
          with_lineage<evolve_adopt_command>);
  add_try(adopt);
  shared.machine(*adopt);

  CLI::App* run =
      add(evolve, "run", "Let a language model make tries until a budget is spent", evolve_run_command);
  add_model_options(*run, arguments);
  shared.budget(*run);
  add_author(run);

  add(evolve, "export", "Print the scored tries as training examples, in JSON Lines", evolve_export_command);
  add_author(add(app, "mcp", "Offer a workspace's tools to a coding agent, over standard input and output",
                 mcp_command));
}

}  // namespace tilehound::cli
