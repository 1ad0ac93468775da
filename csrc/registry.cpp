#include "registry.h"

namespace torch_peer {
namespace {
const Registration* newest = nullptr;
}

Registration::Registration(std::string_view vendor, Backend& backend)
    : vendor_(vendor), backend_(backend), next_(newest) {
  newest = this;
}

Backend& backend_for(std::string_view vendor) {
  for (const Registration* entry = newest; entry; entry = entry->next_) {
    if (entry->vendor_ == vendor) return entry->backend_;
  }
  throw Error(Kind::kUnsupported, "no native back end for " + std::string(vendor));
}

}  // namespace torch_peer
