#include "answers.h"

#include <memory>

#include "error.h"

namespace torch_peer {
namespace {
std::atomic<AnswerTable*> newest_table{nullptr};
std::atomic<Resolver> current_resolver{nullptr};
}  // namespace

AnswerTable* AnswerTable::find(std::string_view device_type) {
  AnswerTable* table = newest_table.load();
  while (table && table->device_type_ != device_type) table = table->next_;
  return table;
}

AnswerTable& AnswerTable::of(std::string_view device_type) {
  while (true) {
    AnswerTable* newest = newest_table.load();
    if (AnswerTable* table = find(device_type)) return *table;
    auto fresh = std::make_unique<AnswerTable>();
    fresh->device_type_ = device_type;
    fresh->next_ = newest;
    if (newest_table.compare_exchange_strong(newest, fresh.get())) return *fresh.release();
  }
}

void AnswerTable::set(std::int64_t device, std::int64_t peer, bool answer) {
  if (holds(device, peer)) cells_[device][peer].store(answer ? kYes : kNo);
}

void AnswerTable::clear() {
  for (auto& row : cells_) {
    for (auto& cell : row) cell.store(kUnknown, std::memory_order_relaxed);
  }
}

void set_resolver(Resolver resolver) { current_resolver = resolver; }

bool can_device_access_peer(std::string device_type, std::int64_t device, std::int64_t peer) {
  if (const AnswerTable* table = AnswerTable::find(device_type)) {
    if (const auto answer = table->get(device, peer)) return *answer;
  }
  const Resolver resolver = current_resolver;
  if (!resolver) throw Error(Kind::kUnsupported, "import torch_peer before calling its operator");
  return resolver(device_type, device, peer);
}

}  // namespace torch_peer
