#include "evolve/http.hpp"

#include <curl/curl.h>

#include <array>
#include <memory>

#include "base/error.hpp"
#include "base/library.hpp"

// clang-format off
#define TILEHOUND_CURL_ENTRIES(X) \
  X(curl_global_init) X(curl_easy_init) X(curl_easy_cleanup) X(curl_easy_setopt) X(curl_easy_getinfo) \
  X(curl_easy_perform) X(curl_easy_strerror) X(curl_slist_append) X(curl_slist_free_all)
// clang-format on

namespace tilehound::evolve {
namespace {

constexpr size_t kLargestResponse = 16 << 20;
constexpr long kConnectSeconds = 30;

struct Curl {
  TILEHOUND_CURL_ENTRIES(TILEHOUND_DECLARE_ENTRY)
};

const Curl& curl() {
  static const Curl loaded = [] {
    const SharedLibrary library({"libcurl.so.4", "libcurl-gnutls.so.4"},
                                "reaching a model needs libcurl: install libcurl4");
    Curl table;
    TILEHOUND_CURL_ENTRIES(TILEHOUND_LOAD_ENTRY)
    table.curl_global_init(CURL_GLOBAL_DEFAULT);
    return table;
  }();
  return loaded;
}

size_t collect_body(char* bytes, size_t /*one*/, size_t count, void* body) {
  std::string& text = *static_cast<std::string*>(body);
  return text.append(bytes, count).size() > kLargestResponse ? 0 : count;
}

int poll_stop(void* stop, curl_off_t, curl_off_t, curl_off_t, curl_off_t) {
  return (*static_cast<const std::function<bool()>*>(stop))() ? 1 : 0;
}

bool is_loopback(std::string_view url) {
  url.remove_prefix(url.find("://") + 3);
  const std::string_view host = url.substr(0, url.find_first_of(":/"));
  return host == "localhost" || host == "127.0.0.1" || url.starts_with("[::1]");
}

}  // namespace

HttpResponse http_post(const std::string& url, const std::vector<std::string>& headers,
                       const std::string& body, search::Seconds limit, const std::function<bool()>& stop) {
  const std::unique_ptr<CURL, decltype(Curl::curl_easy_cleanup)> handle(curl().curl_easy_init(),
                                                                        curl().curl_easy_cleanup);
  if (!handle) fail(Cause::kUnavailable, "libcurl could not start");
  // Without an empty Expect, a large body waits for a go-ahead that many servers never give.
  const std::unique_ptr<curl_slist, decltype(Curl::curl_slist_free_all)> list(
      curl().curl_slist_append(nullptr, "Expect:"), curl().curl_slist_free_all);
  for (const std::string& header : headers) curl().curl_slist_append(list.get(), header.c_str());

  HttpResponse response;
  std::array<char, CURL_ERROR_SIZE> detail{};
  const auto set = [&](CURLoption option, auto value) {
    curl().curl_easy_setopt(handle.get(), option, value);
  };
  set(CURLOPT_URL, url.c_str());
  if (is_loopback(url)) set(CURLOPT_PROXY, "");
  set(CURLOPT_HTTPHEADER, list.get());
  set(CURLOPT_POSTFIELDS, body.c_str());
  set(CURLOPT_NOSIGNAL, 1L);
  set(CURLOPT_CONNECTTIMEOUT, kConnectSeconds);
  set(CURLOPT_TIMEOUT_MS, static_cast<long>(1000 * limit.count()) + 1);
  set(CURLOPT_ERRORBUFFER, detail.data());
  set(CURLOPT_WRITEFUNCTION, collect_body);
  set(CURLOPT_WRITEDATA, &response.body);
  set(CURLOPT_NOPROGRESS, 0L);
  set(CURLOPT_XFERINFOFUNCTION, poll_stop);
  set(CURLOPT_XFERINFODATA, &stop);

  if (const CURLcode code = curl().curl_easy_perform(handle.get()); code != CURLE_OK) {
    return {.body = detail[0] != '\0' ? detail.data() : curl().curl_easy_strerror(code)};
  }
  curl_off_t seconds = 0;
  curl().curl_easy_getinfo(handle.get(), CURLINFO_RESPONSE_CODE, &response.status);
  curl().curl_easy_getinfo(handle.get(), CURLINFO_RETRY_AFTER, &seconds);
  response.retry_after = std::chrono::seconds(seconds);
  return response;
}

}  // namespace tilehound::evolve
