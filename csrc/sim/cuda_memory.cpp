// libcuda: the three kinds of device memory, and sharing them between processes.
// Device memory is host memory; a device pointer is its address.
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>

#include "cuda_state.h"

namespace torch_peer::sim {
namespace {

constexpr std::size_t kGranularity = std::size_t{2} << 20;

struct IpcHandle {
  pid_t exporter;
  int file;
  Uuid owner;
  std::size_t size;
};
static_assert(sizeof(IpcHandle) <= sizeof(CUipcMemHandle));

struct FabricHandle {
  Uuid cluster;
  unsigned clique;
  int imex_domain;
  std::size_t size;
};
static_assert(sizeof(FabricHandle) <= sizeof(CUmemFabricHandle));

CUdeviceptr add_block(Block block) {
  void* memory = mmap(nullptr, block.size, PROT_READ | PROT_WRITE, MAP_SHARED, block.file, 0);
  if (memory == MAP_FAILED) close(block.file);
  require(memory != MAP_FAILED, CUDA_ERROR_OUT_OF_MEMORY);
  log_event(block.kind == Block::kImported ? "ipc_opened" : "allocated", block.holder,
            block.kind == Block::kImported ? block.owner : -1);
  return state().blocks.emplace(reinterpret_cast<CUdeviceptr>(memory), block).first->first;
}

void check_room(int device, std::size_t size) {
  require(size > 0, CUDA_ERROR_INVALID_VALUE);
  require(size <= kMemoryBytes && has_room(device, size, state().blocks), CUDA_ERROR_OUT_OF_MEMORY);
}

// Backed by an anonymous file, which another process can open and which dies with its users.
CUdeviceptr allocate(Block::Kind kind, int device, std::size_t size) {
  check_room(device, size);
  const int file = memfd_create("simulated-gpu-memory", MFD_CLOEXEC);
  require(file >= 0 && ftruncate(file, static_cast<off_t>(size)) == 0, CUDA_ERROR_OUT_OF_MEMORY);
  return add_block({kind, size, device, device, file});
}

Block& block_at(CUdeviceptr address, std::initializer_list<Block::Kind> kinds) {
  const auto found = state().blocks.find(address);
  require(
      found != state().blocks.end() && std::count(kinds.begin(), kinds.end(), found->second.kind),
      CUDA_ERROR_INVALID_VALUE);
  return found->second;
}

int release(const char* function, CUdeviceptr address, std::initializer_list<Block::Kind> kinds) {
  return in_context(function, [&](Context&) {
    if (--block_at(address, kinds).opens == 0) free_block(address);
  });
}

ino_t inode_of(int file) {
  struct stat status = {};
  fstat(file, &status);
  return status.st_ino;
}

// cuda.h states rules for virtual memory without a code for each. Here, all give this one.
void require_valid(bool condition) { require(condition, CUDA_ERROR_INVALID_VALUE); }

void check_properties(const CUmemAllocationProp& properties) {
  require_valid(properties.type != CU_MEM_ALLOCATION_TYPE_INVALID &&
                properties.location.type != CU_MEM_LOCATION_TYPE_INVALID);
}

bool is_reserved(CUdeviceptr address, std::size_t size) {
  CUdeviceptr reached = address;
  for (const auto& [start, length] : state().reservations) {
    if (start <= reached) reached = std::max<CUdeviceptr>(reached, start + length);
  }
  return address + size <= reached;
}

bool overlaps_a_block(CUdeviceptr address, std::size_t size) {
  const auto after = state().blocks.lower_bound(address + size);
  if (after == state().blocks.begin()) return false;
  const auto& [start, block] = *std::prev(after);
  return start + block.size > address;
}

void set_readers(std::set<int>& readers, int owner, const CUmemAccessDesc* grants,
                 std::size_t count) {
  for (const CUmemAccessDesc* grant = grants; grant != grants + count; ++grant) {
    const int reader = device_at(grant->location.id);
    require(reader == owner || machine().link(reader, owner).access, CUDA_ERROR_INVALID_DEVICE);
    if (grant->flags == 0) {
      readers.erase(reader);
    } else if (readers.insert(reader).second && reader != owner) {
      log_event("access_granted", reader, owner);
    }
  }
}

PhysicalMemory& physical_at(CUmemGenericAllocationHandle handle) {
  const auto found = state().physical.find(handle);
  require(found != state().physical.end(), CUDA_ERROR_INVALID_VALUE);
  return found->second;
}

CUmemGenericAllocationHandle add_physical(PhysicalMemory memory) {
  log_event("allocated", memory.owner);
  return state().physical.emplace(++state().last_handle, memory).first->first;
}

void* reserve(void* address, std::size_t size, int protection) {
  const int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | (address ? MAP_FIXED : 0);
  void* memory = mmap(address, size, protection, flags, -1, 0);
  require(memory != MAP_FAILED, CUDA_ERROR_OUT_OF_MEMORY);
  return memory;
}

}  // namespace

void free_block(CUdeviceptr address) {
  const Block block = state().blocks.extract(address).mapped();
  munmap(pointer(address), block.size);
  close(block.file);
  if (block.kind == Block::kImported) update_peers(state().contexts[block.holder]);
  log_event(block.kind == Block::kImported ? "ipc_closed" : "freed", block.holder,
            block.kind == Block::kImported ? block.owner : -1);
}

SIM_API int cuMemAlloc_v2(CUdeviceptr* address, std::size_t size) {
  return in_context(__func__, [&](Context& context) {
    *address = allocate(Block::kPlain, context.device, size);
  });
}

SIM_API int cuMemAllocAsync(CUdeviceptr* address, std::size_t size, CUstream) {
  return in_context(__func__, [&](Context& context) {
    *address = allocate(Block::kPooled, context.device, size);
  });
}

SIM_API int cuMemFree_v2(CUdeviceptr address) {
  return release(__func__, address, {Block::kPlain, Block::kPooled});
}

SIM_API int cuDeviceGetDefaultMemPool(CUmemoryPool* pool, CUdevice ordinal) {
  return on_device(__func__, ordinal, [&](int device) { *pool = &state().contexts[device]; });
}

SIM_API int cuMemPoolSetAccess(CUmemoryPool pool, const CUmemAccessDesc* grants,
                               std::size_t count) {
  return in_driver(__func__, [&] {
    Context& owner = *static_cast<Context*>(pool);
    set_readers(owner.pool_readers, owner.device, grants, count);
  });
}

SIM_API int cuIpcGetMemHandle(CUipcMemHandle* out, CUdeviceptr address) {
  return in_context(__func__, [&](Context&) {
    const Block& block = block_at(address, {Block::kPlain});
    const IpcHandle handle{getpid(), block.file, machine().devices[block.owner].uuid, block.size};
    *out = {};
    std::memcpy(out, &handle, sizeof handle);
  });
}

SIM_API int cuIpcOpenMemHandle_v2(CUdeviceptr* address, CUipcMemHandle in, unsigned flags) {
  return in_context(__func__, [&](Context& context) {
    IpcHandle handle;
    std::memcpy(&handle, &in, sizeof handle);
    require(flags == CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS, CUDA_ERROR_INVALID_VALUE);
    // The codes for a handle from this process and for a masked owner are not established.
    require(handle.exporter != getpid(), CUDA_ERROR_INVALID_CONTEXT);
    const std::vector<int>& visible = state().visible;
    const auto owner = std::find_if(visible.begin(), visible.end(), [&](int device) {
      return machine().devices[device].uuid == handle.owner;
    });
    require(owner != visible.end(), CUDA_ERROR_INVALID_VALUE);
    if (*owner != context.device) {
      const Link& link = machine().link(context.device, *owner);
      require(link.access, CUDA_ERROR_PEER_ACCESS_UNSUPPORTED);
      require(link.fault != "ipc_refused", CUDA_ERROR_MAP_FAILED);
      check_room_for_peer(context, *owner);
    }
    const std::string path =
        "/proc/" + std::to_string(handle.exporter) + "/fd/" + std::to_string(handle.file);
    const int file = open(path.c_str(), O_RDWR | O_CLOEXEC);
    require(file >= 0, CUDA_ERROR_INVALID_HANDLE);
    // A context that opens a handle again gets the same address, and must close it as often.
    for (auto& [start, block] : state().blocks) {
      if (block.holder != context.device || inode_of(block.file) != inode_of(file)) continue;
      close(file);
      ++block.opens;
      return void(*address = start);
    }
    *address = add_block({Block::kImported, handle.size, *owner, context.device, file});
    update_peers(context);
  });
}

SIM_API int cuIpcCloseMemHandle(CUdeviceptr address) {
  return release(__func__, address, {Block::kImported});
}

SIM_API int cuMemGetAllocationGranularity(std::size_t* size, const CUmemAllocationProp* properties,
                                          int option) {
  return on_device(__func__, properties->location.id, [&](int) {
    check_properties(*properties);
    require_valid(option == 0 || option == CU_MEM_ALLOC_GRANULARITY_RECOMMENDED);
    *size = kGranularity;
  });
}

// It needs no context: torch calls it without one.
SIM_API int cuMemCreate(CUmemGenericAllocationHandle* handle, std::size_t size,
                        const CUmemAllocationProp* properties, unsigned long long flags) {
  return on_device(__func__, properties->location.id, [&](int device) {
    check_properties(*properties);
    require_valid(size % kGranularity == 0 && flags == 0);
    if (properties->requestedHandleTypes & CU_MEM_HANDLE_TYPE_FABRIC) {
      require(machine().devices[device].has_fabric, CUDA_ERROR_NOT_SUPPORTED);
      require(!machine().devices[device].is("no_imex"), CUDA_ERROR_NOT_PERMITTED);
    }
    check_room(device, size);
    *handle = add_physical({device, properties->requestedHandleTypes, size});
  });
}

SIM_API int cuMemRelease(CUmemGenericAllocationHandle handle) {
  return in_driver(__func__, [&] {
    log_event("freed", physical_at(handle).owner);
    state().physical.erase(handle);
  });
}

// Only fabric handles. They carry no bytes, and may be imported in another simulation.
SIM_API int cuMemExportToShareableHandle(void* out, CUmemGenericAllocationHandle handle, int type,
                                         unsigned long long flags) {
  return in_driver(__func__, [&] {
    require_valid(physical_at(handle).handle_types & type && flags == 0);
    require(type == CU_MEM_HANDLE_TYPE_FABRIC, CUDA_ERROR_NOT_SUPPORTED);
    const Device& owner = machine().devices[physical_at(handle).owner];
    const FabricHandle shared{owner.cluster, owner.clique, machine().imex_domain,
                              physical_at(handle).size};
    std::memcpy(out, &shared, sizeof shared);
  });
}

// Sharing a clique is not enough: the two sides must share an IMEX domain too.
SIM_API int cuMemImportFromShareableHandle(CUmemGenericAllocationHandle* handle, void* in,
                                           int type) {
  return in_driver(__func__, [&] {
    require(type == CU_MEM_HANDLE_TYPE_FABRIC, CUDA_ERROR_NOT_SUPPORTED);
    FabricHandle shared;
    std::memcpy(&shared, in, sizeof shared);
    require(shared.imex_domain == machine().imex_domain, CUDA_ERROR_NOT_PERMITTED);
    for (int index : state().visible) {
      const Device& device = machine().devices[index];
      const bool in_clique = device.cluster == shared.cluster && device.clique == shared.clique;
      if (!device.has_fabric || !in_clique || device.is("no_imex")) continue;
      return void(*handle = add_physical({index, type, shared.size}));
    }
    throw Failure{CUDA_ERROR_NOT_PERMITTED};
  });
}

SIM_API int cuMemAddressReserve(CUdeviceptr* address, std::size_t size, std::size_t alignment,
                                CUdeviceptr hint, unsigned long long flags) {
  return in_driver(__func__, [&] {
    require_valid(size > 0 && size % getpagesize() == 0 && hint % getpagesize() == 0);
    require_valid((alignment & (alignment - 1)) == 0 && flags == 0);
    const std::size_t slack = std::max(alignment, kGranularity);
    const auto start = reinterpret_cast<CUdeviceptr>(reserve(nullptr, size + slack, PROT_NONE));
    const std::size_t before = slack - start % slack;
    *address = start + before;
    munmap(pointer(start), before);
    if (before < slack) munmap(pointer(*address + size), slack - before);
    state().reservations[*address] = size;
  });
}

SIM_API int cuMemAddressFree(CUdeviceptr address, std::size_t size) {
  return in_driver(__func__, [&] {
    const auto found = state().reservations.find(address);
    require_valid(found != state().reservations.end() && found->second == size);
    state().reservations.erase(found);
    munmap(pointer(address), size);
  });
}

SIM_API int cuMemMap(CUdeviceptr address, std::size_t size, std::size_t offset,
                     CUmemGenericAllocationHandle handle, unsigned long long flags) {
  return in_driver(__func__, [&] {
    require_valid(offset == 0 && flags == 0 && size > 0 && size <= physical_at(handle).size);
    require_valid(address % kGranularity == 0 && size % kGranularity == 0);
    require_valid(is_reserved(address, size) && !overlaps_a_block(address, size));
    const int owner = physical_at(handle).owner;
    reserve(pointer(address), size, PROT_READ | PROT_WRITE);
    state().blocks.emplace(address, Block{Block::kMapped, size, owner, -1});
  });
}

SIM_API int cuMemUnmap(CUdeviceptr address, std::size_t size) {
  return in_driver(__func__, [&] {
    CUdeviceptr end = address;
    while (end < address + size) end += block_at(end, {Block::kMapped}).size;
    require_valid(size > 0 && end == address + size);
    auto& blocks = state().blocks;
    blocks.erase(blocks.find(address), blocks.lower_bound(address + size));
    reserve(pointer(address), size, PROT_NONE);
  });
}

SIM_API int cuMemSetAccess(CUdeviceptr address, std::size_t size, const CUmemAccessDesc* grants,
                           std::size_t count) {
  return in_driver(__func__, [&] {
    for (CUdeviceptr at = address; at < address + size;) {
      Block& block = block_at(at, {Block::kMapped});
      set_readers(block.readers, block.owner, grants, count);
      at += block.size;
    }
  });
}

}  // namespace torch_peer::sim
