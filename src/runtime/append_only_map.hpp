// A hash map of fixed capacity, whose readers take no lock.
#pragma once

#include <atomic>
#include <bit>
#include <deque>
#include <mutex>
#include <vector>

namespace tilehound::runtime {

// Key has operator== and hash(). Entries never change, move or go away, which is what makes reading safe.
template <class Key, class Value>
class AppendOnlyMap {
 public:
  // At most half of the slots fill, so every probe ends.
  explicit AppendOnlyMap(size_t capacity) : capacity_(capacity), slots_(std::bit_ceil(2 * capacity)) {}

  const Value* find(const Key& key) const {
    const Entry* entry = probe(key).entry;
    return entry != nullptr ? &entry->value : nullptr;
  }

  // Does nothing if the key is there already, or the map is full.
  void insert(const Key& key, const Value& value) {
    const std::lock_guard lock(writer_);
    const Place place = probe(key);
    if (place.entry != nullptr || entries_.size() == capacity_) return;
    entries_.push_back({key, value});
    slots_[place.slot].store(&entries_.back(), std::memory_order_release);
  }

 private:
  struct Entry {
    Key key;
    Value value;
  };
  struct Place {
    size_t slot;
    const Entry* entry;  // Null if the slot is free.
  };

  Place probe(const Key& key) const {
    const size_t mask = slots_.size() - 1;
    for (size_t slot = key.hash() & mask;; slot = (slot + 1) & mask) {
      const Entry* entry = slots_[slot].load(std::memory_order_acquire);
      if (entry == nullptr || entry->key == key) return {slot, entry};
    }
  }

  size_t capacity_;
  std::vector<std::atomic<const Entry*>> slots_;
  std::mutex writer_;
  std::deque<Entry> entries_;
};

}  // namespace tilehound::runtime
