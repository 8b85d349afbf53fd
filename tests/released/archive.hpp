// What users stored with release b834ad9. Every later release must open it whole, so the archive never
// changes.
#pragma once

#include <stdexcept>

#include "cli/program.hpp"

namespace tilehound::cli {

// A new copy of its files.
class ReleasedFiles : public TempFolder {
 public:
  ReleasedFiles() {
    const Result tar = run_tool("tar", {"-xzf", test_data("released/b834ad9.tar.gz"), "-C", path()});
    if (tar.status != 0) throw std::runtime_error(tar.err);
  }
};

}  // namespace tilehound::cli
