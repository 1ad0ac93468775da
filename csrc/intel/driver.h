#pragma once

#include <vector>

#include "../backend.h"
#include "../shared_library.h"
#include "api.h"

namespace torch_peer::intel {

struct Gpu {
  int platform;
  ze_driver_handle_t driver;
  ze_device_handle_t handle;
  ze_device_properties_t properties;
};

// The Level Zero loader, bound and initialised, with every GPU of every driver.
struct Driver {
  static constexpr char kName[] = "Level Zero";
  static constexpr char kLibrary[] = "libze_loader.so.1";
  Driver();

  const SharedLibrary library;
  TORCH_PEER_ZE_FUNCTIONS(TORCH_PEER_BIND)
  std::vector<Gpu> gpus;
};

const Driver& driver();
const Gpu& gpu(int index);
Memory& memory();
// Creates the context and command list that memory() uses on this device.
void open_queue(int index);

// A zeroed structure of the given type. Drivers leave some fields untouched.
template <class Structure>
Structure zeroed(int structure_type) {
  Structure structure{};
  structure.stype = structure_type;
  return structure;
}

// Level Zero lists handles in two calls: the count, then the handles.
template <class List, class... Args>
std::vector<void*> handles(const List& list, Args... args) {
  std::uint32_t count = 0;
  list(args..., &count, nullptr);
  std::vector<void*> found(count);
  if (count > 0) list(args..., &count, found.data());
  found.resize(count);
  return found;
}

}  // namespace torch_peer::intel
