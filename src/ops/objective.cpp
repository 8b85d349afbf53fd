#include "ops/objective.hpp"

#include "base/error.hpp"
#include "ops/fields.hpp"

namespace tilehound {

std::string_view to_string(Mode mode) {
  switch (mode) {
    case Mode::kMixed:
      return "mixed";
    case Mode::kOffline:
      return "offline";
    case Mode::kServer:
      return "server";
  }
  return "";
}

Mode parse_mode(std::string_view text) {
  for (const Mode mode : {Mode::kMixed, Mode::kOffline, Mode::kServer}) {
    if (text == to_string(mode)) return mode;
  }
  fail(Cause::kBadInput, "the mode is \"{}\"; expected mixed, offline or server", text);
}

std::string to_string(const Objective& objective) {
  if (objective.mode != Mode::kServer) return std::string(to_string(objective.mode));
  return formatted("server:gap_us={}", objective.gap_us);
}

Objective parse_objective(std::string_view text) {
  const Record record = parse_record(text);
  Objective objective{.mode = parse_mode(record.name)};
  for (const auto& [name, value] : parse_assignments(record.rest)) {
    if (name != "gap_us") fail(Cause::kBadInput, "an objective has no setting \"{}\"", name);
    objective.gap_us = parse_number<int>(name, value);
  }
  return objective;
}

}  // namespace tilehound
