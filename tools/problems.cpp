#include "problems.hpp"

#include <algorithm>
#include <cmath>
#include <optional>
#include <random>
#include <set>

#include "base/error.hpp"
#include "base/files.hpp"
#include "ops/fields.hpp"

namespace tilehound::search {
namespace {

constexpr double kLongestUs = 1500;
constexpr int kMostMisses = 1000;

// Calls `read` with each line that is neither blank nor a comment. A line that begins with a space goes on
// from the one before.
void for_each_line(const std::filesystem::path& path, const std::function<void(const std::string&)>& read) {
  const std::string text = read_file(path);
  std::vector<std::pair<int, std::string>> lines;
  for (int number = 0; std::string_view line : split(text, '\n')) {
    ++number;
    const bool goes_on = line.starts_with(' ') && !lines.empty();
    line.remove_prefix(std::min(line.find_first_not_of(' '), line.size()));
    if (line.empty() || line.starts_with('#')) continue;
    (goes_on ? lines.back() : lines.emplace_back(number, "")).second += line;
  }
  for (const auto& [number, line] : lines) {
    try {
      read(line);
    } catch (const Error& error) {
      fail(Cause::kBadInput, "{}:{}: {}", path.string(), number, error.what());
    }
  }
}

// The first braces of a pattern.
struct Braces {
  std::string before, inside, after;
};

std::optional<Braces> find_braces(const std::string& pattern) {
  const size_t open = pattern.find('{');
  if (open == std::string::npos) return std::nullopt;
  const size_t close = pattern.find_first_of("{}", open + 1);
  if (close == std::string::npos || pattern[close] == '{')
    fail(Cause::kBadInput, "a brace is not closed before the next one, or the end");
  return Braces{pattern.substr(0, open), pattern.substr(open + 1, close - open - 1),
                pattern.substr(close + 1)};
}

// The standard's distributions differ between libraries, and its generator does not.
std::string draw_one(std::string_view inside, std::mt19937& random) {
  const std::vector<std::string_view> choices = split(inside, '|');
  const std::string_view choice = choices.at(random() % choices.size());
  const size_t dots = choice.find("..");
  if (dots == std::string_view::npos) return std::string(choice);

  const std::vector<std::string_view> rest = split(choice.substr(dots + 2), '/');
  const int step = rest.size() > 1 ? parse_number<int>("a step", rest[1]) : 1;
  const int least = parse_number<int>("a range's start", choice.substr(0, dots));
  const int most = parse_number<int>("a range's end", rest[0]);
  if (step < 1 || least < step || most < least || least % step != 0 || most % step != 0)
    fail(Cause::kBadInput, "the range is {}; expected positive multiples of its step, in order", choice);
  const double share = std::ldexp(static_cast<double>(random()), -32);
  return std::to_string(step * static_cast<int>(least * std::pow((1.0 * most + step) / least, share) / step));
}

std::string draw_text(std::string pattern, std::mt19937& random) {
  while (const std::optional<Braces> braces = find_braces(pattern))
    pattern = braces->before + draw_one(braces->inside, random) + braces->after;
  return pattern;
}

void expand(const std::string& pattern, std::vector<std::string>& texts) {
  const std::optional<Braces> braces = find_braces(pattern);
  if (!braces) return texts.push_back(pattern);
  for (const std::string_view choice : split(braces->inside, '|'))
    expand(braces->before + std::string(choice) + braces->after, texts);
}

ProblemPtr draw_new(const std::string& pattern, std::mt19937& random, std::set<std::string>& taken) {
  static const gpu::Device yardstick = gpu::named_device("h100");
  for (int misses = 0; misses < kMostMisses; ++misses) {
    ProblemPtr problem = parse_problem(draw_text(pattern, random));
    if (limit_us(*problem, yardstick) <= kLongestUs && taken.insert(problem->text()).second) return problem;
  }
  fail(Cause::kBadInput, "{} gives too few different problems that take under {} µs", pattern, kLongestUs);
}

struct Recipe {
  std::string name;
  size_t practice = 0;
  size_t held_out = 0;
  bool has_stock = false;
  std::vector<std::string> patterns;
};

Recipe read_heading(std::string_view line) {
  const std::vector<std::string_view> words = split(line.substr(1, line.size() - 2), ' ');
  const bool has_stock = words.size() == 4 && words[3] == "stock";
  if (!line.ends_with(']') || (words.size() != 3 && !has_stock) || words[0].empty() ||
      words[0].find_first_not_of("abcdefghijklmnopqrstuvwxyz0123456789-") != std::string_view::npos)
    fail(Cause::kBadInput, "found {}; expected a heading such as [attention-paged 60 40]", line);
  return {std::string(words[0]), parse_number<size_t>("the practice count", words[1]),
          parse_number<size_t>("the held-out count", words[2]), has_stock};
}

}  // namespace

std::vector<Subject> draw_subjects(const std::filesystem::path& path,
                                   const std::vector<sources::Entry>& taken) {
  std::vector<Recipe> recipes;
  for_each_line(path, [&](const std::string& line) {
    if (line.starts_with('[')) {
      const Recipe recipe = read_heading(line);
      if (std::ranges::count(recipes, recipe.name, &Recipe::name) > 0)
        fail(Cause::kBadInput, "{} comes twice", recipe.name);
      return recipes.push_back(recipe);
    }
    if (recipes.empty()) fail(Cause::kBadInput, "a pattern needs a heading above it, such as [gemm 60 40]");
    std::mt19937 random;
    parse_problem(draw_text(line, random));  // So that most mistakes are told with their line.
    recipes.back().patterns.push_back(line);
  });

  std::set<std::string> texts;
  for (const sources::Entry& entry : taken) texts.insert(entry.problem->text());
  std::vector<Subject> subjects;
  for (const Recipe& recipe : recipes) {
    if (recipe.patterns.empty()) fail(Cause::kBadInput, "{}: {} has no pattern", path.string(), recipe.name);
    const auto draw = [&](size_t count, const std::string& seed) {
      std::seed_seq seeds(seed.begin(), seed.end());
      std::mt19937 random(seeds);
      std::vector<ProblemPtr> problems;
      while (problems.size() < count)
        problems.push_back(
            draw_new(recipe.patterns[problems.size() % recipe.patterns.size()], random, texts));
      return problems;
    };
    // These come first, so that they stay as they are when there is more practice.
    std::vector<ProblemPtr> held_out = draw(recipe.held_out, recipe.name + " held out");
    subjects.push_back(
        {recipe.name, draw(recipe.practice, recipe.name), std::move(held_out), recipe.has_stock});
  }
  return subjects;
}

std::vector<sources::Entry> read_layers(const std::filesystem::path& path) {
  std::vector<std::string> texts;
  for_each_line(path, [&](const std::string& line) { expand(line, texts); });
  sources::Workload workload = sources::read(texts, {});
  if (!workload.errors.empty()) fail(Cause::kBadInput, "{}: {}", path.string(), workload.errors[0]);
  if (!workload.unsupported.empty())
    fail(Cause::kBadInput, "{}: {}", path.string(), workload.unsupported[0].reason);
  return std::move(workload.entries);
}

}  // namespace tilehound::search
