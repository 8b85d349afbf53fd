// Mends a database in which some winners' cubins are damaged.
#pragma once

#include "db/database.hpp"

namespace tilehound::search {

// Compiles the winner's config again. If that gives the very kernel that was verified, it is stored, and the
// result is true. Otherwise the winner is removed, and a search of its problem chooses again.
bool repair(const db::Winner& damaged, db::Database& database);

}  // namespace tilehound::search
