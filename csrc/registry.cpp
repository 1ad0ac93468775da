#include "registry.h"

namespace torch_peer {
namespace {
const Registration* newest = nullptr;
}

Registration::Registration(std::string_view device_type, Backend& backend)
    : device_type_(device_type), backend_(backend), next_(newest) {
  newest = this;
}

Backend& backend_for(std::string_view device_type) {
  for (const Registration* entry = newest; entry; entry = entry->next_) {
    if (entry->device_type_ == device_type) return entry->backend_;
  }
  throw Error(kUnsupported, "no native back end for " + std::string(device_type));
}

}  // namespace torch_peer
