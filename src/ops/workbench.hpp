// The GPU as the referee and the trials use it. Whatever is slow to make is made once, and kept here.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>

#include "check/workbench.h"
#include "gpu/device.hpp"
#include "gpu/handles.hpp"
#include "jit/program.hpp"
#include "vendor/cublas.hpp"

namespace tilehound {

// The workspace of every contender, own or vendor's.
constexpr size_t kWorkspaceBytes = size_t{64} << 20;
// The least that is watched on each side of an operand or of scratch memory.
constexpr size_t kGuardBytes = 4096;

// The program that consists of one file under kernels/check/.
jit::Program check_program(const std::string& path, const gpu::Device& device);

// What a framework in this process lends to a workbench, so that its own code can work on the operands.
struct Loan {
  CUstream stream = nullptr;
  // At least `bytes` of memory. It is the same as last time, unless that is too small.
  std::function<std::byte*(double bytes)> arena;
};

// Makes the GPU's context current. All work goes on stream(), and only the members that say so wait for it.
class Workbench {
 public:
  explicit Workbench(int ordinal, std::optional<Loan> loan = std::nullopt);

  const gpu::Device& device() const { return device_; }
  CUstream stream() const { return loan_ ? loan_->stream : stream_.get(); }
  void synchronize() const;

  // Memory for operands, aligned to 1,024 bytes. It only grows; when it does, it moves and its content is
  // lost. Throws Cause::kOutOfMemory. `bytes` is a double because absurd problems overflow any integer.
  std::byte* arena(double bytes);
  // kWorkspaceBytes, with kGuardBytes on each side.
  std::byte* workspace() const { return workspace_.get() + kGuardBytes; }

  // A kernel of check_program(path), which is compiled on first use.
  CUfunction check_kernel(const std::string& path, const char* name);
  // If set, it is told when such a compile begins, and when it has ended.
  std::function<void(bool begins)> on_compile;
  // Enough blocks of check::kThreads threads for `items`, or to fill the GPU.
  unsigned blocks_for(double items) const;

  // A candidate, loaded on first use as Loaded(cubin, device()).
  template <class Loaded>
  const Loaded& loaded(const jit::Cubin& cubin) {
    std::shared_ptr<void>& entry = candidates_[cubin.hash];
    if (!entry) entry = std::make_shared<Loaded>(cubin, device_);
    return *static_cast<const Loaded*>(entry.get());
  }

  // Null if the library is missing.
  const vendor::Blas* blas();
  const vendor::Lt* lt();

  // Holds the stream back while `enqueue` runs, so that its work starts with no gaps for the host to fill.
  void enqueue_at_once(const std::function<void()>& enqueue);
  // Whether what `enqueue` launches lets the next kernel start before the previous one has ended. It waits.
  bool lets_next_kernel_overtake(const std::function<void()>& enqueue);

  // Replaces all of L2 by reading, which leaves nothing to be written back.
  void flush_l2() const;
  // A small kernel with an ordinary launch, like the norm or activation between two layers.
  void launch_spacer() const;

  // All bits set: NaN in every floating-point type.
  void poison(void* memory, size_t bytes) const;
  void fill_normal(const check::NormalFill& fill) const;
  // Adds a checksum of each span to `sums`, which is device memory.
  void add_checksums(const check::Spans& spans, u64* sums) const;

  // Zeroed device memory for one check to report in, and its content once the stream has drained.
  check::Findings* clear_findings() const;
  check::Findings read_findings() const;

  // Never the same twice, and the same sequence in every run.
  u32 next_seed() { return check::mix(++seeds_); }

 private:
  void open_vendor_libraries();

  gpu::Device device_;
  gpu::Context context_;
  std::optional<Loan> loan_;
  gpu::Stream stream_;
  gpu::Memory arena_;
  size_t arena_bytes_ = 0;
  gpu::Memory workspace_;
  gpu::Memory flush_;
  gpu::Memory spacer_;
  gpu::Memory findings_;
  std::shared_ptr<u32> gate_;  // Host memory that the GPU polls.
  u32 seeds_ = 0;

  std::map<std::string, gpu::Module> check_modules_;
  std::map<std::string, std::shared_ptr<void>> candidates_;
  CUfunction wait_kernel_ = nullptr;
  CUfunction flush_kernel_ = nullptr;
  CUfunction spacer_kernel_ = nullptr;
  CUfunction normal_kernel_ = nullptr;
  CUfunction checksum_kernel_ = nullptr;

  bool vendor_opened_ = false;
  std::optional<vendor::Lt> lt_;
  std::optional<vendor::Blas> blas_;
};

}  // namespace tilehound
