// The part of Level Zero that we use, under Intel's names.
// test/oracles/test_declarations.py checks each declaration against ze_api.h.
#pragma once

#include <cstddef>
#include <cstdint>

namespace torch_peer::intel {

using ze_bool_t = std::uint8_t;
using ze_driver_handle_t = void*;
using ze_device_handle_t = void*;
using ze_context_handle_t = void*;
using ze_command_list_handle_t = void*;
using ze_command_queue_handle_t = void*;
using ze_fence_handle_t = void*;
using ze_module_handle_t = void*;
using ze_kernel_handle_t = void*;
using ze_event_handle_t = void*;
using ze_fabric_vertex_handle_t = void*;
using ze_fabric_edge_handle_t = void*;

// Name, value, kind and likely cause. Level Zero has no call that names an error.
#define TORCH_PEER_ZE_ERRORS(X)                                                               \
  X(ZE_RESULT_ERROR_DEVICE_LOST, 0x70000001, kLost,                                           \
    "the GPU hung or was reset; see the kernel log")                                          \
  X(ZE_RESULT_ERROR_OUT_OF_HOST_MEMORY, 0x70000002, kBusy, "")                                \
  X(ZE_RESULT_ERROR_OUT_OF_DEVICE_MEMORY, 0x70000003, kFull, "")                              \
  X(ZE_RESULT_ERROR_MODULE_BUILD_FAILURE, 0x70000004, kUnsupported,                           \
    "the driver's compiler is missing, or refused the kernel")                                \
  X(ZE_RESULT_ERROR_DEVICE_REQUIRES_RESET, 0x70000006, kLost, "")                             \
  X(ZE_RESULT_ERROR_DEVICE_IN_LOW_POWER_STATE, 0x70000007, kBusy, "")                         \
  X(ZE_RESULT_ERROR_INSUFFICIENT_PERMISSIONS, 0x70010000, kOther, "check access to /dev/dri") \
  X(ZE_RESULT_ERROR_NOT_AVAILABLE, 0x70010001, kBusy, "the GPU is busy")                      \
  X(ZE_RESULT_ERROR_DEPENDENCY_UNAVAILABLE, 0x70020000, kOther, "")                           \
  X(ZE_RESULT_ERROR_UNINITIALIZED, 0x78000001, kAbsent,                                       \
    "no Level Zero driver found a GPU, or it lacks this call")                                \
  X(ZE_RESULT_ERROR_UNSUPPORTED_VERSION, 0x78000002, kOther,                                  \
    "the driver is too old for the loader")                                                   \
  X(ZE_RESULT_ERROR_UNSUPPORTED_FEATURE, 0x78000003, kUnsupported, "")                        \
  X(ZE_RESULT_ERROR_INVALID_ARGUMENT, 0x78000004, kOther, "")                                 \
  X(ZE_RESULT_ERROR_INVALID_NULL_HANDLE, 0x78000005, kOther, "")                              \
  X(ZE_RESULT_ERROR_HANDLE_OBJECT_IN_USE, 0x78000006, kOther, "")                             \
  X(ZE_RESULT_ERROR_INVALID_NULL_POINTER, 0x78000007, kOther, "")                             \
  X(ZE_RESULT_ERROR_INVALID_SIZE, 0x78000008, kOther, "")                                     \
  X(ZE_RESULT_ERROR_UNSUPPORTED_SIZE, 0x78000009, kOther, "")                                 \
  X(ZE_RESULT_ERROR_INVALID_ENUMERATION, 0x7800000c, kOther, "")                              \
  X(ZE_RESULT_EXP_ERROR_DEVICE_IS_NOT_VERTEX, 0x7ff00001, kOther, "")                         \
  X(ZE_RESULT_EXP_ERROR_REMOTE_DEVICE, 0x7ff00003, kOther, "")                                \
  X(ZE_RESULT_ERROR_UNKNOWN, 0x7ffffffe, kOther, "")

enum : int {
#define TORCH_PEER_ENUMERATOR(name, value, kind, cause) name = value,
  TORCH_PEER_ZE_ERRORS(TORCH_PEER_ENUMERATOR)
#undef TORCH_PEER_ENUMERATOR
};

enum : int {
  ZE_BANDWIDTH_UNIT_BYTES_PER_NANOSEC = 1,
  ZE_COMMAND_QUEUE_GROUP_PROPERTY_FLAG_COMPUTE = 1,
  ZE_COMMAND_QUEUE_MODE_SYNCHRONOUS = 1,
  ZE_DEVICE_P2P_PROPERTY_FLAG_ACCESS = 1,
  ZE_DEVICE_P2P_PROPERTY_FLAG_ATOMICS = 2,
  ZE_DEVICE_PROPERTY_FLAG_INTEGRATED = 1,
  ZE_DEVICE_TYPE_GPU = 1,
  ZE_INIT_FLAG_GPU_ONLY = 1,
  ZE_MODULE_FORMAT_IL_SPIRV = 0,
  ZE_STRUCTURE_TYPE_COMMAND_LIST_DESC = 0xf,
  ZE_STRUCTURE_TYPE_COMMAND_QUEUE_DESC = 0xe,
  ZE_STRUCTURE_TYPE_COMMAND_QUEUE_GROUP_PROPERTIES = 0x6,
  ZE_STRUCTURE_TYPE_CONTEXT_DESC = 0xd,
  ZE_STRUCTURE_TYPE_DEVICE_MEM_ALLOC_DESC = 0x15,
  ZE_STRUCTURE_TYPE_DEVICE_P2P_PROPERTIES = 0xb,
  ZE_STRUCTURE_TYPE_DEVICE_PROPERTIES = 0x3,
  ZE_STRUCTURE_TYPE_DEVICE_PROPERTIES_1_2 = 0x20006,
  ZE_STRUCTURE_TYPE_DRIVER_PROPERTIES = 0x1,
  ZE_STRUCTURE_TYPE_FABRIC_EDGE_EXP_PROPERTIES = 0x2000c,
  ZE_STRUCTURE_TYPE_HOST_MEM_ALLOC_DESC = 0x16,
  ZE_STRUCTURE_TYPE_KERNEL_DESC = 0x1d,
  ZE_STRUCTURE_TYPE_MODULE_DESC = 0x1b,
  ZE_STRUCTURE_TYPE_PCI_EXT_PROPERTIES = 0x10008,
};

struct ze_driver_properties_t {
  int stype;
  void* pNext;
  unsigned char uuid[16];
  std::uint32_t driverVersion;
};

struct ze_device_properties_t {
  int stype;
  void* pNext;
  int type;
  std::uint32_t vendorId;
  std::uint32_t deviceId;
  std::uint32_t flags;
  std::uint64_t unused[6];
  std::uint64_t timerResolution;
  std::uint32_t timestampValidBits;
  std::uint32_t kernelTimestampValidBits;
  unsigned char uuid[16];
  char name[256];
};

struct ze_device_p2p_properties_t {
  int stype;
  void* pNext;
  std::uint32_t flags;
};

struct ze_pci_address_ext_t {
  std::uint32_t domain;
  std::uint32_t bus;
  std::uint32_t device;
  std::uint32_t function;
};

struct ze_pci_ext_properties_t {
  int stype;
  void* pNext;
  ze_pci_address_ext_t address;
  std::uint64_t unused[2];
};

struct ze_fabric_edge_exp_properties_t {
  int stype;
  void* pNext;
  unsigned char uuid[16];
  char model[256];
  std::uint32_t bandwidth;
  int bandwidthUnit;
  std::uint32_t unused[3];
};

struct ze_context_desc_t {
  int stype;
  const void* pNext;
  std::uint32_t flags;
};

struct ze_command_queue_desc_t {
  int stype;
  const void* pNext;
  std::uint32_t ordinal;
  std::uint32_t index;
  std::uint32_t flags;
  int mode;
  int priority;
};

struct ze_command_list_desc_t {
  int stype;
  const void* pNext;
  std::uint32_t commandQueueGroupOrdinal;
  std::uint32_t flags;
};

struct ze_host_mem_alloc_desc_t {
  int stype;
  const void* pNext;
  std::uint32_t flags;
};

struct ze_device_mem_alloc_desc_t {
  int stype;
  const void* pNext;
  std::uint32_t flags;
  std::uint32_t ordinal;
};

struct ze_ipc_mem_handle_t {
  char data[64];
};

struct ze_command_queue_group_properties_t {
  int stype;
  void* pNext;
  std::uint32_t flags;
  std::size_t maxMemoryFillPatternSize;
  std::uint32_t numQueues;
};

struct ze_module_desc_t {
  int stype;
  const void* pNext;
  int format;
  std::size_t inputSize;
  const void* pInputModule;
  const char* pBuildFlags;
  const void* pConstants;
};

struct ze_kernel_desc_t {
  int stype;
  const void* pNext;
  std::uint32_t flags;
  const char* pKernelName;
};

struct ze_group_count_t {
  std::uint32_t groupCountX;
  std::uint32_t groupCountY;
  std::uint32_t groupCountZ;
};

#define TORCH_PEER_ZE_FUNCTIONS(X)                                                                 \
  X(zeInit, std::uint32_t)                                                                         \
  X(zeDriverGet, std::uint32_t*, ze_driver_handle_t*)                                              \
  X(zeDriverGetProperties, ze_driver_handle_t, ze_driver_properties_t*)                            \
  X(zeDeviceGet, ze_driver_handle_t, std::uint32_t*, ze_device_handle_t*)                          \
  X(zeDeviceGetProperties, ze_device_handle_t, ze_device_properties_t*)                            \
  X(zeDeviceCanAccessPeer, ze_device_handle_t, ze_device_handle_t, ze_bool_t*)                     \
  X(zeDeviceGetP2PProperties, ze_device_handle_t, ze_device_handle_t, ze_device_p2p_properties_t*) \
  X(zeDevicePciGetPropertiesExt, ze_device_handle_t, ze_pci_ext_properties_t*)                     \
  X(zeDeviceGetFabricVertexExp, ze_device_handle_t, ze_fabric_vertex_handle_t*)                    \
  X(zeFabricEdgeGetExp, ze_fabric_vertex_handle_t, ze_fabric_vertex_handle_t, std::uint32_t*,      \
    ze_fabric_edge_handle_t*)                                                                      \
  X(zeFabricEdgeGetPropertiesExp, ze_fabric_edge_handle_t, ze_fabric_edge_exp_properties_t*)       \
  X(zeContextCreate, ze_driver_handle_t, const ze_context_desc_t*, ze_context_handle_t*)           \
  X(zeContextMakeMemoryResident, ze_context_handle_t, ze_device_handle_t, void*, std::size_t)      \
  X(zeContextEvictMemory, ze_context_handle_t, ze_device_handle_t, void*, std::size_t)             \
  X(zeCommandListCreateImmediate, ze_context_handle_t, ze_device_handle_t,                         \
    const ze_command_queue_desc_t*, ze_command_list_handle_t*)                                     \
  X(zeCommandListAppendMemoryCopy, ze_command_list_handle_t, void*, const void*, std::size_t,      \
    ze_event_handle_t, std::uint32_t, ze_event_handle_t*)                                          \
  X(zeDeviceGetCommandQueueGroupProperties, ze_device_handle_t, std::uint32_t*,                    \
    ze_command_queue_group_properties_t*)                                                          \
  X(zeModuleCreate, ze_context_handle_t, ze_device_handle_t, const ze_module_desc_t*,              \
    ze_module_handle_t*, void**)                                                                   \
  X(zeKernelCreate, ze_module_handle_t, const ze_kernel_desc_t*, ze_kernel_handle_t*)              \
  X(zeKernelSetGroupSize, ze_kernel_handle_t, std::uint32_t, std::uint32_t, std::uint32_t)         \
  X(zeKernelSetArgumentValue, ze_kernel_handle_t, std::uint32_t, std::size_t, const void*)         \
  X(zeCommandListAppendLaunchKernel, ze_command_list_handle_t, ze_kernel_handle_t,                 \
    const ze_group_count_t*, ze_event_handle_t, std::uint32_t, ze_event_handle_t*)                 \
  X(zeCommandListCreate, ze_context_handle_t, ze_device_handle_t, const ze_command_list_desc_t*,   \
    ze_command_list_handle_t*)                                                                     \
  X(zeCommandListAppendBarrier, ze_command_list_handle_t, ze_event_handle_t, std::uint32_t,        \
    ze_event_handle_t*)                                                                            \
  X(zeCommandListAppendWriteGlobalTimestamp, ze_command_list_handle_t, std::uint64_t*,             \
    ze_event_handle_t, std::uint32_t, ze_event_handle_t*)                                          \
  X(zeCommandListClose, ze_command_list_handle_t)                                                  \
  X(zeCommandListDestroy, ze_command_list_handle_t)                                                \
  X(zeCommandQueueCreate, ze_context_handle_t, ze_device_handle_t, const ze_command_queue_desc_t*, \
    ze_command_queue_handle_t*)                                                                    \
  X(zeCommandQueueExecuteCommandLists, ze_command_queue_handle_t, std::uint32_t,                   \
    ze_command_list_handle_t*, ze_fence_handle_t)                                                  \
  X(zeCommandQueueSynchronize, ze_command_queue_handle_t, std::uint64_t)                           \
  X(zeCommandQueueDestroy, ze_command_queue_handle_t)                                              \
  X(zeMemAllocHost, ze_context_handle_t, const ze_host_mem_alloc_desc_t*, std::size_t,             \
    std::size_t, void**)                                                                           \
  X(zeMemFree, ze_context_handle_t, void*)                                                         \
  X(zeMemGetIpcHandle, ze_context_handle_t, const void*, ze_ipc_mem_handle_t*)                     \
  X(zeMemOpenIpcHandle, ze_context_handle_t, ze_device_handle_t, ze_ipc_mem_handle_t,              \
    std::uint32_t, void**)                                                                         \
  X(zeMemGetAddressRange, ze_context_handle_t, const void*, void**, std::size_t*)                  \
  X(zeMemCloseIpcHandle, ze_context_handle_t, const void*)                                         \
  X(zeMemAllocDevice, ze_context_handle_t, const ze_device_mem_alloc_desc_t*, std::size_t,         \
    std::size_t, ze_device_handle_t, void**)

}  // namespace torch_peer::intel
