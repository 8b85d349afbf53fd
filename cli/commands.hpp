// Each command prints its results to standard output, and throws Error for what stops it altogether.
#pragma once

#include "arguments.hpp"

namespace tilehound::cli {

Exit shapes_command(const Arguments& arguments);
Exit plan_command(const Arguments& arguments);

Exit tune_command(const Arguments& arguments);
Exit bench_command(const Arguments& arguments);
Exit verify_command(const Arguments& arguments);
Exit train_command(const Arguments& arguments);

Exit explain_command(const Arguments& arguments);
Exit emit_command(const Arguments& arguments);

// Becomes the program, and so returns only if that cannot start.
Exit run_command(const Arguments& arguments);

Exit list_command(const Arguments& arguments);
Exit export_command(const Arguments& arguments);
Exit merge_command(const Arguments& arguments);

Exit doctor_command(const Arguments& arguments);

}  // namespace tilehound::cli
