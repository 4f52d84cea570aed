// Gives a CPU build of torch its "cuda" device: a caching allocator over the stand-in driver, generators, and
// operators that compute on the CPU.
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <ATen/native/CPUFallback.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <unistd.h>

#include <map>

extern "C" {
int cuInit(unsigned), cuDeviceGetCount(int *), cuCtxGetDevice(int *), cuCtxSynchronize();
int cuDevicePrimaryCtxGetState(int, unsigned *, int *), cuMemGetInfo_v2(size_t *, size_t *);
int cuMemAlloc_v2(void **, size_t), cuMemHostAlloc(void **, size_t, unsigned), cuMemFree_v2(void *);
int cuPointerGetAttribute(void *, int, const void *), standinSetDevice(int), standinBytes(char **, const void *);
void standinFail(int);
}

namespace {
using at::Tensor;
using c10::Device;
using c10::DeviceIndex;
using c10::Stream;
constexpr auto CUDA = c10::DeviceType::CUDA;
constexpr int ASSERTED = 710;

std::string message(int code) {
  static const std::map<int, std::string> texts = {
      {2, "out of memory"}, {3, "initialization error"}, {100, "no CUDA-capable device is detected"},
      {101, "invalid device ordinal"}, {700, "an illegal memory access was encountered"},
      {ASSERTED, "device-side assert triggered"}};
  return "CUDA error: " + (texts.count(code) ? texts.at(code) : "unknown error") +
         "\nCUDA kernel errors might be asynchronously reported at some other API call, so the stacktrace below "
         "might be incorrect.\nFor debugging consider passing CUDA_LAUNCH_BLOCKING=1\n"
         "Compile with `TORCH_USE_CUDA_DSA` to enable device-side assertions.\n";
}

void check(int code) {
  if (code) throw c10::AcceleratorError({__func__, __FILE__, __LINE__}, code, message(code));
}

int count() {
  int found = 0;
  return cuInit(0) || cuDeviceGetCount(&found) ? 0 : found;
}

DeviceIndex current() {
  int index = 0;
  check(cuInit(0));
  check(cuCtxGetDevice(&index));
  return index;
}

struct Guard final : c10::impl::DeviceGuardImplInterface {
  c10::DeviceType type() const override { return CUDA; }
  Device getDevice() const override { return {CUDA, current()}; }
  void setDevice(Device device) const override { check(cuInit(0)), check(standinSetDevice(device.index())); }
  void uncheckedSetDevice(Device device) const noexcept override { standinSetDevice(device.index()); }
  Device exchangeDevice(Device device) const override {
    Device before = getDevice();
    setDevice(device);
    return before;
  }
  DeviceIndex deviceCount() const noexcept override { return count(); }
  Stream getStream(Device device) const override { return Stream(Stream::DEFAULT, device); }
  Stream getDefaultStream(Device device) const override { return getStream(device); }
  Stream getNewStream(Device device, int) const override { return getStream(device); }
  Stream exchangeStream(Stream stream) const override { return stream; }
  void record(void **, const Stream &, const DeviceIndex, const c10::EventFlag) const override {}
  void block(void *, const Stream &) const override {}
  bool queryEvent(void *) const override { return true; }
  bool queryStream(const Stream &) const override { return true; }
  void synchronizeStream(const Stream &) const override { check(cuCtxSynchronize()); }
  void synchronizeDevice(const DeviceIndex) const override { check(cuCtxSynchronize()); }
};
C10_REGISTER_GUARD_IMPL(CUDA, Guard);

// Each block is a segment of its own. A freed one stays reserved, and the next request of its size gets it.
struct Block { size_t size, requested; int device; bool active; };
auto &blocks = *new std::map<void *, Block>;
auto &mutex = *new std::recursive_mutex;
pid_t allocating_process;
#define LOCKED std::lock_guard<std::recursive_mutex> locked(mutex)

int empty_cache() {
  LOCKED;
  for (auto at = blocks.begin(); at != blocks.end();) {
    if (at->second.active) { ++at; continue; }
    if (int code = cuMemFree_v2(at->first)) return code;
    at = blocks.erase(at);
  }
  return 0;
}

void release(void *address) {
  if (allocating_process != getpid()) return;
  LOCKED;
  blocks.at(address).active = false;
}

[[noreturn]] void out_of_memory(size_t size, int device) {
  size_t free = 0, total = 0, held = 0;
  cuMemGetInfo_v2(&free, &total);
  for (auto &[address, block] : blocks) held += block.device == device ? block.size : 0;
  char text[400];
  snprintf(text, sizeof text,
           "CUDA out of memory. Tried to allocate %.2f MiB. GPU %d has a total capacity of %.2f MiB of which %.2f MiB "
           "is free. Of the allocated memory %.2f MiB is allocated by PyTorch, and 0 bytes is reserved by PyTorch but "
           "unallocated.", size / 1048576., device, total / 1048576., free / 1048576., held / 1048576.);
  C10_THROW_ERROR(OutOfMemoryError, text);
}

struct DeviceAllocator final : c10::Allocator {
  c10::DataPtr allocate(size_t requested) override {
    Device device(CUDA, current());
    if (!requested) return {nullptr, device};
    check(cuCtxSynchronize());
    LOCKED;
    allocating_process = getpid();
    size_t size = (requested + 511) / 512 * 512;
    void *address = nullptr;
    for (auto &[cached, block] : blocks)
      if (!block.active && block.size == size && block.device == device.index()) address = cached;
    if (!address && cuMemAlloc_v2(&address, size) && (empty_cache() || cuMemAlloc_v2(&address, size)))
      out_of_memory(size, device.index());
    blocks[address] = {size, requested, device.index(), true};
    return {address, address, release, device};
  }
  void copy_data(void *, const void *, size_t) const override { TORCH_CHECK(false, "The stand-in has no lazy clones."); }
} device_allocator;
REGISTER_ALLOCATOR(CUDA, &device_allocator)

struct PinnedAllocator final : c10::Allocator {
  c10::DataPtr allocate(size_t size) override {
    void *address = nullptr;
    check(cuInit(0));
    if (size) check(cuMemHostAlloc(&address, size, 0));
    return {address, address, [](void *freed) { cuMemFree_v2(freed); }, at::kCPU};
  }
  void copy_data(void *to, const void *from, size_t size) const override { default_copy_data(to, from, size); }
} pinned_allocator;

// As in CUDA, the state is a seed and an offset.
struct DeviceGenerator final : c10::GeneratorImpl {
  uint64_t state[2] = {c10::detail::getNonDeterministicRandom(), 0};
  explicit DeviceGenerator(DeviceIndex index) : GeneratorImpl({CUDA, index}, c10::DispatchKeySet(c10::DispatchKey::CUDA)) {}
  void set_current_seed(uint64_t seed) override { state[0] = seed, state[1] = 0; }
  void set_offset(uint64_t offset) override { state[1] = offset; }
  uint64_t get_offset() const override { return state[1]; }
  uint64_t current_seed() const override { return state[0]; }
  uint64_t seed() override { return set_current_seed(c10::detail::getNonDeterministicRandom()), state[0]; }
  void set_state(const c10::TensorImpl &given) override {
    TORCH_CHECK(given.numel() == sizeof state, "RNG state is wrong size");
    memcpy(state, given.data(), sizeof state);
  }
  c10::intrusive_ptr<c10::TensorImpl> get_state() const override {
    auto bytes = at::detail::empty_cpu({sizeof state}, at::kByte);
    memcpy(bytes.data_ptr(), state, sizeof state);
    return bytes.getIntrusivePtr();
  }
  DeviceGenerator *clone_impl() const override {
    auto copy = new DeviceGenerator(device_.index());
    memcpy(copy->state, state, sizeof state);
    return copy;
  }
};

const at::Generator &default_generator(DeviceIndex index) {
  static auto &generators = *new std::map<int, at::Generator>;
  if (index < 0) index = current();
  LOCKED;
  return generators.try_emplace(index, at::make_generator<DeviceGenerator>(index)).first->second;
}

void resize_storage(c10::StorageImpl *storage, size_t size) {
  c10::DeviceGuard guard(storage->device());
  TORCH_CHECK(storage->resizable(), "Trying to resize storage that is not resizable");
  c10::DataPtr fresh = device_allocator.allocate(size);
  if (size_t kept = std::min(size, storage->nbytes())) {
    char *from, *to;
    check(standinBytes(&from, storage->data()));
    check(standinBytes(&to, fresh.get()));
    memcpy(to, from, kept);
  }
  storage->set_data_ptr_noswap(std::move(fresh));
  storage->set_nbytes(size);
}

Tensor on_host(const Tensor &tensor) {
  if (!tensor.is_cuda()) return tensor;
  char *bytes;
  check(standinBytes(&bytes, tensor.storage().data()));
  Tensor alias = at::from_blob(bytes + tensor.storage_offset() * tensor.itemsize(), tensor.sizes(), tensor.strides(),
                               at::TensorOptions(tensor.dtype()));
  alias._set_conj(tensor.is_conj());
  alias._set_neg(tensor.is_neg());
  return alias;
}

Tensor &copy(Tensor &self, const Tensor &source, bool) {
  if (self.numel()) on_host(self).copy_(on_host(source));
  return self;
}

void place(const Tensor &self, at::IntArrayRef size, at::IntArrayRef stride, int64_t offset) {
  auto impl = self.unsafeGetTensorImpl();
  impl->set_storage_offset(offset);
  stride.data() ? impl->set_sizes_and_strides(size, stride) : impl->set_sizes_contiguous(size);
  size_t needed = at::detail::computeStorageNbytes(size, self.strides(), self.itemsize(), offset);
  if (self.numel() && needed > self.storage().nbytes()) resize_storage(self.storage().unsafeGetStorageImpl(), needed);
}

const Tensor &resize(const Tensor &self, at::IntArrayRef size, std::optional<at::MemoryFormat> format) {
  if (self.sizes() != size) place(self, size, {}, self.storage_offset());
  if (format) self.unsafeGetTensorImpl()->empty_tensor_restride(*format);
  return self;
}

Tensor &set_storage(Tensor &self, at::Storage storage, int64_t offset, at::IntArrayRef size, at::IntArrayRef stride) {
  TORCH_CHECK(storage.device() == self.device(), "Attempted to set the storage of a tensor on device \"", self.device(),
              "\" to a storage on different device \"", storage.device(), "\".");
  self.unsafeGetTensorImpl()->set_storage_keep_dtype(std::move(storage));
  place(self, size, stride, offset);
  return self;
}

Tensor &set_empty(Tensor &self) { return set_storage(self, at::empty({0}, self.options()).storage(), 0, {0}, {}); }

Tensor copy_and_resize(const Tensor &source, const Tensor &target) {
  Tensor self = resize(target, source.sizes(), {});
  return copy(self, source, false);
}

const c10::DispatchKeySet KEYS(c10::DispatchKey::CUDA);

Tensor empty(at::IntArrayRef size, std::optional<at::ScalarType> type, std::optional<at::Layout>,
             std::optional<Device> device, std::optional<bool>, std::optional<at::MemoryFormat> format) {
  c10::DeviceGuard guard(device.value_or(Device(CUDA)));
  return at::detail::empty_generic(size, &device_allocator, KEYS, c10::dtype_or_default(type), format);
}

Tensor empty_strided(at::IntArrayRef size, at::IntArrayRef stride, std::optional<at::ScalarType> type,
                     std::optional<at::Layout>, std::optional<Device> device, std::optional<bool>) {
  c10::DeviceGuard guard(device.value_or(Device(CUDA)));
  return at::detail::empty_strided_generic(size, stride, &device_allocator, KEYS, c10::dtype_or_default(type));
}

// For operators that touch no element.
void as_on_cpu(const c10::OperatorHandle &op, torch::jit::Stack *stack) {
  op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), stack);
}

// Lends the CPU's generator to one operator, with a seed that is drawn from the device's generator.
struct Drawing {
  at::Generator cpu = at::detail::getDefaultCPUGenerator();
  Tensor before = cpu.get_state();
  explicit Drawing(at::Generator device) {
    device.set_offset(device.get_offset() + 4);
    cpu.set_current_seed(device.current_seed() * 2654435761u + device.get_offset());
  }
  ~Drawing() { cpu.set_state(before); }
};

c10::IValue with_zero_indices(const c10::IValue &value) {
  if (value.isTensor() && value.toTensor().defined() && value.toTensor().scalar_type() == at::kLong)
    return value.toTensor().clone().zero_();
  if (!value.isList()) return value;
  auto list = value.toList().copy();
  for (size_t index = 0; index < list.size(); index++) list.set(index, with_zero_indices(list.get(index)));
  return list;
}

void compute(const c10::OperatorHandle &op, torch::jit::Stack *stack) {
  check(cuInit(0));
  size_t first = stack->size() - op.schema().arguments().size();
  std::optional<Drawing> drawing;
  if (op.hasTag(at::Tag::nondeterministic_seeded)) {
    std::optional<at::Generator> given;
    DeviceIndex index = -1;
    for (size_t at = first; at < stack->size(); at++) {
      c10::IValue &value = (*stack)[at];
      if (value.isTensor() && value.toTensor().defined() && value.toTensor().is_cuda()) index = value.toTensor().get_device();
      if (value.isGenerator()) given = value.toGenerator(), value = c10::IValue();
    }
    drawing.emplace(given ? *given : default_generator(index));
  }
  torch::jit::Stack arguments = *stack;
  try {
    at::native::cpu_fallback(op, stack);
  } catch (const c10::Error &error) {
    const std::string &text = error.msg();
    if (text.find("out of bounds") == text.npos && text.find("out of range in self") == text.npos) throw;
    // A launch returns before the device meets the bad index, so it is the next call that fails.
    *stack = arguments;
    for (size_t at = first; at < stack->size(); at++) (*stack)[at] = with_zero_indices((*stack)[at]);
    at::native::cpu_fallback(op, stack);
    standinFail(ASSERTED);
    const char *blocking = getenv("CUDA_LAUNCH_BLOCKING");
    if (blocking && *blocking == '1') check(ASSERTED);
  }
}
}  // namespace

namespace at {
struct CUDAHooks final : CUDAHooksInterface {
  explicit CUDAHooks(CUDAHooksArgs) {}
  void init() const override { check(cuInit(0)); }
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return count(); }
  bool hasCUDA() const override { return count(); }
  int getNumGPUs() const override { return count(); }
  DeviceIndex deviceCount() const override { return count(); }
  DeviceIndex getCurrentDevice() const override { return current(); }
  DeviceIndex current_device() const override { return current(); }
  std::string showConfig() const override { return "  - A stand-in for CUDA\n"; }
  const Generator &getDefaultGenerator(DeviceIndex index) const override { return default_generator(index); }
  Generator getNewGenerator(DeviceIndex index) const override { return make_generator<DeviceGenerator>(index); }
  Allocator *getPinnedMemoryAllocator() const override { return &pinned_allocator; }
  Allocator *getCUDADeviceAllocator() const override { return &device_allocator; }
  bool hasPrimaryContext(DeviceIndex index) const override {
    unsigned flags;
    int active = 0;
    return !cuDevicePrimaryCtxGetState(index, &flags, &active) && active;
  }
  bool isPinnedPtr(const void *address) const override {
    unsigned type = 0;
    return !cuPointerGetAttribute(&type, 2, address) && type == 1;
  }
};
REGISTER_CUDA_HOOKS(CUDAHooks)
}  // namespace at

TORCH_LIBRARY_IMPL(_, CUDA, library) { library.fallback(torch::CppFunction::makeFromBoxedFunction<&compute>()); }

TORCH_LIBRARY_IMPL(aten, CUDA, library) {
  library.impl("empty.memory_format", empty);
  library.impl("empty_strided", empty_strided);
  library.impl("copy_", copy);
  library.impl("_copy_from_and_resize", copy_and_resize);
  library.impl("resize_", resize);
  library.impl("set_", set_empty);
  library.impl("set_.source_Storage_storage_offset", set_storage);
  for (auto name : {"as_strided", "view", "_reshape_alias", "unfold", "view_as_real", "view_as_complex", "is_set_to",
                    "set_.source_Storage", "set_.source_Tensor"})
    library.impl(name, torch::CppFunction::makeFromBoxedFunction<&as_on_cpu>());
}

TORCH_LIBRARY(standin, library) {
  library.def("default_generator", [](int64_t index) { return default_generator(index); });
}

// For site/standin_torch.py.
extern "C" {
const char *standin_message(int code) {
  thread_local std::string text;
  return (text = message(code)).c_str();
}

int standin_empty_cache() { return empty_cache(); }

size_t standin_blocks(size_t *rows, size_t room) {
  LOCKED;
  if (blocks.size() <= room)
    for (auto &[address, block] : blocks)
      for (size_t column : {(size_t)address, block.size, block.requested, (size_t)block.device, (size_t)block.active})
        *rows++ = column;
  return blocks.size();
}

void standin_swap(c10::StorageImpl *one, c10::StorageImpl *other) {
  size_t size = one->nbytes();
  other->set_data_ptr_noswap(one->set_data_ptr(std::move(other->mutable_data_ptr())));
  one->set_nbytes(other->nbytes());
  other->set_nbytes(size);
}
}
