// torch.ops.torch_peer: the only file that includes torch. It is a library of its own, so that
// helper processes can load the core without loading torch.
#include <torch/csrc/stable/library.h>

#include <stdexcept>

#include "c_api.h"

namespace {

bool can_device_access_peer(std::string device_type, std::int64_t device, std::int64_t peer) {
  if (device_type.find('\0') != std::string::npos) {
    throw std::runtime_error("a device type cannot hold a null character");
  }
  int answer = 0;
  if (torch_peer_operator(device_type.c_str(), device, peer, &answer) != TORCH_PEER_OK) {
    throw std::runtime_error(torch_peer_table.last_error());
  }
  return answer;
}

}  // namespace

STABLE_TORCH_LIBRARY(torch_peer, m) {
  m.def("can_device_access_peer(str device_type, int device, int peer_device) -> bool");
}

// With no tensor to dispatch on, the operator needs the composite key.
STABLE_TORCH_LIBRARY_IMPL(torch_peer, CompositeExplicitAutograd, m) {
  m.impl("can_device_access_peer", TORCH_BOX(&can_device_access_peer));
}
