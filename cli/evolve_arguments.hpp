// The part of the command line that `evolve` and `mcp` have.
#pragma once

#include <filesystem>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "evolve/agent.hpp"

namespace CLI {
class App;
}

namespace tilehound::cli {

enum class Exit;
struct Arguments;

struct EvolveArguments {
  std::filesystem::path workspace = ".";
  std::string author;

  std::string name;
  std::string from;
  std::vector<std::string> held_out;
  std::vector<std::string> notes;

  std::string note;
  std::string batch;
  std::string out;
  bool exam = false;
  std::optional<int> chosen_try;
  std::vector<std::string> words;  // A tool's name, and its NAME=VALUE arguments.

  evolve::AgentOptions agent{.reply_tokens = 0};  // 0 until it is given.
  std::string key_variable;
};

// The parser's own ways to add a command, and the options that other commands have too.
struct SharedOptions {
  using Add = std::function<void(CLI::App&)>;
  std::function<CLI::App&(CLI::App& parent, const char* name, const char* help, Exit (*)(const Arguments&))>
      command;
  Add problems;  // SOURCE and what goes with it, --mode, --gpu, --family and --candidates.
  Add machine;   // --device and --jobs.
  Add budget;
};

void add_evolve_commands(CLI::App& app, EvolveArguments& arguments, const SharedOptions& shared);

}  // namespace tilehound::cli
