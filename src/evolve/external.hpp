// Other programs (diff, git, the disassembler, the profiler), run with no shell.
#pragma once

#include <filesystem>
#include <string>
#include <string_view>
#include <vector>

namespace tilehound::evolve {

// A new folder that only this user can enter, and that is removed with all that it holds.
class ScratchFolder {
 public:
  ScratchFolder();
  ScratchFolder(const ScratchFolder&) = delete;
  ScratchFolder& operator=(const ScratchFolder&) = delete;
  ~ScratchFolder();

  std::filesystem::path operator/(std::string_view name) const { return path_ / name; }
  // Returns the new file's path.
  std::filesystem::path write(std::string_view name, std::string_view bytes) const;

 private:
  std::filesystem::path path_;
};

// Returns what it printed, on both streams. The program is on the PATH or in a CUDA toolkit. Throws
// Cause::kUnavailable if it is missing, ends with a status above `worst_status`, or takes more than two
// minutes.
std::string output_of(const std::vector<std::string>& words, std::string_view input = "",
                      int worst_status = 0);

}  // namespace tilehound::evolve
