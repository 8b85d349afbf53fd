#include <dlfcn.h>

#include <cerrno>
#include <cstdlib>
#include <map>
#include <system_error>

#include "base/files.hpp"
#include "support/child.hpp"
#include "support/environment.hpp"
#include "support/errors.hpp"
#include "support/fake_gpu.hpp"
#include "support/gpu.hpp"
#include "support/paths.hpp"
#include "support/temp_folder.hpp"

namespace tilehound {
namespace {

std::filesystem::path fake_gpu_folder() { return program_path("../lib/fake-gpu"); }

std::map<std::string, ChildCommand::Main>& child_commands() {
  static std::map<std::string, ChildCommand::Main> commands;
  return commands;
}

void set_variable(const std::string& name, const std::optional<std::string>& value) {
  if (value) {
    setenv(name.c_str(), value->c_str(), /*replace=*/1);
  } else {
    unsetenv(name.c_str());
  }
}

}  // namespace

ChildCommand::ChildCommand(const std::string& name, Main main) { child_commands().emplace(name, main); }

ChildCommand::Main ChildCommand::find(const std::string& name) {
  const auto found = child_commands().find(name);
  return found == child_commands().end() ? nullptr : found->second;
}

ScopedVariable::ScopedVariable(std::string name, const std::optional<std::string>& value)
    : name_(std::move(name)) {
  if (const char* previous = std::getenv(name_.c_str())) previous_ = previous;
  set_variable(name_, value);
}

ScopedVariable::~ScopedVariable() { set_variable(name_, previous_); }

::testing::AssertionResult fails_with(Cause cause, std::string_view text,
                                      const std::function<void()>& action) {
  try {
    action();
  } catch (const Error& error) {
    if (error.cause() == cause && std::string_view(error.what()).find(text) != std::string_view::npos) {
      return ::testing::AssertionSuccess();
    }
    return ::testing::AssertionFailure()
           << "it threw cause " << static_cast<int>(error.cause()) << ": " << error.what();
  }
  return ::testing::AssertionFailure() << "it threw nothing";
}

bool gpu_is_required() { return environment("TILEHOUND_REQUIRE_GPU") == "1"; }

std::string why_no_gpu() {
  try {
    gpu::driver();
  } catch (const Error& error) {
    return error.what();
  }
  return "the driver sees no GPU";
}

std::filesystem::path program_path(const std::filesystem::path& name) {
  return executable_path().parent_path() / name;
}

std::filesystem::path source_path(const std::filesystem::path& relative) {
  const std::filesystem::path bundle = executable_path().parent_path().parent_path();
  return (std::filesystem::exists(bundle / "run-tests") ? bundle : TILEHOUND_SOURCE_FOLDER) / relative;
}

TempFolder::TempFolder() {
  std::string pattern = std::filesystem::temp_directory_path() / "tilehound-test-XXXXXX";
  if (mkdtemp(pattern.data()) == nullptr) throw std::system_error(errno, std::generic_category(), pattern);
  path_ = std::filesystem::canonical(pattern);
}

TempFolder::~TempFolder() {
  std::error_code ignored;
  std::filesystem::remove_all(path_, ignored);
}

std::filesystem::path TempFolder::write(const std::filesystem::path& name, std::string_view bytes) const {
  write_file_atomically(path_ / name, bytes);
  return path_ / name;
}

ScopedVariable put_fake_gpu_on_path() {
  return {"LD_LIBRARY_PATH", fake_gpu_folder().string() + ":" + environment("LD_LIBRARY_PATH")};
}

FakeGpu& fake_gpu() {
  dlopen((fake_gpu_folder() / "libcuda.so.1").c_str(), RTLD_NOW);
  const SharedLibrary driver({"libcuda.so.1"}, "build the tests");
  return *reinterpret_cast<FakeGpu* (*)()>(driver.symbol("fake_gpu_state"))();
}

}  // namespace tilehound
