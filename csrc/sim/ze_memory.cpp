// Level Zero: contexts, device memory and synchronous copies.
#include <cstring>

#include "ze_state.h"

namespace torch_peer::sim {
namespace {

// Null for host memory.
ZeBlock* block_holding(const void* address) {
  const auto* byte = static_cast<const unsigned char*>(address);
  const auto after = ze_state().blocks.upper_bound(byte);
  if (after == ze_state().blocks.begin()) return nullptr;
  auto& [start, block] = *std::prev(after);
  return byte < start + block.bytes.size() ? &block : nullptr;
}

ZeBlock& device_block(const void* address) {
  ZeBlock* block = block_holding(address);
  require(block, ZE_RESULT_ERROR_INVALID_ARGUMENT);
  return *block;
}

}  // namespace

SIM_API int zeContextCreate(ze_driver_handle_t driver, const ze_context_desc_t*,
                            ze_context_handle_t* context) {
  return in_ze(__func__, [&] {
    pay_for_context(-1);
    *context = driver;
  });
}

SIM_API int zeCommandListCreateImmediate(ze_context_handle_t, ze_device_handle_t handle,
                                         const ze_command_queue_desc_t* description,
                                         ze_command_list_handle_t* commands) {
  return on_root(__func__, handle, [&](int device) {
    require(description->mode == ZE_COMMAND_QUEUE_MODE_SYNCHRONOUS,
            ZE_RESULT_ERROR_UNSUPPORTED_FEATURE);
    require(!machine().devices[device].is("busy"), ZE_RESULT_ERROR_NOT_AVAILABLE);
    require(!machine().devices[device].is("lost"), ZE_RESULT_ERROR_DEVICE_LOST);
    *commands = handle;
  });
}

SIM_API int zeMemAllocDevice(ze_context_handle_t, const ze_device_mem_alloc_desc_t*,
                             std::size_t size, std::size_t, ze_device_handle_t handle, void** out) {
  return on_root(__func__, handle, [&](int device) {
    require(size > 0, ZE_RESULT_ERROR_UNSUPPORTED_SIZE);
    require(size <= std::size_t{1} << 30 && !machine().devices[device].is("full"),
            ZE_RESULT_ERROR_OUT_OF_DEVICE_MEMORY);
    ZeBlock block{std::vector<unsigned char>(size), device, {device}};
    unsigned char* address = block.bytes.data();
    ze_state().blocks.emplace(address, std::move(block));
    *out = address;
    log_event("allocated", device);
  });
}

SIM_API int zeContextMakeMemoryResident(ze_context_handle_t, ze_device_handle_t handle,
                                        void* address, std::size_t) {
  return on_root(__func__, handle, [&](int device) {
    ZeBlock& block = device_block(address);
    const Link& link = machine().link(device, block.owner);
    require(device == block.owner || (link.access && link.fault != "ipc_refused"),
            ZE_RESULT_ERROR_INVALID_ARGUMENT);
    if (block.resident_on.insert(device).second) log_event("ipc_opened", device, block.owner);
  });
}

// As releases 24.52 to 26.31 do, it looks for the buffer only on the accessor's own card.
SIM_API int zeContextEvictMemory(ze_context_handle_t, ze_device_handle_t handle, void* address,
                                 std::size_t) {
  return on_root(__func__, handle, [&](int device) {
    ZeBlock& block = device_block(address);
    const long card = machine().devices[device].pci;
    require(device == block.owner || (card >= 0 && card == machine().devices[block.owner].pci),
            ZE_RESULT_ERROR_INVALID_ARGUMENT);
    if (block.resident_on.erase(device)) log_event("ipc_closed", device, block.owner);
  });
}

// The error for a copy that touches an unreachable device is not established.
SIM_API int zeCommandListAppendMemoryCopy(ze_command_list_handle_t commands, void* target,
                                          const void* source, std::size_t size, ze_event_handle_t,
                                          std::uint32_t, ze_event_handle_t*) {
  return on_root(__func__, commands, [&](int device) {
    const ZeBlock* to = block_holding(target);
    const ZeBlock* from = block_holding(source);
    for (const ZeBlock* block : {to, from}) {
      if (!block || block->owner == device) continue;
      require(machine().link(device, block->owner).access, ZE_RESULT_ERROR_INVALID_ARGUMENT);
      require(machine().link(device, block->owner).fault != "copy_refused",
              ZE_RESULT_ERROR_OUT_OF_DEVICE_MEMORY);
      return move_over_link(device, block->owner, block == to, Engine::kCopy, target, source, size);
    }
    std::memmove(target, source, size);
  });
}

}  // namespace torch_peer::sim
