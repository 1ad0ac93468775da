// The dispatch tables through which the real Level Zero loader uses this library as a driver.
#include "export.h"
#include "ze_api.h"

namespace torch_peer::sim {

#define SIM_DECLARE(name, ...) SIM_API int name(__VA_ARGS__);
TORCH_PEER_ZE_FUNCTIONS(SIM_DECLARE)
SIM_DECLARE(zeDriverGetApiVersion, ze_driver_handle_t, int*)
SIM_DECLARE(zeDriverGetExtensionProperties, ze_driver_handle_t, std::uint32_t*, void*)
SIM_DECLARE(zeDeviceGetSubDevices, ze_device_handle_t, std::uint32_t*, ze_device_handle_t*)

#define SIM_ENTRY(prefix, name) table->pfn##name = reinterpret_cast<void*>(&prefix##name)

SIM_API int zeGetGlobalProcAddrTable(int, ze_global_dditable_t* table) {
  SIM_ENTRY(ze, Init);
  return 0;
}

SIM_API int zeGetDriverProcAddrTable(int, ze_driver_dditable_t* table) {
  SIM_ENTRY(zeDriver, Get);
  SIM_ENTRY(zeDriver, GetApiVersion);
  SIM_ENTRY(zeDriver, GetProperties);
  SIM_ENTRY(zeDriver, GetExtensionProperties);
  return 0;
}

SIM_API int zeGetDeviceProcAddrTable(int, ze_device_dditable_t* table) {
  SIM_ENTRY(zeDevice, Get);
  SIM_ENTRY(zeDevice, GetSubDevices);
  SIM_ENTRY(zeDevice, GetProperties);
  SIM_ENTRY(zeDevice, GetCommandQueueGroupProperties);
  SIM_ENTRY(zeDevice, GetP2PProperties);
  SIM_ENTRY(zeDevice, CanAccessPeer);
  SIM_ENTRY(zeDevice, PciGetPropertiesExt);
  return 0;
}

SIM_API int zeGetDeviceExpProcAddrTable(int, ze_device_exp_dditable_t* table) {
  SIM_ENTRY(zeDevice, GetFabricVertexExp);
  return 0;
}

SIM_API int zeGetFabricEdgeExpProcAddrTable(int, ze_fabric_edge_exp_dditable_t* table) {
  SIM_ENTRY(zeFabricEdge, GetExp);
  SIM_ENTRY(zeFabricEdge, GetPropertiesExp);
  return 0;
}

SIM_API int zeGetContextProcAddrTable(int, ze_context_dditable_t* table) {
  SIM_ENTRY(zeContext, Create);
  SIM_ENTRY(zeContext, MakeMemoryResident);
  SIM_ENTRY(zeContext, EvictMemory);
  return 0;
}

SIM_API int zeGetCommandListProcAddrTable(int, ze_command_list_dditable_t* table) {
  SIM_ENTRY(zeCommandList, Create);
  SIM_ENTRY(zeCommandList, CreateImmediate);
  SIM_ENTRY(zeCommandList, Destroy);
  SIM_ENTRY(zeCommandList, Close);
  SIM_ENTRY(zeCommandList, AppendWriteGlobalTimestamp);
  SIM_ENTRY(zeCommandList, AppendBarrier);
  SIM_ENTRY(zeCommandList, AppendMemoryCopy);
  SIM_ENTRY(zeCommandList, AppendLaunchKernel);
  return 0;
}

SIM_API int zeGetCommandQueueProcAddrTable(int, ze_command_queue_dditable_t* table) {
  SIM_ENTRY(zeCommandQueue, Create);
  SIM_ENTRY(zeCommandQueue, Destroy);
  SIM_ENTRY(zeCommandQueue, ExecuteCommandLists);
  SIM_ENTRY(zeCommandQueue, Synchronize);
  return 0;
}

SIM_API int zeGetModuleProcAddrTable(int, ze_module_dditable_t* table) {
  SIM_ENTRY(zeModule, Create);
  return 0;
}

SIM_API int zeGetKernelProcAddrTable(int, ze_kernel_dditable_t* table) {
  SIM_ENTRY(zeKernel, Create);
  SIM_ENTRY(zeKernel, SetGroupSize);
  SIM_ENTRY(zeKernel, SetArgumentValue);
  return 0;
}

SIM_API int zeGetMemProcAddrTable(int, ze_mem_dditable_t* table) {
  SIM_ENTRY(zeMem, AllocDevice);
  SIM_ENTRY(zeMem, AllocHost);
  SIM_ENTRY(zeMem, Free);
  SIM_ENTRY(zeMem, GetAddressRange);
  SIM_ENTRY(zeMem, GetIpcHandle);
  SIM_ENTRY(zeMem, OpenIpcHandle);
  SIM_ENTRY(zeMem, CloseIpcHandle);
  return 0;
}

// Older loaders drop a driver that lacks any table, even one that nobody uses.
#define SIM_EMPTY_TABLE(name) \
  SIM_API int name##ProcAddrTable(int, void*) { return 0; }

SIM_EMPTY_TABLE(zeGetEventExp)
SIM_EMPTY_TABLE(zeGetEventPool)
SIM_EMPTY_TABLE(zeGetEvent)
SIM_EMPTY_TABLE(zeGetFabricVertexExp)
SIM_EMPTY_TABLE(zeGetFence)
SIM_EMPTY_TABLE(zeGetImageExp)
SIM_EMPTY_TABLE(zeGetImage)
SIM_EMPTY_TABLE(zeGetKernelExp)
SIM_EMPTY_TABLE(zeGetModuleBuildLog)
SIM_EMPTY_TABLE(zeGetPhysicalMem)
SIM_EMPTY_TABLE(zeGetSampler)
SIM_EMPTY_TABLE(zeGetVirtualMem)
SIM_EMPTY_TABLE(zesGetDevice)
SIM_EMPTY_TABLE(zesGetDiagnostics)
SIM_EMPTY_TABLE(zesGetDriver)
SIM_EMPTY_TABLE(zesGetEngine)
SIM_EMPTY_TABLE(zesGetFabricPort)
SIM_EMPTY_TABLE(zesGetFan)
SIM_EMPTY_TABLE(zesGetFirmware)
SIM_EMPTY_TABLE(zesGetFrequency)
SIM_EMPTY_TABLE(zesGetLed)
SIM_EMPTY_TABLE(zesGetMemory)
SIM_EMPTY_TABLE(zesGetPerformanceFactor)
SIM_EMPTY_TABLE(zesGetPower)
SIM_EMPTY_TABLE(zesGetPsu)
SIM_EMPTY_TABLE(zesGetRas)
SIM_EMPTY_TABLE(zesGetScheduler)
SIM_EMPTY_TABLE(zesGetStandby)
SIM_EMPTY_TABLE(zesGetTemperature)
SIM_EMPTY_TABLE(zetGetCommandList)
SIM_EMPTY_TABLE(zetGetContext)
SIM_EMPTY_TABLE(zetGetDebug)
SIM_EMPTY_TABLE(zetGetDevice)
SIM_EMPTY_TABLE(zetGetKernel)
SIM_EMPTY_TABLE(zetGetMetricGroupExp)
SIM_EMPTY_TABLE(zetGetMetricGroup)
SIM_EMPTY_TABLE(zetGetMetric)
SIM_EMPTY_TABLE(zetGetMetricQueryPool)
SIM_EMPTY_TABLE(zetGetMetricQuery)
SIM_EMPTY_TABLE(zetGetMetricStreamer)
SIM_EMPTY_TABLE(zetGetModule)
SIM_EMPTY_TABLE(zetGetTracerExp)

}  // namespace torch_peer::sim
