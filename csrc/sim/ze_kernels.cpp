// Level Zero: a model of one kernel. A module is checked for its header and the entry's name.
#include <algorithm>
#include <cstring>

#include "ze_state.h"

namespace torch_peer::sim {
namespace {

struct ZeModule {
  int device;
  std::string code;
};

struct ZeKernel {
  int device;
  std::uint32_t group_size = 0;
  void* buffers[2] = {};
  std::uint32_t words = 0;
};

}  // namespace

SIM_API int zeModuleCreate(ze_context_handle_t, ze_device_handle_t handle,
                           const ze_module_desc_t* description, ze_module_handle_t* module,
                           void**) {
  return on_root(__func__, handle, [&](int device) {
    require(description->pInputModule, ZE_RESULT_ERROR_INVALID_NULL_POINTER);
    require(description->inputSize > 0, ZE_RESULT_ERROR_INVALID_SIZE);
    const std::string code(static_cast<const char*>(description->pInputModule),
                           description->inputSize);
    const bool is_spirv = code.rfind("\x03\x02\x23\x07", 0) == 0 && code.size() % 4 == 0;
    require(description->format == ZE_MODULE_FORMAT_IL_SPIRV && is_spirv,
            ZE_RESULT_ERROR_MODULE_BUILD_FAILURE);
    *module = new ZeModule{device, code};
  });
}

SIM_API int zeKernelCreate(ze_module_handle_t handle, const ze_kernel_desc_t* description,
                           ze_kernel_handle_t* kernel) {
  return in_ze(__func__, [&] {
    const ZeModule& module = *static_cast<ZeModule*>(handle);
    const std::string name = description->pKernelName + std::string(1, '\0');
    require(module.code.find(name) != std::string::npos, ZE_RESULT_ERROR_INVALID_KERNEL_NAME);
    *kernel = new ZeKernel{module.device};
  });
}

SIM_API int zeKernelSetGroupSize(ze_kernel_handle_t kernel, std::uint32_t x, std::uint32_t y,
                                 std::uint32_t z) {
  return in_ze(__func__, [&] {
    require(x * y * z > 0, ZE_RESULT_ERROR_INVALID_ARGUMENT);
    require(x * y * z <= 1024, ZE_RESULT_ERROR_INVALID_GROUP_SIZE_DIMENSION);
    static_cast<ZeKernel*>(kernel)->group_size = x;
  });
}

SIM_API int zeKernelSetArgumentValue(ze_kernel_handle_t handle, std::uint32_t index,
                                     std::size_t size, const void* value) {
  return in_ze(__func__, [&] {
    ZeKernel& kernel = *static_cast<ZeKernel*>(handle);
    require(index < 3, ZE_RESULT_ERROR_INVALID_ARGUMENT);
    require(size == (index < 2 ? sizeof(void*) : sizeof kernel.words),
            ZE_RESULT_ERROR_INVALID_ARGUMENT);
    std::memcpy(index < 2 ? static_cast<void*>(&kernel.buffers[index]) : &kernel.words, value,
                size);
  });
}

// Models copy_words(target, source, words): each work item moves one word.
SIM_API int zeCommandListAppendLaunchKernel(ze_command_list_handle_t commands,
                                            ze_kernel_handle_t handle,
                                            const ze_group_count_t* groups, ze_event_handle_t,
                                            std::uint32_t, ze_event_handle_t*) {
  return on_root(__func__, commands, [&](int device) {
    const ZeKernel& kernel = *static_cast<ZeKernel*>(handle);
    require(kernel.device == device, ZE_RESULT_ERROR_INVALID_ARGUMENT);
    const std::size_t words =
        std::min<std::size_t>(kernel.words, std::size_t{groups->groupCountX} * kernel.group_size);
    ze_move(device, kernel.buffers[0], kernel.buffers[1], words * 4, Engine::kKernel);
  });
}

}  // namespace torch_peer::sim
