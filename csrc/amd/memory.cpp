#include <algorithm>
#include <cstdlib>
#include <iterator>
#include <list>

#include "../event_timer.h"
#include "driver.h"

namespace torch_peer::amd {
namespace {

void* pointer(Address address) { return reinterpret_cast<void*>(address); }

// HIP has two ways to share memory, and each fails on some healthy hosts.
std::string other_ipc_mode() {
  const char* in_force = std::getenv("HSA_ENABLE_IPC_MODE_LEGACY");
  if (in_force == nullptr) return "0 on a stock kernel, or 1 with AMD's own driver";
  return std::string(in_force) == "0" ? "1" : "0";
}

template <class Body>
void with_ipc_hint(Body body) {
  try {
    body();
  } catch (const Error& error) {
    const std::string hint =
        ". This does not show a broken link, but programs that use IPC, such as RCCL, will fail "
        "here: try HSA_ENABLE_IPC_MODE_LEGACY=" +
        other_ipc_mode();
    throw Error(error.kind, error.what() + hint, error.name);
  }
}

class AmdMemory final : public Memory {
  Address allocate(int device, std::uint64_t size) override {
    void* address = nullptr;
    OnDevice(device)->hipMalloc(&address, size);
    return reinterpret_cast<Address>(address);
  }

  void upload(int device, Address target, ByteView data) override {
    run_copy(device, pointer(target), data.data, data.size, hipMemcpyHostToDevice);
  }

  Bytes download(int device, Address source, std::uint64_t size) override {
    Bytes data(size);
    run_copy(device, data.data(), pointer(source), size, hipMemcpyDeviceToHost);
    return data;
  }

  void copy(int device, Address target, Address source, std::uint64_t size) override {
    run_copy(device, pointer(target), pointer(source), size, hipMemcpyDeviceToDevice);
  }

  Bytes share(int device, Address address) override {
    hipIpcMemHandle_t handle{};
    with_ipc_hint([&] { OnDevice(device)->hipIpcGetMemHandle(&handle, pointer(address)); });
    return {std::begin(handle.reserved), std::end(handle.reserved)};
  }

  Address map(int device, Bytes bytes, std::uint64_t) override {
    hipIpcMemHandle_t handle{};
    std::copy_n(bytes.begin(), std::min(bytes.size(), sizeof handle), handle.reserved);
    void* address = nullptr;
    with_ipc_hint(
        [&] { OnDevice(device)->hipIpcOpenMemHandle(&address, handle, kLazyEnablePeerAccess); });
    return reinterpret_cast<Address>(address);
  }

  void unmap(int device, Address address, std::uint64_t) override {
    OnDevice(device)->hipIpcCloseMemHandle(pointer(address));
  }

  std::vector<double> time_copies(int device, int, Address target, Address source,
                                  std::vector<CopyRun> runs) override {
    const OnDevice hip = before_crossing(device);
    Owned stream(hip->hipStreamDestroy);
    off_the_link([&] { hip->hipStreamCreate(&stream.handle); });
    return time_with_events(
        runs, hip->hipEventDestroy, hip->hipEventElapsedTime,
        [&](void** event) { hip->hipEventCreate(event); },
        [&](void* event) { hip->hipEventRecord(event, stream.handle); },
        [&](std::uint64_t size) {
          hip->hipMemcpyAsync(pointer(target), pointer(source), size, hipMemcpyDefault,
                              stream.handle);
        },
        [&] { hip->hipStreamSynchronize(stream.handle); });
  }

  Address allocate_on_host(int device, std::uint64_t size) override {
    void* address = nullptr;
    OnDevice(device)->hipHostMalloc(&address, size, kPortable);
    return reinterpret_cast<Address>(address);
  }

  // The module and its code last as long as the thread: HIP may read the code at the first launch.
  Address load_kernel(int device) override {
    const OnDevice hip(device);
    hipDeviceProp_tR0600 properties{};
    hip->hipGetDevicePropertiesR0600(&properties, device);
    static thread_local std::list<std::string> codes;
    const std::string* code = &codes.emplace_back(compile_copy_kernel(properties.gcnArchName));
    hipModule_t module = nullptr;
    hip->hipModuleLoadData(&module, code->data());
    hipFunction_t kernel = nullptr;
    hip->hipModuleGetFunction(&kernel, module, "copy_words");
    return reinterpret_cast<Address>(kernel);
  }

  void kernel_copy(int device, Address kernel, Address target, Address source,
                   std::uint64_t size) override {
    constexpr unsigned kThreads = 256;  // as the kernel assumes
    auto words = static_cast<unsigned>(size / 4);
    void* parameters[] = {&target, &source, &words};
    const OnDevice hip = before_crossing(device);
    hip->hipModuleLaunchKernel(pointer(kernel), (words + kThreads - 1) / kThreads, 1, 1, kThreads,
                               1, 1, 0, nullptr, parameters, nullptr);
    hip->hipDeviceSynchronize();
  }

  static void run_copy(int device, void* target, const void* source, std::size_t size, int kind) {
    const OnDevice hip = before_crossing(device);
    hip->hipMemcpy(target, source, size, kind);
    hip->hipDeviceSynchronize();  // a copy within device memory may return before it has run
  }
};

AmdMemory the_memory;

}  // namespace

Memory& memory() { return the_memory; }

}  // namespace torch_peer::amd
