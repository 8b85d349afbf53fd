// Removes a secret from text that a server wrote.
#pragma once

#include <string>
#include <string_view>

namespace tilehound::evolve {

// With "[key]" wherever `key` occurs, plain or under any layers of the escapes of JSON, URLs and HTML.
// Strings in JSON stay well formed. The key is ASCII, and may be empty.
std::string redacted(std::string_view text, std::string_view key);

}  // namespace tilehound::evolve
