#pragma once

#include <gtest/gtest.h>

#include <functional>
#include <string_view>

#include "base/error.hpp"

namespace tilehound {

// For EXPECT_TRUE: `action` throws an Error with this cause, whose message contains `text`.
::testing::AssertionResult fails_with(Cause cause, std::string_view text,
                                      const std::function<void()>& action);

}  // namespace tilehound
