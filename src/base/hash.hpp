#pragma once

#include <string>
#include <string_view>

namespace tilehound {

// 32 hex digits that name `bytes`. Stored in databases, so the function never changes.
std::string content_hash(std::string_view bytes);

}  // namespace tilehound
