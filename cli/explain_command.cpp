// explain: a kernel in words, its code, or the ladder that leads up to it.
#include <algorithm>
#include <cstdio>

#include "base/error.hpp"
#include "chosen.hpp"
#include "commands.hpp"
#include "console.hpp"
#include "emit/emit.hpp"
#include "evolve/sass.hpp"
#include "jit/compiler.hpp"
#include "jit/pool.hpp"
#include "listings.hpp"
#include "ops/guide.hpp"
#include "ops/operation.hpp"
#include "search/bench.hpp"

namespace tilehound::cli {
namespace {

void write_out(const std::string& text) { std::fwrite(text.data(), 1, text.size(), stdout); }

std::string heading(const Chosen& chosen) {
  return formatted("{} on {}, mode {}", chosen.entry.problem->label(), chosen.target.device.name,
                   objective_text(chosen.target.objective));
}

Row chosen_row(const Chosen& chosen) {
  Row row = entry_row(chosen.entry);
  append(row, target_row(chosen.target.objective, chosen.target.device.name));
  return row;
}

double teraflops(const Problem& problem, double us) { return us > 0 ? problem.flops() / us / 1e6 : 0; }

// ---- In words

struct Facts {
  Footprint footprint;  // Without threads if the operation has no guide.
  int registers = 0;
  std::vector<std::string> kernels;  // With their registers. A call need not launch all.
  int blocks_per_sm = 0;
  double limit_us = 0;
  bool limited_by_memory = false;
  double predicted_us = 0;
  double us = 0;  // Measured if possible, else predicted. 0 if neither.
};

int blocks_that_fit(const Footprint& footprint, int registers, const gpu::Device& device) {
  constexpr int kRegistersOnSm = 65536;
  constexpr int kRegisterUnit = 8;
  constexpr int kMostBlocks = 16;  // Some GPUs allow more.
  const int threads_on_sm = device.compute % 10 == 0 && device.compute < 120 ? 2048 : 1536;
  const int threads = (footprint.threads + 31) / 32 * 32;
  const int allotted = (std::max(registers, 1) + kRegisterUnit - 1) / kRegisterUnit * kRegisterUnit;
  return std::min({kRegistersOnSm / (allotted * threads), threads_on_sm / threads, kMostBlocks,
                   device.shared_per_sm / (footprint.shared_bytes + gpu::kReservedSharedBytes)});
}

Facts facts_of(const Chosen& chosen) {
  const Problem& problem = *chosen.entry.problem;
  const gpu::Device& device = chosen.target.device;
  Facts facts{.registers = jit::read_registers(*chosen.cubin, "tilehound_kernel").value_or(0),
              .limit_us = limit_us(problem, device),
              .limited_by_memory = problem.bytes() / device.sustained_bandwidth >
                                   problem.flops() / problem.relative_rate(device) / device.sustained_flops,
              .predicted_us = problem.profile(chosen.target, chosen.config).predicted_us};
  for (const std::string& name : evolve::kernels_in(*chosen.cubin))
    facts.kernels.push_back(formatted("{} ({})", name, jit::read_registers(*chosen.cubin, name).value_or(0)));
  if (problem.operation().guide != nullptr) {
    facts.footprint = guide_of(problem).footprint(problem, *chosen.cubin);
    facts.blocks_per_sm = blocks_that_fit(facts.footprint, facts.registers, device);
  }
  facts.us = chosen.comparison ? chosen.comparison->us : facts.predicted_us;
  return facts;
}

std::string time_text(const Chosen& chosen, const Facts& facts) {
  if (facts.us == 0) return "unknown; `tilehound bench` measures it";
  const Problem& problem = *chosen.entry.problem;
  std::string text = formatted("{} us, {}: {:.1f} TFLOP/s, {:.0f} GB/s", microseconds_text(facts.us),
                               chosen.comparison ? "measured when it was tuned" : "predicted",
                               teraflops(problem, facts.us), problem.bytes() / facts.us / 1e3);
  if (const Baseline* best = chosen.comparison ? best_baseline(*chosen.comparison) : nullptr) {
    text += formatted("; {:.3f}x {} ({} us)", speedup(*chosen.comparison), best->name,
                      microseconds_text(best->us));
  }
  return text;
}

std::string resources_text(const Facts& facts) {
  const Footprint& footprint = facts.footprint;
  if (footprint.threads == 0) return formatted("resources  {} registers a thread\n", facts.registers);
  return formatted(
      "work       {}\n"
      "resources  {} threads with {} registers each, and {} bytes of shared memory\n"
      "           room for {} on an SM{}\n",
      footprint.work, footprint.threads, facts.registers, footprint.shared_bytes,
      counted(facts.blocks_per_sm, "block"),
      footprint.cluster > 1 ? formatted("; clusters of {}", footprint.cluster) : "");
}

std::string description(const Chosen& chosen, const Facts& facts) {
  const Family& family = *chosen.config.family;
  Listing knobs{.columns = {{"knob"}, {"value", kRight}, {"meaning"}}};
  for (size_t i = 0; i < family.knobs.size(); ++i) {
    knobs.lines.push_back(
        {family.knobs[i].name, std::to_string(chosen.config.values[i]), family.knobs[i].meaning});
  }
  std::string text = formatted("{}: {}\n{}\n\n{}\n", heading(chosen), choice_text(chosen.choice),
                               short_config(to_string(chosen.config)), render(knobs, Format::kTable));
  text += resources_text(facts);
  if (facts.kernels.size() > 1)
    text += wrapped("kernels    ", "with their registers: " + join(facts.kernels, ", "), kTerminalColumns);
  text += formatted("time       {}\n", time_text(chosen, facts));
  text += formatted("limit      {} us, set by {} and a launch", microseconds_text(facts.limit_us),
                    facts.limited_by_memory ? "memory bandwidth" : "arithmetic");
  if (facts.us > 0) {
    text += formatted("; the {} time is {:.2f}x that", chosen.comparison ? "measured" : "predicted",
                      facts.us / facts.limit_us);
  }
  return printable(text + "\n");
}

Row facts_row(const Chosen& chosen, const Facts& facts) {
  Row row = chosen_row(chosen);
  append(row, {{"config", to_string(chosen.config)}, {"kernel", choice_name(chosen.choice)}});
  const Comparison comparison = chosen.comparison.value_or(Comparison{});
  std::vector<std::string> baselines;
  collect_baseline_names(comparison, baselines);
  append(row, comparison_row(comparison, baselines));
  const auto of_footprint = [&](int count) {
    return facts.footprint.threads > 0 ? Value(int64_t{count}) : Value();
  };
  append(row, {{"predicted_us", known(facts.predicted_us)},
               {"limit_us", facts.limit_us},
               {"limited_by", facts.limited_by_memory ? "memory" : "arithmetic"},
               {"threads", of_footprint(facts.footprint.threads)},
               {"registers", int64_t{facts.registers}},
               {"shared_bytes", of_footprint(facts.footprint.shared_bytes)},
               {"blocks_per_sm", of_footprint(facts.blocks_per_sm)},
               {"cluster", of_footprint(facts.footprint.cluster)},
               {"work", known(facts.footprint.work)}});
  return row;
}

// ---- As code

std::string code_of(const Chosen& chosen, std::string_view form) {
  if (form == "ptx") return jit::compile_to_ptx(chosen.program);
  return form == "sass" ? evolve::sass_listing(*chosen.cubin) : emit::source_listing(chosen.program);
}

void describe_kernels(const std::vector<Chosen>& kernels, const Arguments& arguments) {
  Listing listing;
  for (const Chosen& chosen : kernels) {
    const Facts facts = facts_of(chosen);
    if (arguments.format != Format::kTable) {
      Row& row = listing.rows.emplace_back(facts_row(chosen, facts));
      if (!arguments.show.empty()) row.emplace_back(arguments.show, code_of(chosen, arguments.show));
      continue;
    }
    if (&chosen != &kernels.front()) write_out("\n");
    write_out(arguments.show.empty() ? description(chosen, facts)
                                     : formatted("// {}\n// {}\n\n{}", heading(chosen),
                                                 to_string(chosen.config), code_of(chosen, arguments.show)));
  }
  print(listing, arguments.format);
}

// ---- The ladder

// The operation's own, or else from the family's defaults, a knob at a time.
std::vector<LadderStep> steps_towards(const Chosen& chosen) {
  const Problem& problem = *chosen.entry.problem;
  if (problem.operation().guide != nullptr) {
    if (auto steps = guide_of(problem).ladder(problem, chosen.target); !steps.empty()) return steps;
  }
  const Family& family = *chosen.config.family;
  LadderBuilder ladder(problem, chosen.target);
  ladder.start("defaults", "Every knob has its first value.", family.name);
  for (size_t i = 0; i < family.knobs.size(); ++i) {
    const Knob& knob = family.knobs[i];
    const std::string setting = formatted("{}={}", knob.name, chosen.config.values[i]);
    if (chosen.config.values[i] != knob.values.front()) ladder.add(setting, knob.meaning, setting);
  }
  return ladder.steps();
}

double rung_us(const search::Report& report) {
  if (report.status == search::Status::kMeasured) return report.comparison.us;
  return report.status == search::Status::kPredicted ? report.predicted_us : 0;
}

// The last step's meaning is its config.
std::string rung_remark(const search::Rung& rung) {
  if (!rung.step.obstacle.empty()) return "left out: " + rung.step.obstacle;
  if (rung.report.status == search::Status::kFailed) return "failed: " + rung.report.reason;
  return rung.report.status == search::Status::kNotReached ? "not reached" : short_config(rung.step.meaning);
}

std::string ratio_text(double ratio) { return ratio > 0 ? formatted("{:.2f}x", ratio) : "-"; }

Listing ladder_listing(const Chosen& chosen, const std::vector<search::Rung>& rungs, bool measured) {
  const Problem& problem = *chosen.entry.problem;
  const double limit = limit_us(problem, chosen.target.device);
  Listing listing{.columns = {{"step"},
                              {measured ? "us" : "predicted us", kRight},
                              {"TFLOP/s", kRight},
                              {"gain", kRight},
                              {"of limit", kRight},
                              {"what changes"}},
                  .summary = {heading(chosen) + ".",
                              measured ? "Each time is of a kernel that passed the referee's checks."
                                       : "Every time is predicted, and nothing was run."}};
  std::vector<std::string> baselines;
  for (const search::Rung& rung : rungs) collect_baseline_names(rung.report.comparison, baselines);

  const search::Report* previous = nullptr;
  for (const search::Rung& rung : rungs) {
    const search::Report& report = rung.report;
    const double us = rung_us(report);
    // A prediction says nothing about a measurement.
    const double gain =
        us > 0 && previous != nullptr && previous->status == report.status ? rung_us(*previous) / us : 0;
    if (us > 0) previous = &report;
    const bool guessed = measured && report.status == search::Status::kPredicted;
    listing.lines.push_back({rung.step.name, (guessed ? "predicted " : "") + microseconds_text(us),
                             us > 0 ? formatted("{:.1f}", teraflops(problem, us)) : "-", ratio_text(gain),
                             us > 0 ? formatted("{:.1f}%", 100 * limit / us) : "-", rung_remark(rung)});

    Row& row = listing.rows.emplace_back(chosen_row(chosen));
    append(row, {{"step", rung.step.name}, {"meaning", rung.step.meaning}, {"config", report.config}});
    append(row, comparison_row(report.comparison, baselines));
    append(row, {{"predicted_us", known(report.predicted_us)},
                 {"limit_us", limit},
                 {"gain", known(gain)},
                 {"status", rung.step.obstacle.empty() ? status_name(report.status) : "left_out"},
                 {"reason", known(rung.step.obstacle + report.reason)}});
  }
  if (const Baseline* best = best_baseline(rungs.back().report.comparison)) {
    listing.summary.push_back(formatted("Beside the last step, the best baseline ({}) took {} us.",
                                        best->name, microseconds_text(best->us)));
  }
  return listing;
}

Exit print_ladders(const std::vector<Chosen>& kernels, const Arguments& arguments) {
  // A GPU that is named is one to predict for.
  const bool measured = arguments.gpu.empty() && why_no_gpu().empty();
  const auto referee = measured ? start_referee(arguments, "explain") : nullptr;
  jit::CompilePool pool(arguments.jobs);
  const search::Host host = console_host("measuring", &pool);

  Exit status = Exit::kDone;
  Listing all;
  for (const Chosen& chosen : kernels) {
    std::vector<LadderStep> steps = steps_towards(chosen);
    steps.push_back({choice_name(chosen.choice), to_string(chosen.config), chosen.config});
    const std::vector<search::Rung> rungs =
        search::measure_ladder(chosen.entry, steps, chosen.target, referee.get(), host);
    clear_progress();
    const Listing listing = ladder_listing(chosen, rungs, measured);
    if (arguments.format == Format::kTable) {
      if (&chosen != &kernels.front()) write_out("\n");
      print(listing, Format::kTable);
    } else {
      all.rows.insert(all.rows.end(), listing.rows.begin(), listing.rows.end());
      all.summary.insert(all.summary.end(), listing.summary.begin(), listing.summary.end());
    }
    for (const search::Rung& rung : rungs) {
      if (rung.report.status != search::Status::kFailed) continue;
      note(formatted("{}: {}", rung.report.config, rung.report.reason));
      status = Exit::kFailed;
    }
    if (interrupted()) {
      note("interrupted");
      status = Exit::kFailed;
      break;
    }
  }
  print(all, arguments.format);
  return status;
}

}  // namespace

Exit explain_command(const Arguments& arguments, const sources::Workload& workload) {
  const auto [kernels, status] = choose_kernels(workload, arguments);
  if (arguments.ladder) return std::max(status, print_ladders(kernels, arguments));
  describe_kernels(kernels, arguments);
  return status;
}

}  // namespace tilehound::cli
