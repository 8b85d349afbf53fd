// Code that a test runs in another process:
//
//   const ChildCommand kEcho("echo", [](const std::vector<std::string>& arguments) { ...; return 0; });
//   Subprocess child({"echo", "argument"});
#pragma once

#include <string>
#include <vector>

namespace tilehound {

class ChildCommand {
 public:
  using Main = int (*)(const std::vector<std::string>& arguments);

  // At namespace scope, so that it is registered before main().
  ChildCommand(const std::string& name, Main main);

  // Null if there is none.
  static Main find(const std::string& name);
};

}  // namespace tilehound
