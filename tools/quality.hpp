// How close a strategy comes to the best in a table.
#pragma once

#include "search/strategy.hpp"
#include "search/table.hpp"

namespace tilehound::search {

// What `tune` would screen in one round, if it had compiled everything.
std::vector<Config> next_round(const Strategy& strategy, const Sheet& sheet, const History& history,
                               int round, int width);

struct Quality {
  double share = 0;     // The speed of the config chosen over the table's best, as a geometric mean.
  double recorded = 0;  // The part of the configs tried that the table has.
  double worst = 0;     // The least share of any problem.
};

// A config that the table lacks uses up a place and gains nothing, so the share is too low if anything. Where
// it has none of those tried, the strategy's next choice that it has stands in.
Quality replayed_quality(const Strategy& strategy, const Table& table, int width);

// The same for a list of configs for each sheet, of which the first `width` are tried.
Quality replayed_quality(const std::function<std::vector<Config>(const Sheet&)>& list, const Table& table,
                         int width);

}  // namespace tilehound::search
