#include "shared_library.h"

#include <dlfcn.h>
#include <limits.h>
#include <link.h>
#include <stdlib.h>

namespace torch_peer {

SharedLibrary::SharedLibrary(std::string soname, Failure failure)
    : soname_(soname), failure_(failure), handle_(dlopen(soname.c_str(), RTLD_LAZY | RTLD_LOCAL)) {
  if (handle_) return;
  const char* reason = dlerror();
  throw Error(Kind::kAbsent, reason ? reason : soname + ": cannot be loaded");
}

void* SharedLibrary::find(const char* symbol) const { return dlsym(handle_, symbol); }

std::string SharedLibrary::path() const {
  link_map* map = nullptr;
  char resolved[PATH_MAX];
  const bool found = dlinfo(handle_, RTLD_DI_LINKMAP, &map) == 0 && realpath(map->l_name, resolved);
  return found ? resolved : soname_;
}

void SharedLibrary::missing(const char* symbol) const {
  throw Error(Kind::kAbsent,
              path() + " has no " + symbol + ": the driver is too old, so upgrade it");
}

}  // namespace torch_peer
