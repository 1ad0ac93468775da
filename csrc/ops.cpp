// torch.ops.torch_peer: the only file that includes torch. It is a library of its own, so that
// helper processes can load the core without loading torch.
#include <torch/csrc/stable/library.h>

#include "answers.h"

STABLE_TORCH_LIBRARY(torch_peer, m) {
  m.def("can_device_access_peer(str device_type, int device, int peer_device) -> bool");
}

// With no tensor to dispatch on, the operator needs the composite key.
STABLE_TORCH_LIBRARY_IMPL(torch_peer, CompositeExplicitAutograd, m) {
  m.impl("can_device_access_peer", TORCH_BOX(&torch_peer::can_device_access_peer));
}
