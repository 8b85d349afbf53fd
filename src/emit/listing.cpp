#include "emit/listing.hpp"

#include <set>

#include "base/files.hpp"
#include "base/format.hpp"
#include "evolve/external.hpp"

namespace tilehound::emit {
namespace {

void append_expanded(std::string_view text, const jit::Headers& headers, std::set<std::string>& seen,
                     std::string& listing) {
  if (text.ends_with('\n')) text.remove_suffix(1);
  for (const std::string_view line : split(text, '\n')) {
    const auto header = headers.files.find(jit::quoted_include(line));
    if (header == headers.files.end()) {
      if (line != "#pragma once") listing.append(line).append("\n");
    } else if (seen.insert(header->first).second) {
      listing += formatted("// ==== {}\n", header->first);
      append_expanded(header->second, headers, seen, listing);
      listing += formatted("// ==== end of {}\n", header->first);
    }
  }
}

}  // namespace

std::string source_listing(const jit::Program& program) {
  std::string listing;
  std::set<std::string> seen;
  append_expanded(program.source, *program.headers, seen, listing);
  return listing;
}

std::string sass_listing(const jit::Cubin& cubin) {
  const evolve::ScratchFolder scratch;
  write_file_atomically(scratch / "kernel.cubin", cubin.image);
  return evolve::output_of({"nvdisasm", "--print-code", scratch / "kernel.cubin"});
}

}  // namespace tilehound::emit
