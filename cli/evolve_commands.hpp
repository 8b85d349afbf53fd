// `evolve` and `mcp`, as in commands.hpp.
#pragma once

#include <memory>
#include <set>

#include "arguments.hpp"
#include "evolve/tools.hpp"
#include "jit/pool.hpp"

namespace tilehound::cli {

constexpr size_t kTerminalColumns = 80;

Exit evolve_init_command(const Arguments& arguments);
Exit evolve_notes_command(const Arguments& arguments);
Exit evolve_tool_command(const Arguments& arguments);
Exit evolve_score_command(const Arguments& arguments);
Exit evolve_batch_command(const Arguments& arguments);
Exit evolve_import_command(const Arguments& arguments);
Exit evolve_log_command(const Arguments& arguments);
Exit evolve_adopt_command(const Arguments& arguments);
Exit evolve_run_command(const Arguments& arguments);
Exit evolve_export_command(const Arguments& arguments);
Exit mcp_command(const Arguments& arguments);

// For a command that prints no rows.
void require_own_format(const Arguments& arguments, std::string_view command);

// This machine's compilers and GPU. Its host counts as interrupted once --budget is spent.
class LocalTools {
 public:
  explicit LocalTools(const Arguments& arguments);
  LocalTools(const LocalTools&) = delete;
  LocalTools& operator=(const LocalTools&) = delete;

  const evolve::Toolbox& toolbox() const { return toolbox_; }
  const evolve::Machine& machine() const { return toolbox_.machine; }

 private:
  jit::CompilePool& sandboxed_pool();

  jit::CompilePool pool_;
  std::set<std::string> warnings_;  // Each is shown once.
  std::unique_ptr<referee::Referee> referee_;
  evolve::Toolbox toolbox_;
};

}  // namespace tilehound::cli
