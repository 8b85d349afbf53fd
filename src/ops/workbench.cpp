#include "ops/workbench.hpp"

#include <algorithm>
#include <atomic>
#include <cmath>

#include "base/error.hpp"
#include "gpu/grid_launch.hpp"
#include "jit/compiler.hpp"

namespace tilehound {
namespace {

constexpr const char* kWorkbenchKernels = "check/workbench.cuh";
constexpr unsigned kSpacerBlocks = 16;
constexpr size_t kArenaAlignment = 1024;

size_t flush_bytes(const gpu::Device& device) { return 2 * static_cast<size_t>(device.l2_bytes); }

void set_device_bytes(void* memory, unsigned char value, size_t bytes, CUstream stream) {
  gpu::check(gpu::driver().cuMemsetD8Async(gpu::address(memory), value, bytes, stream), "filling GPU memory");
}

std::shared_ptr<u32> make_gate() {
  void* memory = nullptr;
  gpu::check(gpu::driver().cuMemHostAlloc(&memory, sizeof(u32), CU_MEMHOSTALLOC_DEVICEMAP),
             "allocating pinned memory");
  return {new (memory) u32(0), gpu::driver().cuMemFreeHost};
}

}  // namespace

jit::Program check_program(const std::string& path, const gpu::Device& device) {
  return {formatted("#include \"{}\"\n", path), jit::collect_headers(path), gpu::architecture(device)};
}

Workbench::Workbench(int ordinal, std::optional<Loan> loan)
    : device_(gpu::query_device(ordinal)), context_(ordinal), loan_(std::move(loan)) {
  context_.make_current();
  stream_ = gpu::make_stream();
  workspace_ = gpu::allocate(kWorkspaceBytes + 2 * kGuardBytes);
  findings_ = gpu::allocate(sizeof(check::Findings));
  gate_ = make_gate();

  const auto allocate_zeros = [&](size_t bytes) {
    gpu::Memory memory = gpu::allocate(bytes);
    set_device_bytes(memory.get(), 0, bytes, stream());
    return memory;
  };
  flush_ = allocate_zeros(flush_bytes(device_));
  spacer_ = allocate_zeros(sizeof(float) * kSpacerBlocks * check::kThreads);

  const std::string path = kWorkbenchKernels;
  wait_kernel_ = check_kernel(path, "wait_for_host");
  flush_kernel_ = check_kernel(path, "flush_l2");
  spacer_kernel_ = check_kernel(path, "spacer");
  normal_kernel_ = check_kernel(path, "fill_normal");
  checksum_kernel_ = check_kernel(path, "add_checksums");
}

void Workbench::synchronize() const {
  gpu::check(gpu::driver().cuStreamSynchronize(stream()), "running on the GPU");
}

std::byte* Workbench::arena(double bytes) {
  const double needed = bytes + kArenaAlignment;
  if (!loan_ && needed > static_cast<double>(arena_bytes_)) {
    size_t free = 0;
    size_t total = 0;
    gpu::check(gpu::driver().cuMemGetInfo(&free, &total), "asking for free GPU memory");
    const auto available = static_cast<double>(free + arena_bytes_);
    if (needed > available) {
      fail(Cause::kOutOfMemory,
           "the problem needs {:.0f} bytes ({:.1f} GiB) of GPU memory, and {:.0f} ({:.1f} GiB) are free; "
           "make it smaller, or free some memory",
           needed, needed / 0x1p30, available, available / 0x1p30);
    }
    // Room to spare, so that a list of growing problems allocates a few times and not once for each.
    const auto size = static_cast<size_t>(std::max(needed, std::min(2 * needed, available / 4)));
    synchronize();
    arena_.reset();
    arena_bytes_ = 0;
    arena_ = gpu::allocate(size);
    arena_bytes_ = size;
  }
  std::byte* memory = loan_ ? loan_->arena(needed) : arena_.get();
  return memory + -gpu::address(memory) % kArenaAlignment;
}

CUfunction Workbench::check_kernel(const std::string& path, const char* name) {
  gpu::Module& module = check_modules_[path];
  if (!module) {
    if (on_compile) on_compile(true);
    const jit::CubinPtr cubin = jit::compile(check_program(path, device_));
    if (on_compile) on_compile(false);
    module = gpu::load_module(cubin->image);
  }
  return gpu::function(module, name);
}

unsigned Workbench::blocks_for(double items) const {
  return static_cast<unsigned>(std::clamp(std::ceil(items / check::kThreads), 1.0, 8.0 * device_.sms));
}

void Workbench::open_vendor_libraries() {
  if (vendor_opened_) return;
  try {
    lt_.emplace();
    blas_.emplace(stream(), vendor::Workspace{workspace(), kWorkspaceBytes});
  } catch (const Error& error) {
    if (error.cause() != Cause::kUnavailable) throw;
  }
  vendor_opened_ = true;
}

const vendor::Blas* Workbench::blas() {
  open_vendor_libraries();
  return blas_ ? &*blas_ : nullptr;
}

const vendor::Lt* Workbench::lt() {
  open_vendor_libraries();
  return lt_ ? &*lt_ : nullptr;
}

void Workbench::enqueue_at_once(const std::function<void()>& enqueue) {
  const std::atomic_ref<u32> gate(*gate_);
  const u32 ticket = gate.load() + 1;
  gpu::launch(wait_kernel_, 1, 1, stream(), gate_.get(), ticket);
  enqueue();  // If this throws, the kernel gives up at its deadline.
  gate.store(ticket);
}

bool Workbench::lets_next_kernel_overtake(const std::function<void()>& enqueue) {
  CUfunction before = check_kernel(kWorkbenchKernels, "end_late");
  const gpu::Function after(check_modules_[kWorkbenchKernels], "rely_on_earlier_kernels", 1);
  check::Findings* findings = clear_findings();
  void* arguments[] = {&findings};
  enqueue_at_once([&] {
    gpu::launch(before, 1, 1, stream(), findings);
    enqueue();
    after.launch(1, device_.compute >= 90, arguments, stream());
  });
  return read_findings().wrong > 0;
}

void Workbench::flush_l2() const {
  const u64 vectors = flush_bytes(device_) / 16;
  gpu::launch(flush_kernel_, blocks_for(static_cast<double>(vectors)), check::kThreads, stream(),
              flush_.get(), vectors);
}

void Workbench::launch_spacer() const {
  gpu::launch(spacer_kernel_, kSpacerBlocks, check::kThreads, stream(), spacer_.get());
}

void Workbench::poison(void* memory, size_t bytes) const { set_device_bytes(memory, 0xff, bytes, stream()); }

void Workbench::fill_normal(const check::NormalFill& fill) const {
  gpu::launch(normal_kernel_, blocks_for(static_cast<double>(fill.elements) / 2), check::kThreads, stream(),
              fill);
}

void Workbench::add_checksums(const check::Spans& spans, u64* sums) const {
  u64 longest = 0;
  for (const check::Span& span : spans.span) longest = std::max(longest, span.bytes);
  gpu::launch(checksum_kernel_, blocks_for(static_cast<double>(longest) / 64), check::kThreads, stream(),
              spans, sums);
}

check::Findings* Workbench::clear_findings() const {
  set_device_bytes(findings_.get(), 0, sizeof(check::Findings), stream());
  return reinterpret_cast<check::Findings*>(findings_.get());
}

check::Findings Workbench::read_findings() const {
  synchronize();
  check::Findings findings{};
  gpu::check(gpu::driver().cuMemcpyDtoH(&findings, gpu::address(findings_.get()), sizeof findings),
             "reading a check's findings");
  return findings;
}

}  // namespace tilehound
