// Drives the whole C++ core from many threads, for the sanitizers. Usage: exercise VENDOR
// The machine has three devices; 0 reaches 1, 1 reaches 2, and the first start fails.
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <thread>

#include "../../csrc/answers.h"
#include "../../csrc/c_api.h"
#include "../../csrc/registry.h"

using namespace torch_peer;

#define EXPECT(condition) \
  if (!(condition)) std::fprintf(stderr, "line %d: %s\n", __LINE__, #condition), std::exit(1)

template <class Body>
std::string error_of(Body body) {
  try {
    body();
  } catch (const std::exception& error) {
    return error.what();
  }
  return "";
}

Reply resolve(const Question& question) {
  const std::string& vendor = question.device_type;
  const bool answer = backend_for(vendor).can_access(int(question.device), int(question.peer));
  AnswerTable::of(vendor.c_str()).set(question.device, question.peer, answer);
  return {TORCH_PEER_OK, answer, ""};
}

bool can_device_access_peer(const std::string& vendor, int device, int peer) {
  int answer = 0;
  EXPECT(torch_peer_operator(vendor.c_str(), device, peer, &answer) == TORCH_PEER_OK);
  return answer;
}

void ask(const std::string& vendor) {
  Backend& backend = backend_for(vendor);
  EXPECT(backend.device_count() == 3);
  for (int round = 0; round < 20; ++round) {
    EXPECT(can_device_access_peer(vendor, 0, 1) && !can_device_access_peer(vendor, 1, 0));
    const std::string type = "type" + std::to_string(round);
    AnswerTable& table = AnswerTable::of(type.c_str());
    for (std::int64_t index : {-1L, 127L, 128L, 1L << 40}) table.set(index, index, true);
    EXPECT(!table.get(128, 128) && !table.get(-1, 0));
    table.clear();
  }
  EXPECT(backend.has_atomics(0, 1) && !backend.has_atomics(1, 2));
  EXPECT(backend.uuid(2).size() == 16 && backend.name(2) == "Test GPU 2");
  EXPECT(backend.pci_address(0).size() == 12 && !backend.driver_identity().empty());
  EXPECT(backend.platform(0) == 0 && !backend.is_integrated(0) && !backend.is_exclusive(0));
  EXPECT(!error_of([&] { backend.can_access(0, 3); }).empty());
  EXPECT(!error_of([&] { backend.can_access(-1, 0); }).empty());
}

void transfer(const std::string& vendor) {
  Backend& backend = backend_for(vendor);
  Memory& memory = backend.memory();
  backend.hold_context(0);
  backend.hold_context(1);
  const Bytes data(4096, 7);
  const Address near = memory.allocate(0, data.size()), far = memory.allocate(1, data.size());
  memory.upload(1, far, {data.data(), data.size()});
  const Bytes handle = memory.share(1, far);
  if (vendor == "nvidia") {
    backend.enable_peer(0, 1);
    EXPECT(backend.has_context(0) && backend.exchange_fabric_handle(0));
    EXPECT(!error_of([&] { memory.map(0, handle, data.size()); }).empty());  // not another process
    EXPECT(!error_of([&] { memory.map(0, Bytes(3), data.size()); }).empty());
  } else if (vendor == "amd") {
    backend.enable_peer(0, 1);
    EXPECT(!error_of([&] { memory.map(0, handle, data.size()); }).empty());
  } else {
    EXPECT(backend.fabric_edges(0, 1).at(0).model == "XeLink");
    const Address opened = memory.map(0, handle, data.size());
    EXPECT(opened != far && memory.download(0, opened, data.size()) == data);
    memory.unmap(0, opened, data.size());
    EXPECT(!error_of([&] { memory.map(0, Bytes(3), data.size()); }).empty());
    Bytes address(sizeof far);
    std::memcpy(address.data(), &far, sizeof far);
    EXPECT(memory.map(0, address, data.size()) == far);
    memory.unmap(0, far, data.size());
  }
  memory.kernel_copy(0, memory.load_kernel(0), near, far, data.size());
  memory.copy(0, near, far, data.size());
  EXPECT(memory.time_copies(0, 1, far, near, {{data.size(), 2}, {16, 1}}).at(1) > 0);
  EXPECT(memory.download(0, near, data.size()) == data && backend.current_device() == 0);
}

int main(int, char** arguments) {
  const std::string vendor = arguments[1];
  serve_c_callers(resolve);
  EXPECT(!error_of([] { backend_for("other"); }).empty());
  EXPECT(error_of([&] { backend_for(vendor).device_count(); }).find(" failed with") < 20);
  std::vector<std::thread> threads;
  for (int n = 0; n < 16; ++n) threads.emplace_back([&] { ask(vendor), transfer(vendor); });
  for (std::thread& thread : threads) thread.join();
  if (vendor == "nvidia") EXPECT(backend_for(vendor).disable_peer(0, 1));
  std::puts("done");
}
