// The only code in tilehound that uses the network. libcurl is loaded on first use.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "search/pace.hpp"

namespace tilehound::evolve {

struct HttpResponse {
  long status = 0;   // 0 if there was no whole response.
  std::string body;  // With status 0, what went wrong.
  search::Seconds retry_after{0};
};

// Follows no redirect, so the headers reach no other host. Gives up after `limit`, or once `stop` is true.
// Throws Cause::kUnavailable if libcurl is missing.
HttpResponse http_post(const std::string& url, const std::vector<std::string>& headers,
                       const std::string& body, search::Seconds limit, const std::function<bool()>& stop);

}  // namespace tilehound::evolve
