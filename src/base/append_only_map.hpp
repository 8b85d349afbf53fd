// A hash map of fixed capacity, whose readers take no lock.
#pragma once

#include <atomic>
#include <bit>
#include <cstdlib>
#include <deque>
#include <memory>
#include <mutex>

#include "base/hash.hpp"

namespace tilehound {

// Key is a whole number, or has operator== and hash(). Entries never change, move or go away, which is what
// makes reading safe.
template <class Key, class Value>
class AppendOnlyMap {
 public:
  // At most half of the slots fill, so every probe ends.
  explicit AppendOnlyMap(size_t capacity)
      : capacity_(capacity),
        mask_(std::bit_ceil(2 * capacity) - 1),
        slots_(static_cast<const Entry**>(std::calloc(mask_ + 1, sizeof(Entry*)))) {
    if (!slots_) throw std::bad_alloc();
  }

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
    std::atomic_ref(slots_[place.slot]).store(&entries_.back(), std::memory_order_release);
  }

 private:
  struct Entry {
    Key key;
    Value value;
  };
  struct Free {
    void operator()(void* memory) const { std::free(memory); }
  };

  struct Place {
    size_t slot;
    const Entry* entry;  // Null if the slot is free.
  };

  static size_t hash(const Key& key) {
    if constexpr (std::is_integral_v<Key>)
      return hash_of(key);
    else
      return key.hash();
  }

  Place probe(const Key& key) const {
    for (size_t slot = hash(key) & mask_;; slot = (slot + 1) & mask_) {
      const Entry* entry = std::atomic_ref(slots_[slot]).load(std::memory_order_acquire);
      if (entry == nullptr || entry->key == key) return {slot, entry};
    }
  }

  size_t capacity_;
  size_t mask_;
  std::unique_ptr<const Entry*[], Free> slots_;  // From calloc, whose pages cost nothing until they are used.
  std::mutex writer_;
  std::deque<Entry> entries_;
};

}  // namespace tilehound
