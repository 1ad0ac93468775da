#include <algorithm>
#include <cstring>
#include <map>
#include <mutex>

#include "driver.h"

namespace torch_peer::intel {
namespace {

struct Queue {
  ze_context_handle_t context;
  ze_command_list_handle_t commands;
};

// Only helper processes come here. They never fork, so a lock is safe, and they are short-lived,
// so contexts and command lists last until exit.
struct Queues {
  std::mutex mutex;
  std::map<int, ze_context_handle_t> context_of_platform;
  std::map<int, Queue> of_device;
};
Queues& queues = *new Queues;

Queue queue(int device) {
  const std::lock_guard lock(queues.mutex);
  return queues.of_device.at(device);
}

void* pointer(Address address) { return reinterpret_cast<void*>(address); }

void run_copy(int device, void* target, const void* source, std::size_t size) {
  driver().zeCommandListAppendMemoryCopy(queue(device).commands, target, source, size, nullptr, 0,
                                         nullptr);
}

// The devices of a platform share one context, so a handle is the address, good in this process.
class IntelMemory final : public Memory {
  Address allocate(int device, std::uint64_t size) override {
    const auto description =
        zeroed<ze_device_mem_alloc_desc_t>(ZE_STRUCTURE_TYPE_DEVICE_MEM_ALLOC_DESC);
    void* address = nullptr;
    driver().zeMemAllocDevice(queue(device).context, &description, size, 0, gpu(device).handle,
                              &address);
    return reinterpret_cast<Address>(address);
  }

  void upload(int device, Address target, ByteView data) override {
    run_copy(device, pointer(target), data.data, data.size);
  }

  Bytes download(int device, Address source, std::uint64_t size) override {
    Bytes data(size);
    run_copy(device, data.data(), pointer(source), size);
    return data;
  }

  void copy(int device, Address target, Address source, std::uint64_t size) override {
    run_copy(device, pointer(target), pointer(source), size);
  }

  Bytes share(int, Address address) override {
    Bytes handle(sizeof address);
    std::memcpy(handle.data(), &address, sizeof address);
    return handle;
  }

  Address map(int device, Bytes handle, std::uint64_t size) override {
    Address address = 0;
    std::memcpy(&address, handle.data(), std::min(handle.size(), sizeof address));
    driver().zeContextMakeMemoryResident(queue(device).context, gpu(device).handle,
                                         pointer(address), size);
    return address;
  }

  void unmap(int device, Address address, std::uint64_t size) override {
    // Releases 24.52 to 26.31 look for the buffer only on the accessor's own card. SYCL too
    // ignores their refusal.
    driver().zeContextEvictMemory.unless(ZE_RESULT_ERROR_INVALID_ARGUMENT, queue(device).context,
                                         gpu(device).handle, pointer(address), size);
  }
};

IntelMemory the_memory;

}  // namespace

void open_queue(int index) {
  const Gpu& device = gpu(index);
  const std::lock_guard lock(queues.mutex);
  if (queues.of_device.count(index)) return;
  ze_context_handle_t& context = queues.context_of_platform[device.platform];
  if (!context) {
    const auto description = zeroed<ze_context_desc_t>(ZE_STRUCTURE_TYPE_CONTEXT_DESC);
    driver().zeContextCreate(device.driver, &description, &context);
  }
  auto description = zeroed<ze_command_queue_desc_t>(ZE_STRUCTURE_TYPE_COMMAND_QUEUE_DESC);
  description.mode = ZE_COMMAND_QUEUE_MODE_SYNCHRONOUS;
  ze_command_list_handle_t commands = nullptr;
  driver().zeCommandListCreateImmediate(context, device.handle, &description, &commands);
  queues.of_device[index] = {context, commands};
}

Memory& memory() { return the_memory; }

}  // namespace torch_peer::intel
