// What the stand-in Level Zero driver knows in one process.
#pragma once

#include <sys/types.h>

#include <map>
#include <mutex>
#include <set>
#include <vector>

#include "export.h"
#include "host_state.h"
#include "machine.h"
#include "ze_api.h"

namespace torch_peer::sim {

// A root device: one tile, or under the COMPOSITE hierarchy a card, which has its first tile's
// links. Its address is its handle, and that of its fabric vertex and command list.
struct RootDevice {
  int device;
  bool whole_card;
};

struct ZeBlock {
  std::vector<unsigned char> bytes;
  int owner;
  std::set<int> resident_on;
};

struct ZeState {
  pid_t process;
  std::mutex mutex;
  std::vector<RootDevice> roots;
  std::map<const unsigned char*, ZeBlock> blocks;
};

ZeState& ze_state();
const RootDevice& root_at(void* handle);
void ze_move(int device, void* target, const void* source, std::size_t size, Engine engine);

// ze_api.h gives these codes. Without the loader's validation layer, a real driver may crash.
inline void check_handle(const void* handle) {
  require(handle, ZE_RESULT_ERROR_INVALID_NULL_HANDLE);
}

template <class... Values>
void check_pointers(const Values*... pointers) {
  require((pointers && ...), ZE_RESULT_ERROR_INVALID_NULL_POINTER);
}

template <class Body>
int in_ze(const char* function, Body body, int device = -1) {
  return status_of([&] {
    check_injected(function, device);
    const std::lock_guard lock(ze_state().mutex);
    body();
  });
}

template <class Body>
int on_root(const char* function, void* handle, Body body) {
  int device = 0;
  if (const int error = status_of([&] { device = root_at(handle).device; })) return error;
  return in_ze(function, [&] { body(device); }, device);
}

}  // namespace torch_peer::sim
