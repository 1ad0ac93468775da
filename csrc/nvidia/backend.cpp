#include <iterator>

#include "../registry.h"
#include "driver.h"

namespace torch_peer::nvidia {
namespace {

struct Allocation {
  const Driver& cu;
  CUmemGenericAllocationHandle handle;
  ~Allocation() { cu.cuMemRelease.quietly(handle); }
};

class NvidiaBackend final : public Backend {
  int device_count() override {
    int count = 0;
    driver().cuDeviceGetCount(&count);
    return count;
  }

  bool can_access(int device, int peer) override {
    const Driver& cu = driver();
    int answer = 0;
    cu.cuDeviceCanAccessPeer(&answer, cu.device(device), cu.device(peer));
    return answer != 0;
  }

  std::string library_path() override { return SharedLibrary(Driver::kLibrary, nullptr).path(); }

  bool has_atomics(int device, int peer) override {
    const Driver& cu = driver();
    int answer = 0;
    cu.cuDeviceGetP2PAttribute(&answer, CU_DEVICE_P2P_ATTRIBUTE_NATIVE_ATOMIC_SUPPORTED,
                               cu.device(device), cu.device(peer));
    return answer != 0;
  }

  Bytes uuid(int device) override {
    const Driver& cu = driver();
    CUuuid uuid{};
    // Only the _v2 form is sure to tell MIG instances apart.
    (cu.cuDeviceGetUuid_v2 ? cu.cuDeviceGetUuid_v2 : cu.cuDeviceGetUuid)(&uuid, cu.device(device));
    return {std::begin(uuid.bytes), std::end(uuid.bytes)};
  }

  std::string name(int device) override { return text(driver().cuDeviceGetName, device); }

  std::string pci_address(int device) override {
    return text(driver().cuDeviceGetPCIBusId, device);
  }

  std::string driver_identity() override {
    int version = 0;
    driver().cuDriverGetVersion(&version);
    return std::to_string(version) + " " + driver().library.path();
  }

  int current_device() override {
    CUdevice device = 0;
    // As in the runtime, a thread with no context is on device 0.
    return driver().cuCtxGetDevice.unless(CUDA_ERROR_INVALID_CONTEXT, &device) ? device : 0;
  }

  bool is_exclusive(int device) override {
    const Driver& cu = driver();
    int mode = 0;
    cu.cuDeviceGetAttribute(&mode, CU_DEVICE_ATTRIBUTE_COMPUTE_MODE, cu.device(device));
    return mode != CU_COMPUTEMODE_DEFAULT;
  }

  bool shares_server(int device) override {
    const Driver& cu = driver();
    int enabled = 0;
    if (!cu.cuDeviceGetAttribute.unless(CUDA_ERROR_INVALID_VALUE, &enabled,
                                        CU_DEVICE_ATTRIBUTE_MPS_ENABLED, cu.device(device))) {
      throw Error(Kind::kUnsupported, "this driver is too old to say whether MPS is on");
    }
    return enabled != 0;
  }

  bool has_context(int device) override {
    const Driver& cu = driver();
    unsigned flags = 0;
    int active = 0;
    cu.cuDevicePrimaryCtxGetState(cu.device(device), &flags, &active);
    return active != 0;
  }

  void hold_context(int device) override {
    CUcontext context = nullptr;
    driver().cuDevicePrimaryCtxRetain(&context, driver().device(device));
  }

  void release_context(int device) override {
    driver().cuDevicePrimaryCtxRelease_v2(driver().device(device));
  }

  bool enable_peer(int device, int peer) override {
    const PrimaryContext owner(peer);
    return OnDevice(device)->cuCtxEnablePeerAccess.unless(CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED,
                                                          owner.get(), 0);
  }

  bool disable_peer(int device, int peer) override {
    const PrimaryContext owner(peer);
    return OnDevice(device)->cuCtxDisablePeerAccess.unless(CUDA_ERROR_PEER_ACCESS_NOT_ENABLED,
                                                           owner.get());
  }

  bool exchange_fabric_handle(int device) override {
    const Driver& cu = driver();
    int supported = 0;
    // A driver older than the attribute calls it an invalid value.
    cu.cuDeviceGetAttribute.unless(CUDA_ERROR_INVALID_VALUE, &supported,
                                   CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_FABRIC_SUPPORTED,
                                   cu.device(device));
    if (!supported) return false;
    try {
      round_trip(cu, device);
    } catch (const Error& error) {
      // How some drivers say that the host is not set up for such handles.
      if (error.name == "CUDA_ERROR_INVALID_VALUE") return false;
      // A context is the last resort: it is slow, and fails on a GPU in exclusive mode.
      if (error.name != "CUDA_ERROR_INVALID_CONTEXT") throw;
      const OnDevice current(device);
      round_trip(cu, device);
    }
    return true;
  }

  Memory& memory() override { return nvidia::memory(); }

  static std::string text(const Function<char*, int, CUdevice>& read, int device) {
    char buffer[256] = {};
    read(buffer, sizeof buffer - 1, driver().device(device));
    return buffer;
  }

  static void round_trip(const Driver& cu, int device) {
    CUmemAllocationProp properties{};
    properties.type = CU_MEM_ALLOCATION_TYPE_PINNED;
    properties.requestedHandleTypes = CU_MEM_HANDLE_TYPE_FABRIC;
    properties.location = {CU_MEM_LOCATION_TYPE_DEVICE, cu.device(device)};
    std::size_t size = 0;
    cu.cuMemGetAllocationGranularity(&size, &properties, CU_MEM_ALLOC_GRANULARITY_RECOMMENDED);
    CUmemGenericAllocationHandle handle = 0;
    cu.cuMemCreate(&handle, size, &properties, 0);
    const Allocation created{cu, handle};
    CUmemFabricHandle shared{};
    cu.cuMemExportToShareableHandle(&shared, created.handle, CU_MEM_HANDLE_TYPE_FABRIC, 0);
    cu.cuMemImportFromShareableHandle(&handle, &shared, CU_MEM_HANDLE_TYPE_FABRIC);
    const Allocation imported{cu, handle};
  }
};

NvidiaBackend backend;
const Registration registration("nvidia", backend);

}  // namespace
}  // namespace torch_peer::nvidia
