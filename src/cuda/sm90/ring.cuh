// A ring of shared-memory slots between the warps that fill them and the warps that drain them.
#pragma once

#include <cuda/ptx>

#include "cuda/async_copy.cuh"
#include "cuda/launch.cuh"
#include "cuda/sm90/job.h"

namespace moesaic::cuda::sm90 {

namespace ptx = ::cuda::ptx;

inline constexpr int kWarpgroupSize = 128;
inline constexpr int kArrivalsOfWarp = kForSanitizer ? kWarpSize : 1;

__device__ __forceinline__ int lane() { return static_cast<int>(threadIdx.x % kWarpSize); }

// Tells the compiler that all lanes have the same value, so that wgmma's descriptors can stay in uniform registers.
__device__ __forceinline__ int uniform(int value) { return __shfl_sync(kAllLanes, value, 0); }

// Hides that a value is the same for every tile. What is derived from it is then computed where it is used, and takes
// no registers during the multiplies.
__device__ __forceinline__ unsigned unhoistable(unsigned value) {
  asm volatile("" : "+r"(value));
  return value;
}

// Waits for `threads` threads of the block.
__device__ __forceinline__ void sync_threads(int barrier, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
}

template <int kSlots>
class Ring {
 public:
  static constexpr int kSize = kSlots;

  // Each role keeps its own.
  struct Cursor {
    int slot = 0;
    uint32_t lap = 0;

    __device__ __forceinline__ void advance(int slots = 1) {
      slot += slots;
      if (slot < kSlots) return;
      slot -= kSlots;
      lap ^= 1;
    }
  };

  // The cursor of one of kWarps warps that fill the slots in turn. With no more warps than slots, none gets two laps
  // ahead of a slot, which the parity of its barrier could not tell from no laps.
  template <int kWarps>
  struct Turn : Cursor {
    static_assert(kWarps <= kSlots);
    int step;  // within the current tile

    __device__ __forceinline__ explicit Turn(int warp) : Cursor{warp % kWarps}, step(warp % kWarps) {}
    __device__ __forceinline__ void next() {
      step += kWarps;
      Cursor::advance(kWarps);
    }
  };

  // A slot is full after `fillers` arrivals and all expected bytes, and free after `drainers` warps.
  // A whole warp calls this, and a barrier of the block follows.
  __device__ __forceinline__ void initialise(uint32_t fillers, uint32_t drainers) {
    static_assert(kSlots <= kWarpSize);
    if (lane() < kSlots) {
      ptx::mbarrier_init(&full_[lane()], fillers);
      ptx::mbarrier_init(&free_[lane()], drainers * kArrivalsOfWarp);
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
  // The same with the arrival, in one instruction.
  __device__ __forceinline__ uint64_t* filled_after(Cursor at, uint32_t bytes) {
    ptx::mbarrier_arrive_expect_tx(ptx::sem_release, ptx::scope_cta, ptx::space_shared, &full_[at.slot], bytes);
    return &full_[at.slot];
  }
  // One arrival for the calling warp, if `now`. A branch between two multiplies could make ptxas serialise them.
  __device__ __forceinline__ void drained(int slot, bool now = true) {
    if constexpr (kForSanitizer) {
      if (now) ptx::mbarrier_arrive(&free_[slot]);
      return;
    }
    asm volatile(
        "{ .reg .pred leads; elect.sync _|leads, 0xffffffff; setp.ne.and.b32 leads, %1, 0, leads;"
        "  @leads mbarrier.arrive.shared::cta.b64 _, [%0]; }" ::"r"(shared_address(&free_[slot])),
        "r"(static_cast<int>(now))
        : "memory");
  }

  // One arrival for the calling warp, after its lanes' stores.
  __device__ __forceinline__ void filled_by_warp(Cursor at) {
    __syncwarp();
    if (lane() < kArrivalsOfWarp) filled(at);
  }

 private:
  static __device__ __forceinline__ void await(uint64_t* barrier, uint32_t parity) {
    while (!ptx::mbarrier_try_wait_parity(barrier, parity)) {
    }
  }

  uint64_t full_[kSlots];
  uint64_t free_[kSlots];
};

// Limits how many slots one thread has begun to fill that are not full yet. All of a multiprocessor's other traffic
// queues behind those loads, and more of them than it takes to cover the latency of memory only make that queue longer.
template <class Ring>
class Throttle {
 public:
  // Called before each slot.
  __device__ __forceinline__ void await_room(Ring& ring, int limit) {
    for (; pending_ >= min(limit, Ring::kSize); --pending_, oldest_.advance()) {
      if (limit < Ring::kSize) ring.await_full(oldest_);  // or else the ring itself is the limit
    }
    ++pending_;
  }

 private:
  typename Ring::Cursor oldest_;
  int pending_ = 0;
};

}  // namespace moesaic::cuda::sm90
