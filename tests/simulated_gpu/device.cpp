// The "cuda" device type for a CPU build of torch: memory, streams and events.
// Nothing is judged here. What happens is written to a log, which timeline.py reads.
#include <ATen/EmptyTensor.h>
#include <ATen/core/Tensor.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/DeviceGuard.h>
#include <c10/core/StreamGuard.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <torch/csrc/distributed/c10d/Types.hpp>
#include <torch/csrc/distributed/c10d/Work.hpp>
#include <torch/library.h>

#include <array>
#include <atomic>
#include <cstring>
#include <deque>
#include <mutex>

using namespace c10;

namespace {

// The order is that of `Timeline._handlers`.
enum Happening : int64_t {
  ALLOCATED,         // address, bytes, stream
  FREED,             // address
  PINNED,            // address, bytes
  STREAM_RECORDED,   // address, stream
  EVENT_RECORDED,    // event, stream
  EVENT_DESTROYED,   // event
  STREAM_WAITED,     // event, stream
  EVENT_AWAITED,     // event, thread
  STREAM_AWAITED,    // stream, thread
  DEVICE_AWAITED,    // nothing, thread
  EVENT_SEEN_DONE,   // event
};
using Entry = std::array<int64_t, 4>;

constexpr DeviceIndex DEVICES = 8;

// Never destroyed, since tensors are still freed while the process exits.
auto& log_mutex = *new std::mutex;
auto& entries = *new std::deque<Entry>;
void (*read_log)() = nullptr;

thread_local DeviceIndex thread_device = 0;
thread_local StreamId thread_stream = 0;
std::atomic<int64_t> streams_made{0}, events_made{0}, allocated{0}, peak{0};

void note(Happening what, int64_t first = 0, int64_t second = 0, int64_t third = 0) {
  std::lock_guard<std::mutex> lock(log_mutex);
  entries.push_back({what, first, second, third});
}

// Downloads must have arrived by the time that the host goes on.
void note_and_read(Happening what, int64_t which = 0) {
  note(what, which, (int64_t)pthread_self());  // another thread may be the one to read it
  read_log();
}

int64_t number(const void* pointer) {
  return reinterpret_cast<int64_t>(pointer);
}

// All bits are set, so that a float that was never written reads as NaN.
void* poisoned_memory(size_t bytes) {
  return bytes ? memset(aligned_alloc(64, (bytes + 63) / 64 * 64), 0xFF, bytes) : nullptr;
}

struct HostBacked : Allocator {
  void copy_data(void* target, const void* source, size_t bytes) const override {
    memcpy(target, source, bytes);
  }
};

struct DeviceAllocator_ : HostBacked {
  struct Block {
    void* data;
    int64_t bytes;
  };

  DataPtr allocate(size_t bytes) override {
    Device device(kCUDA, thread_device);
    if (!bytes) return {nullptr, device};
    auto* block = new Block{poisoned_memory(bytes), static_cast<int64_t>(bytes)};
    note(ALLOCATED, number(block->data), bytes, thread_stream);
    peak = std::max(peak.load(), allocated += bytes);
    return {block->data, block, release, device};
  }

  static void release(void* context) {
    std::unique_ptr<Block> block(static_cast<Block*>(context));
    note(FREED, number(block->data));
    allocated -= block->bytes;
    free(block->data);
  }
};

// Never frees: torch's own pinned allocator also keeps a block until the copies that use it have ended.
struct PinnedAllocator : HostBacked {
  DataPtr allocate(size_t bytes) override {
    void* data = poisoned_memory(bytes);
    if (data) note(PINNED, number(data), bytes);
    return {data, data, [](void*) {}, Device(kCPU)};
  }
};

auto* device_allocator = new DeviceAllocator_;
auto* pinned_allocator = new PinnedAllocator;
const bool allocator_is_set = (SetAllocator(kCUDA, device_allocator), true);

struct Runtime : impl::DeviceGuardImplInterface {
  DeviceType type() const override { return kCUDA; }
  DeviceIndex deviceCount() const noexcept override { return DEVICES; }
  Device getDevice() const override { return Device(kCUDA, thread_device); }
  void setDevice(Device device) const override { uncheckedSetDevice(device); }
  void uncheckedSetDevice(Device device) const noexcept override {
    if (device.has_index()) thread_device = device.index();
  }
  Device exchangeDevice(Device device) const override {
    Device before = getDevice();
    setDevice(device);
    return before;
  }
  void synchronizeDevice(DeviceIndex) const override { note_and_read(DEVICE_AWAITED); }

  Stream stream(Device device, StreamId id) const {
    return Stream(Stream::UNSAFE, device.has_index() ? device : getDevice(), id);
  }
  Stream getStream(Device device) const override { return stream(device, thread_stream); }
  Stream getDefaultStream(Device device) const override { return stream(device, 0); }
  Stream getNewStream(Device device, int) const override { return stream(device, ++streams_made); }
  Stream getStreamFromGlobalPool(Device device, bool) const override { return getNewStream(device, 0); }
  Stream exchangeStream(Stream next) const override {
    return stream(next.device(), std::exchange(thread_stream, next.id()));
  }
  void synchronizeStream(const Stream& stream) const override { note_and_read(STREAM_AWAITED, stream.id()); }
  void recordDataPtrOnStream(const DataPtr& data, const Stream& stream) const override {
    if (data) note(STREAM_RECORDED, number(data.get()), stream.id());
  }

  void record(void** event, const Stream& stream, DeviceIndex, EventFlag) const override {
    if (!*event) *event = reinterpret_cast<void*>(++events_made);
    note(EVENT_RECORDED, number(*event), stream.id());
  }
  void block(void* event, const Stream& stream) const override {
    if (event) note(STREAM_WAITED, number(event), stream.id());
  }
  void synchronizeEvent(void* event) const override {
    if (event) note_and_read(EVENT_AWAITED, number(event));
  }
  bool queryEvent(void* event) const override {
    if (event) note_and_read(EVENT_SEEN_DONE, number(event));
    return true;
  }
  void destroyEvent(void* event, DeviceIndex) const noexcept override {
    if (event) note(EVENT_DESTROYED, number(event));
  }
  double elapsedTime(void*, void*, DeviceIndex) const override { return 1.0; }
};

// As NCCL's work does, this holds the tensors until `wait`, which orders the current stream only.
struct StreamWork : c10d::Work {
  StreamWork(intrusive_ptr<c10d::Work> transfer, std::vector<at::Tensor> tensors, int64_t outputs)
      : transfer(std::move(transfer)), held(std::move(tensors)), outputs(held.begin(), held.begin() + outputs) {
    done.record(stream);
  }

  bool wait(std::chrono::milliseconds timeout) override {
    if (auto unfinished = std::exchange(transfer, {})) unfinished->wait(timeout);
    done.block(Runtime().getStream(stream.device()));
    held.clear();
    return true;
  }
  bool isCompleted() override { return !transfer || transfer->isCompleted(); }
  std::vector<at::Tensor> result() override { return outputs; }
  intrusive_ptr<ivalue::Future> getFuture() override {
    StreamGuard on_its_stream(stream);
    auto future = make_intrusive<ivalue::Future>(ListType::ofTensors(), std::vector{stream.device()});
    future->markCompleted(outputs);
    return future;
  }

  intrusive_ptr<c10d::Work> transfer;
  std::vector<at::Tensor> held, outputs;
  Stream stream = Runtime().getStream(Device(kCUDA));
  Event done{kCUDA};
};

intrusive_ptr<c10d::Work> stream_work(
    std::optional<intrusive_ptr<c10d::Work>> transfer, std::vector<at::Tensor> tensors, int64_t outputs) {
  return make_intrusive<StreamWork>(transfer.value_or(intrusive_ptr<c10d::Work>()), tensors, outputs);
}

int64_t reduction_number(intrusive_ptr<c10d::ReduceOp> reduction) {
  return reduction->op_;
}

at::Tensor empty(
    IntArrayRef size, std::optional<ScalarType> dtype, std::optional<Layout>, std::optional<Device> device,
    std::optional<bool>, std::optional<MemoryFormat> format) {
  OptionalDeviceGuard guard(device);
  return at::detail::empty_generic(
      size, device_allocator, DispatchKeySet(DispatchKey::CUDA), dtype_or_default(dtype), format);
}

at::Tensor empty_strided(
    IntArrayRef size, IntArrayRef stride, std::optional<ScalarType> dtype, std::optional<Layout>,
    std::optional<Device> device, std::optional<bool>) {
  OptionalDeviceGuard guard(device);
  return at::detail::empty_strided_generic(
      size, stride, device_allocator, DispatchKeySet(DispatchKey::CUDA), dtype_or_default(dtype));
}

void record_stream(at::Tensor& tensor, Stream stream) {
  Runtime().recordDataPtrOnStream(tensor.storage().data_ptr(), stream);
}

// The same memory as a CPU tensor, which does not keep it alive.
at::Tensor on_host(const at::Tensor& tensor) {
  DataPtr data(const_cast<void*>(tensor.storage().data()), Device(kCPU));
  Storage storage(Storage::use_byte_size_t(), tensor.storage().nbytes(), std::move(data), nullptr, false);
  auto alias =
      at::detail::make_tensor<TensorImpl>(std::move(storage), DispatchKeySet(DispatchKey::CPU), tensor.dtype());
  alias.unsafeGetTensorImpl()->set_sizes_and_strides(tensor.sizes(), tensor.strides(), tensor.storage_offset());
  alias._set_conj(tensor.is_conj());
  alias._set_neg(tensor.is_neg());
  return alias;
}

void resize_storage(Storage storage, int64_t bytes) {
  OptionalDeviceGuard guard(storage.device());
  DataPtr data = device_allocator->allocate(bytes);
  if (bytes && storage.nbytes()) memcpy(data.get(), storage.data(), std::min<size_t>(bytes, storage.nbytes()));
  storage.set_data_ptr_noswap(std::move(data));
  storage.set_nbytes(bytes);
}

}  // namespace

C10_REGISTER_GUARD_IMPL(CUDA, Runtime);

namespace at {
struct CUDAHooks : CUDAHooksInterface {
  CUDAHooks(CUDAHooksArgs) {}
  void init() const override {}
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasCUDA() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  DeviceIndex deviceCount() const override { return DEVICES; }
  DeviceIndex getCurrentDevice() const override { return thread_device; }
  Allocator* getPinnedMemoryAllocator() const override { return pinned_allocator; }
  Allocator* getCUDADeviceAllocator() const override { return device_allocator; }
};
REGISTER_CUDA_HOOKS(CUDAHooks);
}  // namespace at

TORCH_LIBRARY_IMPL(aten, CUDA, library) {
  library.impl("empty.memory_format", empty);
  library.impl("empty_strided", empty_strided);
  library.impl("record_stream", record_stream);
}

// Called from Python, since torch's class for work is registered after this library is loaded.
extern "C" void define_operators() {
  auto& library = *new torch::Library(torch::Library::DEF, "simulated_gpu", std::nullopt, __FILE__, __LINE__);
  library.def("on_host", on_host);
  library.def("reduction_number", reduction_number);
  library.def("resize_storage", resize_storage);
  library.def("stream_work", stream_work);
}

extern "C" {
int next_entry(int64_t* entry) {
  std::lock_guard<std::mutex> lock(log_mutex);
  if (entries.empty()) return 0;
  memcpy(entry, entries.front().data(), sizeof(Entry));
  entries.pop_front();
  return 1;
}
void set_log_reader(void (*reader)()) { read_log = reader; }
int64_t current_stream() { return thread_stream; }
void set_stream(int stream) { thread_stream = stream; }
int current_device() { return thread_device; }
void set_device(int device) { thread_device = device; }
int64_t allocated_bytes() { return allocated; }
int64_t peak_bytes() { return peak; }
void reset_peak_bytes() { peak = allocated.load(); }
}
