#include "search/wide.hpp"

#include <algorithm>
#include <cmath>
#include <list>
#include <thread>

#include "base/error.hpp"
#include "search/replay.hpp"
#include "search/report.hpp"

namespace tilehound::search {
namespace {

// Shares of the budget.
constexpr double kRefiningFrom = 0.6;
constexpr double kChoosingFrom = 0.88;

constexpr size_t kScreenedTogether = 24;
// Screening samples at most this many kernels more than once.
constexpr size_t kTimedWithCare = 6;
constexpr size_t kWideFinalists = 8;
constexpr size_t kTimedAfresh = 8;
// Enough to keep the compilers busy, and few enough that a new wish need not wait long.
constexpr size_t kMostCompiling = 48;
constexpr Seconds kSaveInterval{20};

jit::CubinPtr cubin_or_null(const PendingCubin& pending) {
  try {
    return pending.get();
  } catch (const Error& error) {
    if (error.cause() != Cause::kCompile) throw;
    return nullptr;
  }
}

// A kernel that is null is unfit.
std::vector<Verdict> screen_present(referee::Referee& referee, const Sheet& sheet,
                                    const std::vector<jit::CubinPtr>& kernels) {
  std::vector<jit::CubinPtr> present = kernels;
  std::erase(present, nullptr);
  const std::vector<Verdict> screened = referee.screen(*sheet.problem, sheet.target.objective, present);
  std::vector<Verdict> verdicts(kernels.size());
  for (size_t i = 0, next = 0; i < kernels.size(); ++i) {
    if (kernels[i]) verdicts[i] = screened.at(next++);
  }
  return verdicts;
}

// 0 for a kernel that is refused.
std::vector<double> screened_times(referee::Referee& referee, const Sheet& sheet,
                                   const std::vector<jit::CubinPtr>& kernels) {
  std::vector<double> times(kernels.size());
  std::ranges::transform(screen_present(referee, sheet, kernels), times.begin(), &Verdict::us);
  return times;
}

std::vector<PendingCubin> start_compiling(const Host& host, const Sheet& sheet,
                                          const std::vector<Config>& configs) {
  std::vector<PendingCubin> pending;
  for (const Config& config : configs)
    pending.push_back(host.compile(sheet.problem->program(sheet.target.device, config)));
  return pending;
}

std::vector<jit::CubinPtr> compile_all(const Host& host, const Sheet& sheet,
                                       const std::vector<Config>& configs) {
  std::vector<jit::CubinPtr> kernels;
  for (const PendingCubin& pending : start_compiling(host, sheet, configs))
    kernels.push_back(cubin_or_null(pending));
  return kernels;
}

Timing& timing_of(Sheet& sheet, const Config& config) {
  return *std::ranges::find(sheet.timings, config, &Timing::config);
}

Verdict verdict_of(double us) { return {us > 0 ? Outcome::kTimed : Outcome::kUnfit, us}; }

// Decides what is compiled next, by how much the problems want it.
class Foundry {
 public:
  struct Order {
    jit::Program program;
    PendingCubin cubin;  // Not valid until it is started.
    double demand = 0;
    bool harmful = false;  // It has cost a worker, which takes seconds, and is not run on other problems.

    bool is_ready() const { return cubin.valid() && cubin.wait_for(Seconds{0}) == std::future_status::ready; }
  };

  explicit Foundry(const Host& host) : host_(host) {}

  Order& order_for(const Sheet& sheet, const Config& config) {
    jit::Program program = sheet.problem->program(sheet.target.device, config);
    Order& order = orders_[program.source];
    order.program = std::move(program);
    return order;
  }

  // One for all problems that share their kernels.
  const std::vector<Candidate>& random_pool(const Sheet& sheet, size_t size) {
    const Config first = sheet.problem->rank(sheet.target, 1).at(0).config;
    std::vector<Candidate>& pool =
        pools_[sheet.problem->program(sheet.target.device, default_config(*first.family)).source];
    if (pool.empty())
      pool = first_guesses({.method = Method::kRandom}, {}, *sheet.problem, sheet.target, size);
    return pool;
  }

  // Queues the orders by the demand since the last call.
  void plan() {
    queue_.clear();
    for (auto& [source, order] : orders_) {
      if (const double demand = std::exchange(order.demand, 0); demand > 0 && !order.cubin.valid()) {
        queue_.emplace_back(demand, &order);
      }
    }
    std::ranges::stable_sort(queue_, {}, &std::pair<double, Order*>::first);
  }

  void feed() {
    std::erase_if(compiling_, [](const Order* order) { return order->is_ready(); });
    for (; !queue_.empty() && compiling_.size() < kMostCompiling; queue_.pop_back()) {
      Order* order = queue_.back().second;
      order->cubin = host_.compile(order->program);
      if (!order->is_ready()) compiling_.push_back(order);
    }
  }

 private:
  const Host& host_;
  std::map<std::string, Order> orders_;
  std::map<std::string, std::vector<Candidate>> pools_;
  std::vector<std::pair<double, Order*>> queue_;  // The most wanted last.
  std::vector<const Order*> compiling_;
};

struct Wish {
  Config config;
  Origin origin = Origin::kUnknown;
  double urgency = 0;
  Foundry::Order* order = nullptr;
};

// A strategy's search, as far as a sheet has the times for it.
class Guest {
 public:
  explicit Guest(Duellist duellist) : duellist_(duellist) {}

  // What it is waiting for; nothing once it has finished.
  std::vector<Config> wanted(const Sheet& sheet) {
    const auto is_missing = [&](const Config& config) { return sheet.find(config) == nullptr; };
    while (std::ranges::none_of(round_, is_missing)) {
      for (const Config& config : std::exchange(round_, {}))
        ledger_.record(config, verdict_of(sheet.find(config)->us));
      if (rounds_ == kRounds) return {};
      round_ = next_round(*duellist_.strategy, sheet, ledger_, rounds_++, duellist_.width);
    }
    std::vector<Config> missing;
    std::ranges::copy_if(round_, std::back_inserter(missing), is_missing);
    return missing;
  }

  const Ledger& ledger() const { return ledger_; }

 private:
  Duellist duellist_;
  Ledger ledger_;
  std::vector<Config> round_;
  int rounds_ = 0;
};

// One sheet's part of the search.
class Dig {
 public:
  Dig(Sheet& sheet, const WideOptions& options, Foundry& foundry)
      : sheet_(sheet), foundry_(foundry), guests_(options.guests.begin(), options.guests.end()) {
    for (const Timing& timing : sheet.timings) ledger_.record(timing.config, verdict_of(timing.us));
    const auto wish = [&](const Config& config, Origin origin, double urgency) {
      if (ledger_.has(config) || std::ranges::count(wishes_, config, &Wish::config) > 0) return;
      if (!objection_to(config, *sheet.problem, sheet.target).empty()) return;
      wishes_.push_back({config, origin, urgency, &foundry.order_for(sheet, config)});
    };
    double place = 0;
    for (const Candidate& each : sheet.problem->rank(sheet.target, options.ranked)) {
      wish(each.config, Origin::kModel, 1 / ++place);
    }
    if (const auto given = options.given.find(sheet.problem->text()); given != options.given.end()) {
      place = 0;
      for (const Config& config : given->second) wish(config, Origin::kGiven, 1 / ++place);
    }
    place = 0;
    for (const Candidate& each : foundry.random_pool(sheet, options.random)) {
      wish(each.config, Origin::kRandom, 0.5 / ++place);
    }
    std::ranges::stable_sort(wishes_, std::greater{}, &Wish::urgency);
  }

  // Times the most urgent wishes that are compiled, and asks for the others. Returns how many wishes it had.
  size_t advance(bool refining, referee::Referee& referee) {
    std::vector<Wish> wishes = guest_wishes();
    if (refining) std::ranges::move(neighbour_wishes(), std::back_inserter(wishes));
    wishes.insert(wishes.end(), wishes_.begin(), wishes_.end());
    std::vector<Wish> taken;
    std::vector<jit::CubinPtr> kernels;
    for (const Wish& wish : wishes) {
      wish.order->demand += wish.urgency;
      if (taken.size() == kScreenedTogether || !wish.order->is_ready()) continue;
      if (std::ranges::count(taken, wish.order, &Wish::order) > 0) continue;
      taken.push_back(wish);
      kernels.push_back(wish.order->harmful ? nullptr : cubin_or_null(wish.order->cubin));
    }
    if (taken.empty()) return wishes.size();

    const std::vector<Verdict> verdicts = screen_present(referee, sheet_, kernels);
    for (size_t i = 0; i < taken.size(); ++i) {
      taken[i].order->harmful |=
          verdicts[i].outcome == Outcome::kFault || verdicts[i].outcome == Outcome::kTimeout;
      sheet_.timings.push_back({.config = taken[i].config, .us = verdicts[i].us, .origin = taken[i].origin});
      ledger_.record(taken[i].config, verdicts[i]);
      std::erase_if(wishes_, [&](const Wish& wish) { return wish.order == taken[i].order; });
    }
    return wishes.size();
  }

  // Two more races choose the winner. Only then is it timed, with the runners-up and the guests' choices.
  void choose_winner(referee::Referee& referee, const Host& host) {
    std::vector<Config> fastest;
    for (const Ledger::Line& line : ledger_.standings()) {
      if (fastest.size() <= kTimedAfresh) fastest.push_back(line.config);
    }
    const std::vector<Config> finalists(fastest.begin(),
                                        fastest.begin() + std::min(kWideFinalists, fastest.size()));
    const std::vector<jit::CubinPtr> kernels = compile_all(host, sheet_, finalists);
    const std::vector<double> first = screened_times(referee, sheet_, kernels);
    const std::vector<double> second = screened_times(referee, sheet_, kernels);
    std::optional<size_t> best;
    for (size_t i = 0; i < finalists.size(); ++i) {
      if (first[i] * second[i] > 0 && (!best || first[i] * second[i] < first[*best] * second[*best]))
        best = i;
    }
    if (!best) return;

    for (Guest& guest : guests_) {
      guest.wanted(sheet_);
      const std::vector<Ledger::Line> standings = guest.ledger().standings();
      if (!standings.empty() && std::ranges::count(fastest, standings[0].config) == 0)
        fastest.push_back(standings[0].config);
    }
    std::erase(fastest, finalists[*best]);
    time_afresh(finalists[*best], fastest, referee, host);
  }

 private:
  std::vector<Wish> guest_wishes() {
    constexpr double kUrgency = 1000;
    std::vector<Wish> wishes;
    for (Guest& guest : guests_) {
      for (const Config& config : guest.wanted(sheet_)) {
        const auto own = std::ranges::find(wishes_, config, &Wish::config);
        const Origin origin = own == wishes_.end() ? Origin::kGiven : own->origin;
        wishes.push_back({config, origin, kUrgency, &foundry_.order_for(sheet_, config)});
      }
    }
    return wishes;
  }

  std::vector<Wish> neighbour_wishes() {
    // Problems take turns: each neighbour that one has had makes its next less urgent.
    constexpr double kFirstUrgency = 100;
    auto place = static_cast<double>(std::ranges::count(sheet_.timings, Origin::kNeighbour, &Timing::origin));
    std::vector<Wish> wishes;
    for (const Candidate& each :
         untried_neighbours(*sheet_.problem, sheet_.target, ledger_, [](const Config&) { return true; })) {
      wishes.push_back({each.config, Origin::kNeighbour, kFirstUrgency / ++place,
                        &foundry_.order_for(sheet_, each.config)});
    }
    return wishes;
  }

  // The winner is in every heat, and the others keep their ratio to it.
  void time_afresh(const Config& winner, std::span<const Config> others, referee::Referee& referee,
                   const Host& host) {
    double& winner_us = timing_of(sheet_, winner).fresh_us;
    do {
      std::vector<Config> heat{winner};
      for (; !others.empty() && heat.size() < kTimedWithCare; others = others.subspan(1))
        heat.push_back(others[0]);
      const std::vector<double> times = screened_times(referee, sheet_, compile_all(host, sheet_, heat));
      if (times[0] == 0) return;
      if (winner_us == 0) winner_us = times[0];
      for (size_t i = 1; i < heat.size(); ++i)
        timing_of(sheet_, heat[i]).fresh_us = winner_us * times[i] / times[0];
    } while (!others.empty());
    sheet_.winner = winner;
  }

  Sheet& sheet_;
  Foundry& foundry_;
  std::vector<Guest> guests_;
  Ledger ledger_;
  std::vector<Wish> wishes_;  // The most urgent first.
};

// Times `configs` beside the sheet's winner, on the scale of the winner's fresh time. Returns that of the
// winner now, and then theirs.
std::vector<double> time_beside_winner(Sheet& sheet, std::vector<Config> configs, Run& run,
                                       referee::Referee& referee, const Host& host) {
  configs.insert(configs.begin(), sheet.winner.value());
  std::vector<Config> distinct;
  for (const Config& config : configs) {
    if (std::ranges::count(distinct, config) == 0) distinct.push_back(config);
  }
  const std::vector<jit::CubinPtr> kernels = compile_all(host, sheet, distinct);
  const auto gpu = run.take_gpu();
  const std::vector<double> times = screened_times(referee, sheet, kernels);
  if (times[0] == 0)
    fail(Cause::kUnavailable, "the wide search's winner for {} is refused now", sheet.problem->label());

  std::vector<double> found;
  for (const Config& config : configs) {
    found.push_back(times[std::ranges::find(distinct, config) - distinct.begin()]);
    if (sheet.find(config) != nullptr) continue;
    sheet.timings.push_back(
        {.config = config, .us = sheet.best_us() * found.back() / times[0], .origin = Origin::kGiven});
  }
  return found;
}

std::vector<Duel> duel_on(Sheet& sheet, const std::vector<Duellist>& duellists, Run& run,
                          referee::Referee& referee, const Host& host) {
  std::vector<Config> choices;
  for (const auto& [strategy, width] : duellists) {
    Ledger ledger;
    for (int round = 0; round < kRounds; ++round) {
      const std::vector<Config> configs = next_round(*strategy, sheet, ledger, round, width);
      if (configs.empty()) continue;
      const std::vector<double> times = time_beside_winner(sheet, configs, run, referee, host);
      for (size_t i = 0; i < configs.size(); ++i) ledger.record(configs[i], verdict_of(times[i + 1]));
    }
    // As the runtime does when its first choices do not compile.
    const std::vector<Ledger::Line> standings = ledger.standings();
    choices.push_back(standings.empty() ? sheet.problem->general_config(sheet.target.device)
                                        : standings[0].config);
  }

  const std::vector<double> first = time_beside_winner(sheet, choices, run, referee, host);
  const std::vector<double> second = time_beside_winner(sheet, choices, run, referee, host);
  std::vector<Duel> duels;
  for (size_t i = 0; i < choices.size(); ++i) {
    const Duel& duel = duels.emplace_back(
        Duel{choices[i], std::sqrt(first[i + 1] * second[i + 1]), std::sqrt(first[0] * second[0])});
    timing_of(sheet, choices[i]).fresh_us = sheet.best_us() * duel.us / duel.winner_us;
  }
  return duels;
}

}  // namespace

void search_widely(Table& table, const WideOptions& options, referee::Referee& referee, const Host& host) {
  const Seconds start = host.clock();
  const auto past = [&](double share) {
    return host.interrupted() || host.clock() - start >= options.budget * share;
  };
  Foundry foundry(host);
  Seconds next_save = start + kSaveInterval;
  const auto tend = [&] {
    foundry.feed();
    if (host.clock() < next_save) return;
    options.save();
    next_save = host.clock() + kSaveInterval;
  };

  std::list<Dig> digs;
  for (Sheet& sheet : table.sheets) {
    if (!sheet.winner) digs.emplace_back(sheet, options, foundry);
  }
  for (bool refining = false; !past(kChoosingFrom);) {
    size_t wishes = 0;
    for (Dig& dig : digs) {
      if (!past(kChoosingFrom)) wishes += dig.advance(refining, referee);
      tend();
    }
    if (wishes == 0 && refining) break;
    refining = refining || wishes == 0 || past(kRefiningFrom);
    foundry.plan();
    foundry.feed();
    std::this_thread::sleep_for(std::chrono::milliseconds(host.compiles_at_once ? 0 : 20));
  }

  options.save();
  for (Dig& dig : digs) {
    if (!host.interrupted()) dig.choose_winner(referee, host);
  }
  options.save();
}

std::vector<std::vector<Duel>> hold_duels(Table& table, const std::vector<Duellist>& duellists,
                                          referee::Referee& referee, const Host& host) {
  std::vector<sources::Entry> entries;
  for (const Sheet& sheet : table.sheets) entries.push_back({sheet.problem});
  std::vector<std::vector<Duel>> duels(entries.size());
  Run run(host, entries, referee.device());
  run.for_each([&](size_t i) {
    Report unused{.entry = entries[i]};
    if (table.sheets[i].winner)
      attempt(unused, [&] { duels[i] = duel_on(table.sheets[i], duellists, run, referee, host); });
  });
  return duels;
}

}  // namespace tilehound::search
