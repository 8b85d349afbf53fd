// main() of every test program. The same program is also its own child processes.
#include <gtest/gtest.h>

#include <cstdlib>
#include <string>

#include "jit/pool.hpp"
#include "support/child.hpp"
#include "support/environment.hpp"
#include "support/temp_folder.hpp"

#ifdef TILEHOUND_TESTS_LINK_REFEREE
#include "referee/referee.hpp"
#endif

int main(int argc, char** argv) {
  using namespace tilehound;

  const std::string command = argc > 1 ? argv[1] : "";
  if (command == jit::kCompileWorkerCommand) return jit::run_compile_worker();
#ifdef TILEHOUND_TESTS_LINK_REFEREE
  if (command == referee::kWorkerCommand) return referee::run_worker();
#endif
  if (const ChildCommand::Main child = ChildCommand::find(command)) return child({argv + 2, argv + argc});

  // Tests never touch the user's cache or database. TILEHOUND_TEST_CACHE keeps compiled kernels between runs.
  const TempFolder private_cache;
  const char* kept_cache = std::getenv("TILEHOUND_TEST_CACHE");
  const ScopedVariable cache("XDG_CACHE_HOME", kept_cache != nullptr && *kept_cache != '\0'
                                                   ? std::filesystem::absolute(kept_cache)
                                                   : private_cache.path());
  const ScopedVariable policy("TILEHOUND_POLICY", std::nullopt);
  const ScopedVariable database("TILEHOUND_DB", std::nullopt);

  ::testing::InitGoogleTest(&argc, argv);
  return RUN_ALL_TESTS();
}
