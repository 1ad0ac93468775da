// The CUDA runtime's declarations that its stand-in needs, under NVIDIA's names.
#pragma once

#include <cstddef>

namespace torch_peer::sim {

enum : int {
  cudaErrorInsufficientDriver = 35,
  cudaErrorInvalidDevice = 101,
  cudaErrorNotSupported = 801,
  cudaErrorStreamCaptureUnsupported = 900,
};

struct cudaIpcMemHandle_t {
  char reserved[64];
};

// CUDA 13 dropped fields from the middle of this structure.
template <int Gap1, int Gap2, int Gap3, int Gap4>
struct DeviceProperties {
  char name[256];
  unsigned char uuid[16];
  int unused0[4];
  std::size_t totalGlobalMem;
  int unused1[3];
  int warpSize;
  int unused2[12];
  int major;
  int minor;
  int unused3[Gap1];
  int multiProcessorCount;
  int unused4[Gap2];
  int pciBusID;
  int pciDeviceID;
  int pciDomainID;
  int unused5[Gap3];
  int maxThreadsPerMultiProcessor;
  int unused6[Gap4];
};
using DeviceProperties12 = DeviceProperties<5, 48, 7, 101>;
using DeviceProperties13 = DeviceProperties<4, 45, 6, 100>;

}  // namespace torch_peer::sim
