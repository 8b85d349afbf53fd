// Compiler outcomes on disk, one file each, under their job's key. Internal to this layer.
#pragma once

#include <optional>
#include <string>

#include "jit/nvrtc.hpp"

namespace tilehound::jit {

// Nothing if the entry is missing, unreadable or damaged.
std::optional<Compiled> read_cached(const std::string& key);

// Makes room by removing the entries that were used least recently. A failure only sets cache_warning().
void write_cached(const std::string& key, const Compiled& compiled);

}  // namespace tilehound::jit
