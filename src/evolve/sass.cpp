#include "evolve/sass.hpp"

#include <algorithm>
#include <cstdlib>
#include <map>
#include <set>

#include "base/format.hpp"
#include "evolve/external.hpp"

namespace tilehound::evolve {
namespace {

constexpr size_t kLeastLoop = 24;  // Shorter ones mostly wait for a barrier.
constexpr size_t kOpcodesShown = 7;

bool is_instruction(std::string_view line) { return line.starts_with(' '); }
bool is_function(std::string_view line) { return !is_instruction(line) && !line.starts_with(".L"); }
bool is_predicated(std::string_view line) { return line.starts_with("  @"); }

// Without its predicate and modifiers. Empty for a label.
std::string_view opcode_of(std::string_view line) {
  if (!is_instruction(line)) return "";
  line.remove_prefix(is_predicated(line) ? line.find(' ', 2) + 1 : 2);
  return line.substr(0, line.find_first_of(". ;"));
}

bool is_product(std::string_view opcode) { return opcode.ends_with("MMA"); }

// Empty unless it is a branch.
std::string target_of(std::string_view line) {
  const size_t start = line.find("`(");
  if (opcode_of(line) != "BRA" || start == std::string::npos) return "";
  return formatted("{}:", line.substr(start + 2, line.find(')', start) - start - 2));
}

bool falls_through(std::string_view line) {
  const bool jumps = line.starts_with("  BRA `") || is_one_of(opcode_of(line), {"EXIT", "RET"});
  return !jumps || is_predicated(line);
}

// The tensor cores' come first, however few they are.
std::string census(const Sass& sass, size_t first, size_t end) {
  std::map<std::string_view, int> counts;
  int all = 0;
  for (size_t i = first; i < end; ++i) {
    if (!is_instruction(sass[i])) continue;
    ++counts[opcode_of(sass[i])];
    ++all;
  }
  std::vector<std::pair<std::string_view, int>> commonest(counts.begin(), counts.end());
  std::ranges::stable_sort(commonest, std::greater{},
                           [](const auto& each) { return std::pair(is_product(each.first), each.second); });
  commonest.resize(std::min(commonest.size(), kOpcodesShown));
  const auto counted = [](const auto& each) { return formatted("{} {}", each.second, each.first); };
  return formatted("{}: {}", all, join(commonest, ", ", counted));
}

// After setmaxnreg, this is more than the assembler reports.
int highest_register(const Sass& sass, size_t first, size_t end) {
  int highest = 0;
  for (size_t i = first; i < end; ++i) {
    const std::string& line = sass[i];
    for (size_t at = line.find('R', 1); at != std::string::npos; at = line.find('R', at + 1)) {
      if (line[at - 1] != 'U') highest = std::max(highest, std::atoi(line.c_str() + at + 1));
    }
  }
  return highest;
}

// The end of the loop that begins at the label in line `head`; 0 if none does. Only a branch that the head
// leads to counts: the assembler puts the retries of a wait after a function's end, and they too jump back.
size_t loop_end(const Sass& sass, size_t head, size_t function_end) {
  std::set<std::string> targets;
  size_t end = 0;
  bool reached = true;
  for (size_t i = head; i < function_end; ++i) {
    reached = reached || targets.contains(sass[i]);
    if (!reached) continue;
    if (std::string target = target_of(sass[i]); target == sass[head]) {
      end = i + 1;
    } else if (!target.empty()) {
      targets.insert(std::move(target));
    }
    reached = falls_through(sass[i]);
  }
  return end;
}

std::string function_outline(const Sass& sass, size_t first, size_t end) {
  std::string text = formatted("{} lines {} to {}\n", sass[first], first + 1, end);
  std::set<std::string> passed;
  std::set<std::string> heads;
  for (size_t i = first; i < end; ++i) {
    if (!is_instruction(sass[i])) passed.insert(sass[i]);
    if (std::string target = target_of(sass[i]); passed.contains(target)) heads.insert(std::move(target));
  }
  std::vector<size_t> open;  // The ends of the loops around a line.
  for (size_t head = first; head < end; ++head) {
    const size_t last = heads.contains(sass[head]) ? loop_end(sass, head, end) : 0;
    if (last < head + kLeastLoop) continue;
    std::erase_if(open, [&](size_t other) { return other <= head; });
    open.push_back(last);
    text += formatted("{}loop in lines {} to {}, up to R{}, of {}\n", std::string(2 * open.size(), ' '),
                      head + 1, last, highest_register(sass, head, last), census(sass, head, last));
  }
  return text;
}

bool is_landmark(std::string_view line) {
  const std::string_view opcode = opcode_of(line);
  return !is_instruction(line) || is_product(opcode) || opcode.starts_with("UTMA") ||
         opcode.starts_with("UBLK") ||
         is_one_of(opcode, {"WARPGROUP", "SYNCS", "BAR", "MEMBAR", "FENCE", "DEPBAR", "BRA", "EXIT"});
}

}  // namespace

std::vector<std::string> kernels_in(const jit::Cubin& cubin) {
  constexpr std::string_view kSection = ".text.";
  std::set<std::string> names;
  const std::string start = formatted("{}tilehound_", kSection);
  for (size_t at = cubin.image.find(start); at != std::string::npos; at = cubin.image.find(start, at + 1))
    names.emplace(cubin.image.c_str() + at + kSection.size());
  return {names.begin(), names.end()};
}

std::string sass_listing(const jit::Cubin& cubin) {
  const ScratchFolder scratch;
  return output_of({"nvdisasm", "--print-code", scratch.write("kernel.cubin", cubin.image)});
}

Sass disassemble(const jit::Cubin& cubin) {
  const std::string listing = sass_listing(cubin);
  Sass lines;
  for (std::string_view line : split(listing, '\n')) {
    const size_t address_end = line.find("*/");
    if (address_end != std::string::npos) {
      line.remove_prefix(std::min(line.find_first_not_of(' ', address_end + 2), line.size()));
      lines.push_back(formatted("  {}", line));
    } else if (line.ends_with(':') && !line.starts_with(".text")) {
      lines.emplace_back(line);
    }
  }
  return lines;
}

std::string outline(const Sass& sass) {
  std::string text;
  for (size_t first = 0, end = 1; first < sass.size(); first = end++) {
    while (end < sass.size() && !is_function(sass[end])) ++end;
    text += function_outline(sass, first, end);
  }
  return text;
}

std::string skeleton(const Sass& sass, size_t first, size_t last) {
  std::string text;
  for (size_t i = first - 1, end = first; i < last; i = end++) {
    while (end < last && !is_landmark(sass[i]) && !is_landmark(sass[end])) ++end;
    text += end == i + 1 ? formatted("{}\t{}\n", end, sass[i])
                         : formatted("{}\t    [{}]\n", i + 1, census(sass, i, end));
  }
  return text;
}

}  // namespace tilehound::evolve
