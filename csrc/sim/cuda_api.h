// What the CUDA stand-ins need beyond the library's own declarations, under NVIDIA's names.
#pragma once

#include "../nvidia/api.h"

namespace torch_peer::sim {

using namespace torch_peer::nvidia;

using CUmemoryPool = void*;

enum : int {
  CUDA_ERROR_MISALIGNED_ADDRESS = 716,
  CU_COMPUTEMODE_EXCLUSIVE_PROCESS = 3,
  CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR = 75,
  CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED = 115,
  CU_DEVICE_ATTRIBUTE_PCI_BUS_ID = 33,
  CU_DEVICE_ATTRIBUTE_PCI_DEVICE_ID = 34,
  CU_DEVICE_ATTRIBUTE_PCI_DOMAIN_ID = 50,
  CU_DEVICE_ATTRIBUTE_UNIFIED_ADDRESSING = 41,
  CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED = 102,
  CU_DEVICE_P2P_ATTRIBUTE_ACCESS_SUPPORTED = 2,
  CU_DEVICE_P2P_ATTRIBUTE_PERFORMANCE_RANK = 1,
  CU_DEVICE_P2P_ATTRIBUTE_ONLY_PARTIAL_NATIVE_ATOMIC_SUPPORTED = 5,
  CU_MEM_ALLOCATION_TYPE_INVALID = 0,
  CU_MEM_LOCATION_TYPE_INVALID = 0,
};

struct CUmemAccessDesc {
  CUmemLocation location;
  int flags;
};

// Every simulated GPU has this much memory and compute capability 9.0.
inline constexpr std::size_t kMemoryBytes = std::size_t{16} << 30;

}  // namespace torch_peer::sim
