#pragma once

#include <unistd.h>

#include <atomic>
#include <memory>
#include <string>

#include "error.h"

namespace torch_peer {

// A driver, started on first use. A failed start is tried again by the next call.
//
// There is no lock, because a fork would leave it held in the child. Racing threads each start
// the driver, which vendors allow, and one result is kept. A child forked during or after a
// start is refused before it can reach the driver's own locks.
template <class Driver>
class PerProcess {
 public:
  Driver& get() {
    if (starts_ > 0 && starter_ != getpid()) {
      throw Error(Kind::kOther,
                  std::string(Driver::kName) +
                      " was started before this process was forked, and cannot be used "
                      "after a fork: use the 'spawn' start method, or ask with "
                      "topology(fork_safe=True)");
    }
    Driver* driver = driver_.load();
    if (driver) return *driver;
    starter_ = getpid();
    ++starts_;
    try {
      auto fresh = std::make_unique<Driver>();
      return driver_.compare_exchange_strong(driver, fresh.get()) ? *fresh.release() : *driver;
    } catch (const std::exception&) {
      --starts_;
      throw;
    }
  }

 private:
  std::atomic<Driver*> driver_{nullptr};
  std::atomic<int> starts_{0};
  std::atomic<pid_t> starter_{0};
};

}  // namespace torch_peer
