#pragma once

#include <string_view>

#include "backend.h"

namespace torch_peer {

// Each back end defines one of these at namespace scope, so the list is complete once the
// library has loaded and needs no lock.
class Registration {
 public:
  Registration(std::string_view vendor, Backend& backend);

 private:
  friend Backend& backend_for(std::string_view vendor);
  std::string_view vendor_;
  Backend& backend_;
  const Registration* next_;
};

Backend& backend_for(std::string_view vendor);

}  // namespace torch_peer
