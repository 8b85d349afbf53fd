#include "wide.hpp"

#include <algorithm>
#include <list>
#include <random>
#include <thread>

#include "base/error.hpp"
#include "compile_queue.hpp"
#include "quality.hpp"
#include "search/replay.hpp"

namespace tilehound::search {
namespace {

// Shares of the budget.
constexpr double kRefiningFrom = 0.6;
constexpr double kChoosingUntil = 1.25;

constexpr size_t kScreenedTogether = 40;
// Screening samples at most this many kernels more than once.
constexpr size_t kTimedWithCare = 6;
constexpr size_t kWideFinalists = 8;
constexpr size_t kTimedAfresh = 8;
constexpr double kUrgent = 10000;  // As a priority.
constexpr Seconds kSaveInterval{60};

// 0 for a kernel that is refused.
std::vector<double> screened_times(referee::Referee& referee, const Host& host, const Sheet& sheet,
                                   const std::vector<Config>& configs) {
  const auto kernels = mapped(configs, [&](const Config& config) {
    return host.compile(sheet.problem->program(sheet.target.device, config));
  });
  return mapped(screen_pending(referee, *sheet.problem, sheet.target.objective, kernels), &Verdict::us);
}

Timing& timing_of(Sheet& sheet, const Config& config) {
  return *std::ranges::find(sheet.timings, config, &Timing::config);
}

struct Request {
  Config config;
  Origin origin = Origin::kUnknown;
  double priority = 0;
  CompileQueue::Kernel* kernel = nullptr;
};

// A strategy's search, as far as a sheet has the times for it.
class StrategyRun {
 public:
  explicit StrategyRun(ScoredStrategy scored) : scored_(std::move(scored)) {}

  // What it is waiting for; nothing once it has finished.
  std::vector<Config> wanted(const Sheet& sheet) {
    const auto is_missing = [&](const Config& config) { return sheet.find(config) == nullptr; };
    while (std::ranges::none_of(round_, is_missing)) {
      for (const Config& config : std::exchange(round_, {}))
        history_.record(config, recorded_verdict(sheet.find(config)));
      if (rounds_ == kRounds) return {};
      round_ = next_round(scored_.strategy, sheet, history_, rounds_++, scored_.width);
    }
    std::vector<Config> missing;
    std::ranges::copy_if(round_, std::back_inserter(missing), is_missing);
    return missing;
  }

  const History& history() const { return history_; }
  int width() const { return scored_.width; }

 private:
  ScoredStrategy scored_;
  History history_;
  std::vector<Config> round_;
  int rounds_ = 0;
};

// One sheet's part of the search.
class SheetSearch {
 public:
  SheetSearch(Sheet& sheet, const WideOptions& options, CompileQueue& compiler)
      : sheet_(sheet), compiler_(compiler), strategies_(options.scored.begin(), options.scored.end()) {
    for (const Timing& timing : sheet.timings) history_.record(timing.config, recorded_verdict(&timing));
    const auto request = [&](const Config& config, Origin origin, double priority) {
      if (history_.has(config) || std::ranges::count(requests_, config, &Request::config) > 0) return;
      if (!sheet.problem->cannot_implement(sheet.target, config).empty()) return;
      requests_.push_back({config, origin, priority, &compiler.kernel_for(sheet, config)});
    };
    double place = 0;
    for (const Candidate& each : sheet.problem->rank(sheet.target, options.ranked)) {
      request(each.config, Origin::kModel, 1 / ++place);
    }
    if (const auto given = options.given.find(sheet.problem->text()); given != options.given.end()) {
      place = 0;
      for (const Config& config : given->second) request(config, Origin::kGiven, 1 / ++place);
    }
    place = 0;
    for (const Candidate& each : compiler.random_pool(sheet, options.random)) {
      request(each.config, Origin::kRandom, 0.5 / ++place);
    }
    std::ranges::stable_sort(requests_, std::greater{}, &Request::priority);
  }

  // Adds all that it wants to the compilers' demand.
  std::vector<Request> ask(bool refining) {
    std::vector<Request> requests = strategy_requests();
    if (refining) std::ranges::move(neighbour_requests(), std::back_inserter(requests));
    requests.insert(requests.end(), requests_.begin(), requests_.end());
    for (const Request& request : requests) request.kernel->demand += request.priority;
    return requests;
  }

  // Times the most urgent requests that are compiled. Returns how many requests it had.
  size_t advance(bool refining, referee::Referee& referee) {
    const std::vector<Request> requests = ask(refining);
    std::vector<Request> taken;
    std::vector<PendingCubin> kernels;
    for (const Request& request : requests) {
      if (taken.size() == kScreenedTogether || !request.kernel->is_ready()) continue;
      if (std::ranges::count(taken, request.kernel, &Request::kernel) > 0) continue;
      taken.push_back(request);
      kernels.push_back(request.kernel->faulted ? PendingCubin() : request.kernel->cubin);
    }
    if (taken.empty()) return requests.size();
    const double anchor_us = add_anchor(kernels);
    if (kernels.empty()) return requests.size();

    std::vector<Verdict> verdicts =
        screen_pending(referee, *sheet_.problem, sheet_.target.objective, kernels);
    const double scale = anchor_us > 0 && verdicts.back().us > 0 ? anchor_us / verdicts.back().us : 1;
    for (size_t i = 0; i < taken.size(); ++i) {
      verdicts[i].us *= scale;
      if (sheet_.winner && verdicts[i].us > 0 && verdicts[i].us < sheet_.find(*sheet_.winner)->us) {
        sheet_.winner.reset();
        for (Timing& timing : sheet_.timings) timing.fresh_us = 0;
      }
      taken[i].kernel->faulted |=
          verdicts[i].outcome == Outcome::kFault || verdicts[i].outcome == Outcome::kTimeout;
      sheet_.timings.push_back({.config = taken[i].config, .us = verdicts[i].us, .origin = taken[i].origin});
      history_.record(taken[i].config, verdicts[i]);
      std::erase_if(requests_, [&](const Request& request) { return request.kernel == taken[i].kernel; });
    }
    return requests.size();
  }

  const Sheet& sheet() const { return sheet_; }

  // The leaders and the strategies' choices. If an earlier search chose the winner, only that and the choices
  // that are new since, or nothing.
  std::vector<Config> to_time_afresh() {
    std::vector<Config> configs = sheet_.winner ? std::vector<Config>{} : leaders(kTimedAfresh + 1);
    for (StrategyRun& strategy : strategies_) {
      strategy.wanted(sheet_);
      const std::vector<History::Entry> fastest_first = strategy.history().fastest_first();
      if (fastest_first.empty()) continue;
      const Config& choice = fastest_first[0].config;
      if (sheet_.find(choice)->fresh_us == 0 && std::ranges::count(configs, choice) == 0)
        configs.push_back(choice);
    }
    if (sheet_.winner && !configs.empty()) configs.push_back(*sheet_.winner);
    return configs;
  }

  // The winner is timed only after it has been chosen.
  void conclude(referee::Referee& referee, const Host& host) {
    const std::optional<Config> winner = sheet_.winner ? sheet_.winner : race_twice(referee, host);
    if (!winner) return;
    std::vector<Config> others = to_time_afresh();
    std::erase(others, *winner);
    time_afresh(*winner, others, referee, host);
  }

 private:
  std::vector<Config> leaders(size_t count) const {
    std::vector<Config> fastest = mapped(history_.fastest_first(), &History::Entry::config);
    fastest.resize(std::min(fastest.size(), count));
    return fastest;
  }

  std::optional<Config> race_twice(referee::Referee& referee, const Host& host) const {
    const std::vector<Config> finalists = leaders(kWideFinalists);
    const std::vector<double> first = screened_times(referee, host, sheet_, finalists);
    const std::vector<double> second = screened_times(referee, host, sheet_, finalists);
    std::optional<size_t> best;
    for (size_t i = 0; i < finalists.size(); ++i) {
      if (first[i] * second[i] > 0 && (!best || first[i] * second[i] < first[*best] * second[*best]))
        best = i;
    }
    return best ? std::optional(finalists[*best]) : std::nullopt;
  }

  // Appends the leader's kernel if the problem needs an anchor, and returns its time so far, or else 0. Until
  // that kernel is compiled, it leaves none to be timed.
  double add_anchor(std::vector<PendingCubin>& kernels) {
    const std::vector<History::Entry> fastest_first = history_.fastest_first();
    if (fastest_first.empty() || !needs_anchor(*sheet_.problem, sheet_.target.device)) return 0;
    CompileQueue::Kernel& leader = compiler_.kernel_for(sheet_, fastest_first[0].config);
    leader.demand += kUrgent;
    kernels.push_back(leader.cubin);
    if (!leader.is_ready()) kernels.clear();
    return fastest_first[0].verdict.us;
  }

  std::vector<Request> strategy_requests() {
    std::vector<Request> requests;
    for (StrategyRun& strategy : strategies_) {
      for (const Config& config : strategy.wanted(sheet_)) {
        const auto own = std::ranges::find(requests_, config, &Request::config);
        const Origin origin = own == requests_.end() ? Origin::kGiven : own->origin;
        requests.push_back(
            {config, origin, kUrgent / strategy.width(), &compiler_.kernel_for(sheet_, config)});
      }
    }
    return requests;
  }

  std::vector<Request> neighbour_requests() {
    // Problems take turns: each neighbour that one has had makes its next less urgent.
    constexpr double kFirstPriority = 100;
    auto place = static_cast<double>(std::ranges::count(sheet_.timings, Origin::kNeighbour, &Timing::origin));
    std::vector<Request> requests;
    for (const Candidate& each :
         untried_neighbours(*sheet_.problem, sheet_.target, history_, [](const Config&) { return true; })) {
      requests.push_back({each.config, Origin::kNeighbour, kFirstPriority / ++place,
                          &compiler_.kernel_for(sheet_, each.config)});
    }
    return requests;
  }

  // The winner is in every batch, and the others keep their ratio to it.
  void time_afresh(const Config& winner, std::span<const Config> others, referee::Referee& referee,
                   const Host& host) {
    double& winner_us = timing_of(sheet_, winner).fresh_us;
    do {
      std::vector<Config> batch{winner};
      for (; !others.empty() && batch.size() < kTimedWithCare; others = others.subspan(1))
        batch.push_back(others[0]);
      const std::vector<double> times = screened_times(referee, host, sheet_, batch);
      if (times[0] == 0) return;
      if (winner_us == 0) winner_us = times[0];
      for (size_t i = 1; i < batch.size(); ++i)
        timing_of(sheet_, batch[i]).fresh_us = winner_us * times[i] / times[0];
    } while (!others.empty());
    sheet_.winner = winner;
  }

  Sheet& sheet_;
  CompileQueue& compiler_;
  std::vector<StrategyRun> strategies_;
  History history_;
  std::vector<Request> requests_;  // The most urgent first.
};

}  // namespace

Table open_table(const std::filesystem::path& path, const std::vector<ProblemPtr>& problems,
                 const gpu::Device& device) {
  Table table = std::filesystem::exists(path) ? read_table(path) : Table{};
  for (Sheet& sheet : table.sheets) {
    if (sheet.target.device.name != device.name)
      fail(Cause::kBadInput, "{} is of {}, not of {}", path.string(), sheet.target.device.name, device.name);
    sheet.target.device = device;
  }
  auto texts = mapped(table.sheets, [](const Sheet& sheet) { return sheet.problem->text(); });
  for (const ProblemPtr& problem : problems) {
    if (std::ranges::count(texts, problem->text()) == 0) table.sheets.push_back({problem, {device, {}}});
  }
  return table;
}

std::vector<Sheet*> sheets_of(Table& table) {
  std::vector<Sheet*> sheets;
  for (Sheet& sheet : table.sheets) sheets.push_back(&sheet);
  return sheets;
}

bool search_widely(std::vector<Sheet*> sheets, const WideOptions& options, referee::Referee& referee,
                   const Host& host) {
  const Seconds start = host.clock();
  const auto past = [&](double share) {
    return host.interrupted() || host.clock() - start >= options.budget * share;
  };
  CompileQueue compiler(host);
  Seconds next_save = start + kSaveInterval;
  const auto feed_and_save = [&] {
    compiler.feed();
    if (host.clock() < next_save) return;
    options.save();
    next_save = host.clock() + kSaveInterval;
  };
  const auto fails = [&](const Sheet& sheet, const auto& step) {
    try {
      step();
      return false;
    } catch (const Error& error) {
      options.warn(formatted("{} is left out: {}", sheet.problem->text(), error.what()));
      return true;
    }
  };

  // If time runs out, it is not the last subjects that go without.
  std::ranges::shuffle(sheets, std::minstd_rand{});
  std::list<SheetSearch> searches;
  for (Sheet* sheet : sheets) fails(*sheet, [&] { searches.emplace_back(*sheet, options, compiler); });
  // The first pass is long, and the compilers must not wait for its end.
  searches.remove_if([&](SheetSearch& search) { return fails(search.sheet(), [&] { search.ask(false); }); });
  compiler.plan();
  const double end = options.chooses_winners ? options.choosing_from : 1;
  bool complete = false;
  for (bool refining = false; !complete && !past(end);) {
    size_t requests = 0;
    searches.remove_if([&](SheetSearch& search) {
      feed_and_save();
      return !past(end) && fails(search.sheet(), [&] { requests += search.advance(refining, referee); });
    });
    complete = requests == 0 && refining && !past(end);
    refining = refining || requests == 0 || past(kRefiningFrom * end);
    compiler.plan();
    compiler.feed();
    if (compiler.is_busy()) std::this_thread::sleep_for(std::chrono::milliseconds(20));
  }
  options.save();
  if (!options.chooses_winners || host.interrupted()) return complete && !host.interrupted();

  searches.remove_if([](SheetSearch& search) { return search.to_time_afresh().empty(); });
  // Those that an earlier run timed may not be in the cache.
  for (SheetSearch& search : searches) {
    for (const Config& config : search.to_time_afresh())
      host.compile(compiler.kernel_for(search.sheet(), config).program);
  }
  for (SheetSearch& search : searches) {
    complete = complete && !past(kChoosingUntil);
    if (!past(kChoosingUntil)) fails(search.sheet(), [&] { search.conclude(referee, host); });
  }
  options.save();
  return complete;
}

}  // namespace tilehound::search
