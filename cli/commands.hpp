// Each command prints its results to standard output, and throws Error for what stops it altogether.
#pragma once

#include "arguments.hpp"

namespace tilehound::cli {

Exit shapes_command(const Arguments& arguments);
Exit plan_command(const Arguments& arguments, const sources::Workload& workload);

Exit tune_command(const Arguments& arguments, const sources::Workload& workload);
Exit bench_command(const Arguments& arguments, const sources::Workload& workload);
Exit verify_command(const Arguments& arguments, const sources::Workload& workload);
Exit train_command(const Arguments& arguments, const sources::Workload& workload);

Exit explain_command(const Arguments& arguments, const sources::Workload& workload);
Exit emit_command(const Arguments& arguments, const sources::Workload& workload);

// Becomes the program, and so returns only if that cannot start.
Exit run_command(const Arguments& arguments);

Exit list_command(const Arguments& arguments);
Exit export_command(const Arguments& arguments, const sources::Workload& workload);
Exit merge_command(const Arguments& arguments);

Exit doctor_command(const Arguments& arguments);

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

}  // namespace tilehound::cli
