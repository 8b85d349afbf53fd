#include "jit/program.hpp"

#include <algorithm>
#include <vector>

#include "base/error.hpp"
#include "base/hash.hpp"

namespace tilehound::jit {
namespace {

// Drops `token` and the blanks before it, if the text begins so.
bool take_token(std::string_view& text, std::string_view token) {
  text.remove_prefix(std::min(text.find_first_not_of(" \t"), text.size()));
  if (!text.starts_with(token)) return false;
  text.remove_prefix(token.size());
  return true;
}

const std::string* find_header(const std::string& name, const std::map<std::string, std::string>& extra) {
  if (const auto found = extra.find(name); found != extra.end()) return &found->second;
  const auto found = embedded_files().find(name);
  return found == embedded_files().end() ? nullptr : &found->second;
}

}  // namespace

std::string_view quoted_include(std::string_view line) {
  const bool includes = take_token(line, "#") && take_token(line, "include") && take_token(line, "\"");
  return includes ? line.substr(0, line.find('"')) : "";
}

HeadersPtr collect_headers(std::string_view root, const std::map<std::string, std::string>& extra,
                           std::string_view prelude) {
  std::vector<std::string> pending = {std::string(root), std::string(prelude)};
  if (find_header(pending[0], extra) == nullptr)
    fail(Cause::kCompile, "there is no kernel file \"{}\"", root);

  Headers headers;
  while (!pending.empty()) {
    const std::string name = std::move(pending.back());
    pending.pop_back();
    // A missing file may be inside an #if for the host. If it is needed, the compiler says so, with the line.
    const std::string* text = find_header(name, extra);
    if (text == nullptr || !headers.files.emplace(name, *text).second) continue;
    for (const std::string_view line : split(*text, '\n')) {
      if (const std::string_view included = quoted_include(line); !included.empty())
        pending.emplace_back(included);
    }
  }

  std::string listing;
  for (const auto& [name, text] : headers.files) listing += formatted("{} {}\n", content_hash(text), name);
  headers.hash = content_hash(listing);
  return std::make_shared<const Headers>(std::move(headers));
}

CubinPtr make_cubin(std::string image, std::string config) {
  std::string hash = content_hash(image);
  return std::make_shared<const Cubin>(Cubin{std::move(image), std::move(hash), std::move(config)});
}

}  // namespace tilehound::jit
