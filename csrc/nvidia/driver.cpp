#include "driver.h"

#include "../per_process.h"

namespace torch_peer::nvidia {
namespace {

void fail(const SharedLibrary& library, const char* function, int status) {
  const char* name = nullptr;
  Kind kind = Kind::kOther;
  std::string cause;
  switch (status) {
    TORCH_PEER_CUDA_ERRORS(TORCH_PEER_ERROR_CASE)
    default:
      decltype(Driver::cuGetErrorName)(library, "cuGetErrorName").quietly(status, &name);
  }
  if (!name) name = "CUDA error";
  throw Error(kind,
              std::string(function) + " failed with " + name + " (" + std::to_string(status) + ")" +
                  (cause.empty() ? "" : ": " + cause),
              name);
}

PerProcess<Driver> instance;

}  // namespace

Driver::Driver() : library(kLibrary, fail) { cuInit(0); }

CUdevice Driver::device(int ordinal) const {
  CUdevice device = 0;
  cuDeviceGet(&device, ordinal);
  return device;
}

const Driver& driver() { return instance.get(); }

PrimaryContext::PrimaryContext(int ordinal) : cu_(driver()), device_(cu_.device(ordinal)) {
  cu_.cuDevicePrimaryCtxRetain(&context_, device_);
}

PrimaryContext::~PrimaryContext() { cu_.cuDevicePrimaryCtxRelease_v2.quietly(device_); }

OnDevice::OnDevice(int ordinal) : cu_(driver()), context_(ordinal) {
  cu_.cuCtxPushCurrent_v2(context_.get());
}

OnDevice::~OnDevice() {
  CUcontext popped = nullptr;
  cu_.cuCtxPopCurrent_v2.quietly(&popped);
}

}  // namespace torch_peer::nvidia
