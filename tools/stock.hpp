// Times the kernels that programs get without tilehound, so that a policy can learn when it beats them.
#pragma once

#include "referee/referee.hpp"
#include "search/run.hpp"
#include "search/table.hpp"

namespace tilehound::search {

// Gives Sheet::stock_us to those that lack it, as far as the budget allows. Each is timed beside its sheet's
// fastest kernel, which is thereby checked. Returns what went wrong.
std::vector<std::string> time_stock_kernels(std::vector<Sheet*> sheets, Seconds budget,
                                            referee::Referee& referee, const Host& host);

}  // namespace tilehound::search
