#include "evolve/model_client.hpp"

#include <algorithm>
#include <thread>

#include "base/error.hpp"
#include "evolve/http.hpp"
#include "evolve/redact.hpp"

namespace tilehound::evolve {
namespace {

constexpr int kRetries = 6;
constexpr search::Seconds kLongestPause{600};
constexpr size_t kQuotedBody = 400;
constexpr size_t kShortestSecret = 8;
constexpr const char* kNewerLimitName = "max_completion_tokens";

bool is_passing(long status) {
  return status == 0 || status == 408 || status == 409 || status == 429 || status >= 500;
}

bool says_too_long(const HttpResponse& response) {
  const auto has = [&](const char* words) { return response.body.find(words) != std::string::npos; };
  return response.status == 413 || (response.status == 400 && (has("context") || has("too long")));
}

}  // namespace

ModelClient::ModelClient(Endpoint endpoint, std::function<bool()> stop, Say say)
    : endpoint_(std::move(endpoint)),
      dialect_(find_dialect(endpoint_.api)),
      stop_(std::move(stop)),
      say_(std::move(say)) {
  std::string& url = endpoint_.url;
  if (url.find_first_of("@?#") != std::string::npos) {
    fail(Cause::kBadInput,
         "the endpoint may have no user, password or query; a key comes from the environment");
  }
  if (!url.starts_with("http://") && !url.starts_with("https://")) {
    fail(Cause::kBadInput, "the endpoint is \"{}\"; expected an address such as http://127.0.0.1:8080/v1",
         url);
  }
  if (std::ranges::any_of(endpoint_.key, [](char c) { return c <= ' ' || c > '~'; })) {
    fail(Cause::kBadInput, "the key has a blank, a line end or a character that is not ASCII");
  }
  while (url.ends_with('/')) url.pop_back();
  if (!url.ends_with(dialect_.path())) url += dialect_.path();
}

std::string ModelClient::without_key(std::string_view text) const {
  return endpoint_.key.size() < kShortestSecret ? std::string(text) : redacted(text, endpoint_.key);
}

void ModelClient::pause(search::Seconds time) const {
  const search::Seconds end = search::steady_time() + time;
  while (search::steady_time() < end && !stop_()) {
    std::this_thread::sleep_for(std::min(end - search::steady_time(), search::Seconds{0.05}));
  }
}

std::optional<ModelReply> ModelClient::ask(std::string_view system, const Json& messages, bool with_tools,
                                           int64_t most_tokens) {
  std::vector<std::string> headers = dialect_.headers(endpoint_.key);
  headers.emplace_back("Content-Type: application/json");
  for (int retry = 0; !stop_(); ++retry) {
    Json request = dialect_.request(system, messages, with_tools);
    request["model"] = endpoint_.model;
    request[limit_name_] = most_tokens;
    HttpResponse response = http_post(endpoint_.url, headers, json_text(request), endpoint_.patience, stop_);
    try {
      if (response.status == 200) {
        ModelReply reply = dialect_.parse(parse_untrusted(without_key(response.body)));
        reply.text = without_key(reply.text);  // It is joined from pieces.
        return reply;
      }
    } catch (const Json::exception&) {
      response = {.body = "this is no reply of the " + endpoint_.api + " API: " + response.body};
    }
    if (stop_()) break;

    const std::string trouble = (response.status != 0 ? formatted("HTTP {}: ", response.status) : "") +
                                redacted(response.body, endpoint_.key).substr(0, kQuotedBody);
    if (says_too_long(response)) throw ContextOverflow(trouble);
    if (response.status == 400 && limit_name_ != kNewerLimitName &&
        response.body.find(kNewerLimitName) != std::string::npos) {
      limit_name_ = kNewerLimitName;
      continue;
    }
    if (!is_passing(response.status) || retry >= kRetries || response.retry_after > kLongestPause) {
      fail(Cause::kUnavailable, "{} gave no reply{}: {}", without_key(endpoint_.url),
           retry > 0 ? formatted(" in {} attempts", retry + 1) : "", trouble);
    }
    const search::Seconds wait = std::max(response.retry_after, endpoint_.first_pause * (1 << retry));
    say_(formatted("{}; asking again in {:.0f} s", trouble, wait.count()));
    pause(wait);
  }
  return std::nullopt;
}

}  // namespace tilehound::evolve
