#include "evolve/inspection.hpp"

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <map>

#include "base/error.hpp"
#include "base/files.hpp"
#include "evolve/external.hpp"
#include "ops/fields.hpp"
#include "ops/trial.hpp"
#include "ops/workbench.hpp"

namespace tilehound::evolve {
namespace {

constexpr std::pair<std::string_view, std::string_view> kMetrics[] = {
    {"gpu__time_duration.sum", "time, alone and with cold caches"},
    {"gpc__cycles_elapsed.max", "cycles"},
    {"sm__cycles_active.avg", "cycles in which an SM is active"},
    {"launch__grid_size", "blocks"},
    {"launch__block_size", "threads"},
    {"launch__registers_per_thread", "registers"},
    {"launch__shared_mem_per_block_dynamic", "shared memory"},
    {"sm__pipe_tensor_cycles_active.avg.pct_of_peak_sustained_active", "tensor cores busy"},
    {"sm__inst_executed_pipe_xu.avg.pct_of_peak_sustained_active", "special functions and conversions busy"},
    {"sm__pipe_fma_cycles_active.avg.pct_of_peak_sustained_active", "FMA pipe busy"},
    {"sm__inst_issued.avg.pct_of_peak_sustained_active", "issue slots busy"},
    {"gpu__dram_throughput.avg.pct_of_peak_sustained_elapsed", "DRAM throughput"},
    {"lts__throughput.avg.pct_of_peak_sustained_elapsed", "L2 throughput"},
    {"l1tex__throughput.avg.pct_of_peak_sustained_active", "L1 and shared memory throughput"},
    {"lts__t_sector_hit_rate.pct", "L2 hits"},
    {"sm__warps_active.avg.pct_of_peak_sustained_active", "occupancy"}};
constexpr std::string_view kStallPrefix = "smsp__average_warps_issue_stalled_";
constexpr std::string_view kStallSuffix = "_per_issue_active.ratio";
constexpr size_t kStallsShown = 5;

// ncu quotes every cell.
std::vector<std::string_view> cells_of(std::string_view line) {
  const std::vector<std::string_view> pieces = split(line, '"');
  std::vector<std::string_view> cells;
  for (size_t i = 1; i < pieces.size(); i += 2) cells.push_back(pieces[i]);
  return cells;
}

std::string kernel_digest(const std::vector<std::string_view>& names,
                          const std::vector<std::string_view>& units,
                          const std::vector<std::string_view>& values) {
  std::string text;
  const auto column = [&](std::string_view name) {
    return static_cast<size_t>(std::ranges::find(names, name) - names.begin());
  };
  if (const size_t i = column("Kernel Name"); i < names.size()) text = formatted("{}\n", values[i]);
  for (const auto& [name, meaning] : kMetrics) {
    if (const size_t i = column(name); i < names.size())
      text += formatted("  {}: {} {}\n", meaning, values[i], units[i]);
  }

  std::multimap<double, std::string_view, std::greater<>> stalls;
  for (size_t i = 0; i < names.size(); ++i) {
    if (!names[i].starts_with(kStallPrefix) || !names[i].ends_with(kStallSuffix)) continue;
    std::string number(values[i]);
    std::erase(number, ',');
    stalls.emplace(
        std::atof(number.c_str()),
        names[i].substr(kStallPrefix.size(), names[i].size() - kStallPrefix.size() - kStallSuffix.size()));
  }
  std::vector<std::string> worst;
  for (const auto& [cycles, reason] : stalls) {
    if (worst.size() < kStallsShown) worst.push_back(formatted("{} {:.2f}", reason, cycles));
  }
  return text + formatted("  stalled cycles for each instruction: {}\n", join(worst, ", "));
}

}  // namespace

std::string compile_digest(std::string_view log) {
  std::string text;
  bool is_noise = false;
  for (std::string_view line : split(log, '\n')) {
    const auto has = [&](std::string_view part) { return line.find(part) != std::string::npos; };
    // A knob of 0 makes some loops empty, and the compiler warns of each, with indented lines to follow.
    if (!line.starts_with(' ')) is_noise = has("warning #186-D") || line.starts_with("Remark:");
    if (is_noise) continue;
    if (line.starts_with("ptxas info")) {
      if (!has("Compiling entry") && !has("Used ") && !has("(C7"))
        continue;  // C7xxx says why wgmma is serial.
      line.remove_prefix(line.find(':') + 1);
    }
    if (line.starts_with("ptxas  ")) line.remove_prefix(std::min(line.find('.') + 1, line.size()));
    if (!line.empty()) text += formatted("{}\n", line);
  }
  return text;
}

std::string profile_digest(const Problem& problem, const jit::Cubin& cubin, int gpu) {
  const ScratchFolder scratch;
  std::vector<std::string> words{"ncu", "--clock-control", "none", "--csv", "--page", "raw"};
  words.insert(words.end(), {"--kernel-name", "regex:^tilehound_"});
  for (const char* section : {"SpeedOfLight", "LaunchStats", "Occupancy", "ComputeWorkloadAnalysis",
                              "MemoryWorkloadAnalysis", "WarpStateStats"}) {
    words.insert(words.end(), {"--section", section});
  }
  words.insert(words.end(), {executable_path(), kProfileWorkerCommand, std::to_string(gpu), problem.text(),
                             scratch.write("kernel.cubin", cubin.image)});
  return formatted("Profile on {}:\n{}", problem.label(), digest_of_ncu_table(output_of(words)));
}

std::string digest_of_ncu_table(std::string_view output) {
  // The names, the units, and a row for each kernel.
  std::vector<std::vector<std::string_view>> rows;
  for (const std::string_view line : split(output, '\n')) {
    std::vector<std::string_view> cells = cells_of(line);
    if (rows.empty() ? line.starts_with("\"ID\"") : cells.size() == rows[0].size())
      rows.push_back(std::move(cells));
  }
  if (rows.size() < 3) fail(Cause::kUnavailable, "ncu measured no kernel: {}", output.substr(0, 500));
  std::string text;
  for (size_t i = 2; i < rows.size(); ++i) text += kernel_digest(rows[0], rows[1], rows[i]);
  return text;
}

int run_profile_worker(const std::vector<std::string>& arguments) try {
  Workbench workbench(parse_number<int>("the GPU", arguments.at(0)));
  const std::unique_ptr<Trial> trial = parse_problem(arguments.at(1))->trial(workbench);
  const jit::CubinPtr cubin = jit::make_cubin(read_file(arguments.at(2)));
  if (const std::string reason = trial->cannot_run(*cubin); !reason.empty())
    throw Error(Cause::kBadInput, reason);
  trial->fill_operands(1);
  trial->call (*cubin)(0);
  workbench.synchronize();
  return 0;
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}

}  // namespace tilehound::evolve
