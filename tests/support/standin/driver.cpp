// A stand-in for libcuda.so.1.
//
// A process's share of a device is the length of an open-file-description lock on the device's file. Linux drops
// such a lock when the last descriptor and the last mapping of the file go, as NVIDIA's driver drops a context.
#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <map>
#include <mutex>
#include <sstream>
#include <string>
#include <vector>

namespace {
enum { OK = 0, INVALID = 1, NO_MEMORY = 2, NOT_INITIALISED = 3, NO_DEVICE = 100, BAD_DEVICE = 101, GONE = 999 };
enum Kind { DEVICE, PINNED, MANAGED };
constexpr off_t SLOTS = 64, SLOT = off_t(1) << 44;

struct Device { std::string path; int fd = -1; off_t slot = -1; size_t used = 0; };
struct Allocation { size_t size, mapped; char *bytes; Kind kind; int device; };

pid_t owner;
int sticky;
thread_local int current;
auto &devices = *new std::vector<Device>;
auto &allocations = *new std::map<uintptr_t, Allocation>;
auto &mutex = *new std::recursive_mutex;
#define LOCKED std::lock_guard<std::recursive_mutex> locked(mutex)
#define TRY(call) if (int failure = (call)) return failure

size_t setting(const char *name) { return strtoull(getenv(name), nullptr, 10); }
int started() { return owner == getpid() ? OK : NOT_INITIALISED; }

int lock(int fd, short type, off_t start, off_t length) {
  struct flock range = {type, SEEK_SET, start, length, 0};
  return fcntl(fd, F_OFD_SETLK, &range);
}

size_t used_by_all(const Device &device) {
  size_t total = device.used;
  for (off_t slot = 0; slot < SLOTS; slot++) {
    struct flock range = {F_WRLCK, SEEK_SET, slot * SLOT, 1, 0};
    if (fcntl(device.fd, F_OFD_GETLK, &range) == 0 && range.l_type != F_UNLCK) total += range.l_len - 1;
  }
  return total;
}

void hold(Device &device, size_t used) {
  lock(device.fd, F_WRLCK, device.slot * SLOT, used + 1);
  lock(device.fd, F_UNLCK, device.slot * SLOT + used + 1, SLOT - used - 1);
  device.used = used;
}

int take(Device &device, size_t size) {
  size_t capacity = setting("STANDIN_CAPACITY");
  if (size > capacity) return NO_MEMORY;
  hold(device, device.used + size);
  if (used_by_all(device) <= capacity) return OK;
  hold(device, device.used - size);
  return NO_MEMORY;
}

// Makes the context of the current device, which takes memory.
int context() {
  TRY(started());
  TRY(sticky);
  LOCKED;
  Device &device = devices[current];
  if (device.slot >= 0) return fcntl(device.fd, F_GETFD) < 0 ? GONE : OK;
  for (off_t slot = 0; slot < SLOTS && device.slot < 0; slot++)
    if (lock(device.fd, F_WRLCK, slot * SLOT, 1) == 0) device.slot = slot;
  if (device.slot < 0) return NO_MEMORY;
  if (take(device, setting("STANDIN_CONTEXT"))) {
    lock(device.fd, F_UNLCK, device.slot * SLOT, SLOT);
    device.slot = -1;
    return NO_MEMORY;
  }
  mmap(nullptr, 4096, PROT_READ, MAP_SHARED, device.fd, 0);  // Forks inherit this, and it keeps the share too.
  return OK;
}

// The host cannot read a device address: the bytes lie behind as many pages that allow no access.
int allocate(uintptr_t *address, size_t size, Kind kind) {
  TRY(context());
  LOCKED;
  if (kind == DEVICE) TRY(take(devices[current], size));
  size_t pages = (size / 4096 + 1) * 4096, hidden = kind == DEVICE ? pages : 0;
  int sharing = kind == PINNED ? MAP_SHARED : MAP_PRIVATE;
  char *start = (char *)mmap(nullptr, hidden + pages, PROT_NONE, sharing | MAP_ANONYMOUS, -1, 0);
  if (start == MAP_FAILED || mprotect(start + hidden, pages, PROT_READ | PROT_WRITE)) {
    if (start != MAP_FAILED) munmap(start, hidden + pages);
    if (kind == DEVICE) hold(devices[current], devices[current].used - size);
    return NO_MEMORY;
  }
  madvise(start, hidden + pages, MADV_DONTFORK);
  allocations[*address = (uintptr_t)start] = {size, hidden + pages, start + hidden, kind, current};
  return OK;
}

const std::pair<const uintptr_t, Allocation> *containing(uintptr_t address) {
  LOCKED;
  auto after = allocations.upper_bound(address);
  if (after == allocations.begin()) return nullptr;
  --after;
  return address < after->first + after->second.size ? &*after : nullptr;
}
}  // namespace

extern "C" {
int cuInit(unsigned) {
  if (owner) return started();
  LOCKED;
  if (owner) return started();
  std::vector<size_t> visible;
  if (const char *chosen = getenv("CUDA_VISIBLE_DEVICES")) {
    std::stringstream list(chosen);
    for (size_t index; list >> index && index < setting("STANDIN_DEVICES"); list.ignore()) visible.push_back(index);
  } else {
    for (size_t index = 0; index < setting("STANDIN_DEVICES"); index++) visible.push_back(index);
  }
  if (visible.empty()) return NO_DEVICE;
  for (size_t index : visible) {
    std::string path = std::string(getenv("STANDIN_FOLDER")) + "/dev/nvidia" + std::to_string(index);
    devices.push_back({path, open(path.c_str(), O_RDWR | O_CLOEXEC)});
  }
  owner = getpid();
  return OK;
}

int cuDeviceGetCount(int *count) { TRY(started()); *count = devices.size(); return OK; }
int cuCtxGetDevice(int *device) { TRY(started()); *device = current; return OK; }
int cuCtxSynchronize() { return context(); }

int cuDevicePrimaryCtxGetState(int device, unsigned *flags, int *active) {
  TRY(started());
  if (device < 0 || device >= (int)devices.size()) return BAD_DEVICE;
  *flags = 0, *active = devices[device].slot >= 0;
  return OK;
}

int cuMemGetInfo_v2(size_t *free, size_t *total) {
  TRY(context());
  LOCKED;
  *total = setting("STANDIN_CAPACITY");
  *free = *total - std::min(*total, used_by_all(devices[current]));
  return OK;
}

int cuMemAlloc_v2(uintptr_t *address, size_t size) { return allocate(address, size, DEVICE); }
int cuMemHostAlloc(uintptr_t *address, size_t size, unsigned) { return allocate(address, size, PINNED); }
int cuMemAllocManaged(uintptr_t *address, size_t size, unsigned) { return allocate(address, size, MANAGED); }

int cuMemFree_v2(uintptr_t address) {
  TRY(started());
  TRY(sticky);
  LOCKED;
  auto found = allocations.find(address);
  if (found == allocations.end()) return INVALID;
  Allocation &freed = found->second;
  munmap((void *)address, freed.mapped);
  if (freed.kind == DEVICE) hold(devices[freed.device], devices[freed.device].used - freed.size);
  allocations.erase(found);
  return OK;
}

int cuPointerGetAttribute(void *answer, int attribute, uintptr_t address) {
  enum { MEMORY_TYPE = 2, IS_MANAGED = 8, DEVICE_ORDINAL = 9 };
  TRY(started());
  auto found = containing(address);
  if (!found) return INVALID;
  switch (attribute) {
    case MEMORY_TYPE: *(unsigned *)answer = found->second.kind == PINNED ? 1 : 2; return OK;
    case IS_MANAGED: *(unsigned *)answer = found->second.kind == MANAGED; return OK;
    case DEVICE_ORDINAL: *(int *)answer = found->second.device; return OK;
  }
  return INVALID;
}

// The names that start with "standin" do what the runtime and the hardware do for a real driver.
int standinSetDevice(int device) {
  TRY(started());
  if (device < 0 || device >= (int)devices.size()) return BAD_DEVICE;
  current = device;
  return OK;
}

void standinFail(int code) { sticky = code; }

int standinBytes(char **bytes, uintptr_t address) {
  TRY(started());
  TRY(sticky);
  auto found = containing(address);
  if (!found) return sticky = 700;
  *bytes = found->second.bytes + (address - found->first);
  return OK;
}

int cuMemcpyDtoH_v2(void *host, uintptr_t address, size_t size) {
  char *bytes;
  TRY(standinBytes(&bytes, address));
  memcpy(host, bytes, size);
  return OK;
}

int cuMemcpyHtoD_v2(uintptr_t address, const void *host, size_t size) {
  char *bytes;
  TRY(standinBytes(&bytes, address));
  memcpy(bytes, host, size);
  return OK;
}
}
