// The runtime never prints: its warnings go to the caller's callback, each one once.
#pragma once

#include <tilehound/tilehound.h>

#include <mutex>
#include <set>
#include <string>

namespace tilehound::runtime {

class Warnings {
 public:
  Warnings(tilehound_warning_callback callback, void* user_data)
      : callback_(callback), user_data_(user_data) {}

  // Thread-safe.
  void once(const std::string& message) {
    if (callback_ == nullptr) return;
    const std::lock_guard lock(mutex_);
    if (given_.insert(message).second) callback_(message.c_str(), user_data_);
  }

 private:
  tilehound_warning_callback callback_;
  void* user_data_;
  std::mutex mutex_;
  std::set<std::string> given_;
};

}  // namespace tilehound::runtime
