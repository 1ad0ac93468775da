// Answers already given, per device type, under torch's indices.
#pragma once

#include <atomic>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

namespace torch_peer {

// Lock-free, so a forked child can always read it.
class AnswerTable {
 public:
  // The table of a device type, made on first use and never freed.
  static AnswerTable& of(std::string_view device_type);
  // Null if the type has no table yet.
  static AnswerTable* find(std::string_view device_type);

  std::optional<bool> get(std::int64_t device, std::int64_t peer) const {
    if (!holds(device, peer)) return std::nullopt;
    const Cell cell = cells_[device][peer].load(std::memory_order_relaxed);
    return cell == kUnknown ? std::nullopt : std::optional(cell == kYes);
  }
  void set(std::int64_t device, std::int64_t peer, bool answer);
  void clear();

 private:
  enum Cell : std::uint8_t { kUnknown, kNo, kYes };
  // torch's device index is an int8. Pairs beyond it are asked afresh each time.
  static constexpr std::int64_t kDevices = 128;

  static bool holds(std::int64_t device, std::int64_t peer) {
    return 0 <= device && device < kDevices && 0 <= peer && peer < kDevices;
  }

  std::string device_type_;
  AnswerTable* next_ = nullptr;
  std::atomic<Cell> cells_[kDevices][kDevices] = {};
};

// Works out an answer that no table holds. Python supplies it, since Python owns the policy.
using Resolver = bool (*)(const std::string& device_type, std::int64_t device, std::int64_t peer);
void set_resolver(Resolver resolver);

// The one symbol that the operator library takes from the core.
__attribute__((visibility("default"))) bool can_device_access_peer(std::string device_type,
                                                                   std::int64_t device,
                                                                   std::int64_t peer);

}  // namespace torch_peer
