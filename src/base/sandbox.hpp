// Keeps code that handles untrusted input away from the host.
#pragma once

namespace tilehound {

// From now on this thread can only compute, and use the descriptors that are open. To it, no file exists.
// False where the kernel has no seccomp filters.
bool enter_sandbox();

}  // namespace tilehound
