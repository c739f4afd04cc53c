// A ring of shared-memory slots between the warps that fill them and the warps that drain them.
#pragma once

#include <cuda/ptx>

#include "cuda/async_copy.cuh"
#include "cuda/launch.cuh"

namespace moesaic::cuda::sm90 {

namespace ptx = ::cuda::ptx;

inline constexpr int kWarpgroupSize = 128;

__device__ __forceinline__ int lane() { return static_cast<int>(threadIdx.x % kWarpSize); }

// Tells the compiler that all lanes have the same value, so that wgmma's descriptors can stay in uniform registers.
__device__ __forceinline__ int uniform(int value) { return __shfl_sync(kAllLanes, value, 0); }

// Hides that a value is the same for every tile. What is derived from it is then computed where it is used, and takes
// no registers during the multiplies.
__device__ __forceinline__ unsigned unhoistable(unsigned value) {
  asm volatile("" : "+r"(value));
  return value;
}

// Waits for `threads` threads of the block. Barrier 0 is __syncthreads().
__device__ __forceinline__ void sync_threads(int barrier, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
}

template <int kSlots>
class Ring {
 public:
  // Each role keeps its own.
  struct Cursor {
    int slot = 0;
    uint32_t lap = 0;

    __device__ __forceinline__ void advance() {
      if (++slot < kSlots) return;
      slot = 0;
      lap ^= 1;
    }
  };

  // A slot is full after `fillers` arrivals and all expected bytes, and free after `drainers` arrivals.
  // A whole warp calls this, and a barrier of the block follows.
  __device__ __forceinline__ void initialise(uint32_t fillers, uint32_t drainers) {
    static_assert(kSlots <= kWarpSize);
    if (lane() < kSlots) {
      ptx::mbarrier_init(&full_[lane()], fillers);
      ptx::mbarrier_init(&free_[lane()], drainers);
    }
    ptx::fence_mbarrier_init(ptx::sem_release, ptx::scope_cluster);
  }

  __device__ __forceinline__ void await_free(Cursor at) { await(&free_[at.slot], at.lap ^ 1); }
  __device__ __forceinline__ void await_full(Cursor at) { await(&full_[at.slot], at.lap); }

  __device__ __forceinline__ void filled(Cursor at) { ptx::mbarrier_arrive(&full_[at.slot]); }
  // Arrives once this thread's earlier cp.async copies have landed.
  __device__ __forceinline__ void filled_by_copies(Cursor at) {
    // The wrapper in cuda::ptx passes a shared address to the generic form of this instruction.
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(shared_address(&full_[at.slot]))
                 : "memory");
  }
  // Returns the barrier for TMA loads of `bytes` to complete on. The caller arrives afterwards.
  __device__ __forceinline__ uint64_t* expect(Cursor at, uint32_t bytes) {
    ptx::mbarrier_expect_tx(ptx::sem_relaxed, ptx::scope_cta, ptx::space_shared, &full_[at.slot], bytes);
    return &full_[at.slot];
  }
  // One arrival for the calling warp.
  __device__ __forceinline__ void drained(int slot) {
    if (lane() == 0) ptx::mbarrier_arrive(&free_[slot]);
  }

  // For kWarps warps that take turns to fill `count` slots: calls fill(index) for those of warp `warp`, and arrives
  // once. A slot always goes to the same warp, which therefore sees each of its laps.
  template <int kWarps, class Fill>
  __device__ __forceinline__ void take_turns(int warp, int count, Cursor& at, Fill fill) {
#pragma unroll 1
    for (int index = 0; index < count; ++index, at.advance()) {
      if (at.slot % kWarps != warp) continue;
      fill(index);
      __syncwarp();
      if (lane() == 0) filled(at);
    }
  }

 private:
  static __device__ __forceinline__ void await(uint64_t* barrier, uint32_t parity) {
    while (!ptx::mbarrier_try_wait_parity(barrier, parity)) {
    }
  }

  uint64_t full_[kSlots];
  uint64_t free_[kSlots];
};

}  // namespace moesaic::cuda::sm90
