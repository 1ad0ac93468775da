#include "answers.h"

#include <memory>

namespace torch_peer {

AnswerTable& AnswerTable::of(const char* device_type) {
  while (true) {
    AnswerTable* newest = newest_.load();
    if (AnswerTable* table = find(device_type)) return *table;
    auto fresh = std::make_unique<AnswerTable>();
    fresh->device_type_ = device_type;
    fresh->next_ = newest;
    if (newest_.compare_exchange_strong(newest, fresh.get())) return *fresh.release();
  }
}

void AnswerTable::set(std::int64_t device, std::int64_t peer, bool answer) {
  if (holds(device, peer)) cells_[device][peer].store(answer ? kYes : kNo);
}

void AnswerTable::clear() {
  count_ = 0;
  for (auto& row : cells_) {
    for (auto& cell : row) cell.store(kUnknown, std::memory_order_relaxed);
  }
}

}  // namespace torch_peer
