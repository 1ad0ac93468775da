// A preloaded stand-in for AMD's kernel driver, on which the real HIP starts. Its topology is the
// simulator's. Device files are one sparse file, and no queue ever runs.
#include <dlfcn.h>
#include <fcntl.h>
#include <linux/kfd_ioctl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <atomic>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <ctime>
#include <string>

namespace {

std::atomic<int> memory{-1};
std::atomic<std::uint64_t> next_offset{1 << 20};
std::atomic<unsigned> next_event{1}, next_queue{0};

template <class Result, class... Args>
Result real(const char* name, Args... args) {
  return reinterpret_cast<Result (*)(Args...)>(dlsym(RTLD_NEXT, name))(args...);
}

std::string moved(const std::string& path) {
  const std::string root = "/sys/devices/virtual/kfd";
  if (path.rfind(root, 0) != 0) return path;
  return std::getenv("TORCH_PEER_SIMULATION") + ("/sys/class/kfd" + path.substr(root.size()));
}

int open_device() {
  if (memory < 0) {
    memory = memfd_create("fake-kfd", MFD_CLOEXEC);
    if (ftruncate(memory, off_t{1} << 42) != 0) std::abort();
  }
  return fcntl(memory, F_DUPFD_CLOEXEC, 3);
}

void list_apertures(kfd_ioctl_get_process_apertures_new_args& call) {
  auto* out =
      reinterpret_cast<kfd_process_device_apertures*>(call.kfd_process_device_apertures_ptr);
  unsigned count = 0;
  for (; count < call.num_of_nodes; ++count) {
    const std::string node =
        "/sys/devices/virtual/kfd/kfd/topology/nodes/" + std::to_string(count + 1);
    if (access(moved(node).c_str(), F_OK) != 0) break;
    constexpr std::uint64_t kLocal = 1ull << 48, kScratch = 2ull << 48, kLast = 0xffffffff;
    out[count] = {kLocal,  kLocal + kLast,   kScratch,     kScratch + kLast,
                  0x10000, (1ull << 47) - 1, 1001 + count, 0};
  }
  call.num_of_nodes = count;
}

}  // namespace

#define EXPORT(result, name, ...)                            \
  extern "C" result fake_##name(__VA_ARGS__) __asm__(#name); \
  result fake_##name(__VA_ARGS__)

EXPORT(int, open, const char* path, int flags, int mode) {
  const bool is_device =
      !std::strcmp(path, "/dev/kfd") || !std::strncmp(path, "/dev/dri/renderD", 16);
  return is_device ? open_device() : real<int>("open", moved(path).c_str(), flags, mode);
}
EXPORT(int, open64, const char* path, int flags, int mode) { return fake_open(path, flags, mode); }
EXPORT(int, __open_2, const char* path, int flags) { return fake_open(path, flags, 0); }
EXPORT(void*, fopen, const char* path, const char* mode) {
  return real<void*>("fopen", moved(path).c_str(), mode);
}
EXPORT(void*, fopen64, const char* path, const char* mode) { return fake_fopen(path, mode); }
EXPORT(void*, opendir, const char* path) { return real<void*>("opendir", moved(path).c_str()); }
EXPORT(long, mbind, void) { return 0; }

EXPORT(int, drmOpenRender, int) { return open_device(); }
EXPORT(int, drmClose, int file) { return close(file); }
EXPORT(int, amdgpu_device_initialize, int, void*, void*, std::intptr_t* handle) {
  *handle = open_device();
  return 0;
}
EXPORT(int, amdgpu_device_deinitialize, void) { return 0; }
EXPORT(int, amdgpu_device_get_fd, std::intptr_t handle) { return static_cast<int>(handle); }
EXPORT(const char*, amdgpu_get_marketing_name, void) { return "Any AMD GPU"; }
EXPORT(int, amdgpu_query_gpu_info, void*, std::uint32_t* info) {
  constexpr std::uint32_t kFamily[] = {0, 0, 0, 141};
  std::memcpy(info, kFamily, sizeof kFamily);
  return 0;
}

#define ON(request, type)                                            \
  if (auto& call = *static_cast<kfd_ioctl_##type##_args*>(argument); \
      _IOC_NR(number) == _IOC_NR(AMDKFD_IOC_##request))

EXPORT(int, ioctl, int file, unsigned long number, void* argument) {
  if (_IOC_TYPE(number) != 'K' || memory < 0) return real<int>("ioctl", file, number, argument);
  ON(GET_VERSION, get_version) call = {1, 14};
  ON(GET_PROCESS_APERTURES_NEW, get_process_apertures_new) list_apertures(call);
  ON(ALLOC_MEMORY_OF_GPU, alloc_memory_of_gpu) {
    call.handle = next_offset.fetch_add((call.size + 0xffff) & ~0xffffull);
    if (!(call.flags & KFD_IOC_ALLOC_MEM_FLAGS_USERPTR)) call.mmap_offset = call.handle;
  }
  ON(MAP_MEMORY_TO_GPU, map_memory_to_gpu) call.n_success = call.n_devices;
  ON(UNMAP_MEMORY_FROM_GPU, unmap_memory_from_gpu) call.n_success = call.n_devices;
  ON(CREATE_EVENT, create_event) {
    call.event_id = call.event_slot_index = next_event++ % 4096;
    call.event_page_offset = 0x10000;
  }
  ON(WAIT_EVENTS, wait_events) {
    usleep(20000);
    call.wait_result = KFD_IOC_WAIT_RESULT_TIMEOUT;
  }
  ON(GET_CLOCK_COUNTERS, get_clock_counters) {
    call.system_clock_freq = 1000000000;
    call.gpu_clock_counter = call.cpu_clock_counter = call.system_clock_counter = std::clock();
  }
  ON(AVAILABLE_MEMORY, get_available_memory) call.available = 16ull << 30;
  ON(CREATE_QUEUE, create_queue) {
    call.queue_id = next_queue++;
    call.doorbell_offset = 0x80000 + 8 * call.queue_id;
  }
  return 0;
}
