// All that an agent can do. The shell, MCP and the built-in agent call the same tools.
#pragma once

#include <filesystem>
#include <string>
#include <string_view>
#include <vector>

#include "evolve/machine.hpp"
#include "evolve/workspace.hpp"

namespace tilehound::evolve {

struct Tool {
  struct Parameter {
    std::string_view name;
    enum Type { kText, kInteger } type = kText;
    enum Need { kRequired, kOptional } need = kRequired;
    std::string_view meaning;
  };
  struct Call;

  std::string_view name;
  std::string_view description;
  std::vector<Parameter> parameters;
  std::string (*run)(Call&) = nullptr;
};

const std::vector<Tool>& all_tools();

// Each tool's name, description and JSON Schema. The protocols differ in the key of the last.
Json tool_listing(const char* schema_key);

struct Answer {
  std::string text;
  bool failed = false;  // The agent's mistake, or something that this machine lacks.
  bool bad_input = false;
};

struct Toolbox {
  std::filesystem::path workspace;
  Machine machine;
  std::string author;                   // Recorded with each try.
  Warn warn = [](std::string_view) {};  // For the user, and not the agent.

  // A number may come as text. Throws only for what no other call would mend, such as a full disk.
  Answer call(std::string_view tool, const Json& arguments) const;
};

}  // namespace tilehound::evolve
