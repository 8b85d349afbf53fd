#pragma once

namespace tilehound::referee {

// How many processes compute on this GPU besides this one and its one running worker; 0 if NVML cannot tell.
// In a container NVML's process ids are not ours, so processes are counted and not identified.
int count_other_users(int ordinal);

}  // namespace tilehound::referee
