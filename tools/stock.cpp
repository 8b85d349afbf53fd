#include "stock.hpp"

#include <algorithm>
#include <random>

#include "base/error.hpp"
#include "ops/operation.hpp"
#include "search/report.hpp"

namespace tilehound::search {
namespace {

const Timing& fastest_of(const Sheet& sheet) {
  return *std::ranges::find(sheet.timings, sheet.best_us(), &Timing::truest_us);
}

}  // namespace

std::vector<std::string> time_stock_kernels(std::vector<Sheet*> sheets, Seconds budget,
                                            referee::Referee& referee, const Host& host) {
  const Seconds end = host.clock() + budget;
  std::erase_if(sheets, [](const Sheet* sheet) { return sheet->stock_us > 0 || sheet->best_us() == 0; });
  std::ranges::shuffle(sheets, std::minstd_rand{});
  const auto kernels = mapped(sheets, [&](const Sheet* sheet) {
    return host.compile(sheet->problem->program(sheet->target.device, fastest_of(*sheet).config));
  });

  std::vector<std::string> faults;
  for (size_t i = 0; i < sheets.size() && host.clock() < end && !host.interrupted(); ++i) {
    Sheet& sheet = *sheets[i];
    const Problem& problem = *sheet.problem;
    try {
      const referee::Judgement judged = referee.judge(problem, sheet.target.objective, {kernels[i].get()});
      if (!judged.winner)
        fail(Cause::kUnavailable, "{} was refused as {}", to_string(fastest_of(sheet).config),
             describe(judged.verdicts.at(0)));
      if (const Baseline* stock = untuned_baseline(problem.operation(), judged.comparison))
        sheet.stock_us = sheet.best_us() * stock->us / judged.comparison.us;
    } catch (const Error& error) {
      faults.push_back(formatted("{}: {}", problem.text(), error.what()));
    }
  }
  return faults;
}

}  // namespace tilehound::search
