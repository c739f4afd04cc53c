// The main loop of every product in the portable back end: one block sums left * right^T over a range of depths.
//
//   left operand  --cp.async--+
//                             +--> ring of stages in shared memory --ldmatrix, mma.sync--> fp32 sums in registers
//   right operand --cp.async--+
//
// The block meets at one barrier for each stage. fp32 operands take plain fused multiply-adds in place of mma.sync.
// Every tile shape adds a sum's terms in the same order, so the shape never changes the bits.
#pragma once

#include <algorithm>

#include "cuda/async_copy.cuh"
#include "cuda/launch.cuh"
#include "cuda/mma.cuh"

namespace moesaic::cuda {

// kLeft x kRight sums, shared by kLeftWarps x kRightWarps warps. A stage is kDepthBytes deep.
template <class ElementType, int kLeftSize, int kRightSize, int kDepthBytes, int kLeftWarpCount, int kStageCount>
struct Tile {
  using Element = ElementType;
  static constexpr int kLeft = kLeftSize;
  static constexpr int kRight = kRightSize;
  static constexpr int kDepth = kDepthBytes / sizeof(Element);
  static constexpr int kStages = kStageCount;
  static constexpr int kThreads = 128;
  static constexpr int kLeftWarps = kLeftWarpCount;
  static constexpr int kRightWarps = kThreads / kWarpSize / kLeftWarps;

  // The same tile, but each warp has every right row.
  using InStrips = Tile<Element, kLeft, kRight, kDepthBytes, kThreads / kWarpSize, kStages>;
};

// From few right rows, where only the left operand's bandwidth counts, to many.
template <class Element>
using NarrowTile = Tile<Element, 64, 16, 256, 4, 4>;
template <class Element>
using MediumTile = Tile<Element, 128, 64, 128, 2, 3>;
template <class Element>
using WideTile = Tile<Element, 128, 128, 128, 2, 3>;

// One stage of an operand of kRows rows, as lines of 16-byte chunks. A line is a row, or a depth if kTransposed. Chunks
// are swizzled, so that the same chunk of eight lines covers all the banks.
template <class Tile, int kRowCount, bool kIsTransposed>
struct Panel {
  using Element = typename Tile::Element;
  static constexpr int kRows = kRowCount;
  static constexpr bool kTransposed = kIsTransposed;
  static constexpr int kLines = kTransposed ? Tile::kDepth : kRows;
  static constexpr int kLineSize = kTransposed ? kRows : Tile::kDepth;
  static constexpr int kLineBytes = kLineSize * sizeof(Element);
  static constexpr int kChunks = kLineBytes / kVectorBytes;
  static constexpr int kBytes = kLines * kLineBytes;
  static_assert(kChunks % 8 == 0);

  static __device__ __forceinline__ unsigned chunk_offset(unsigned line, unsigned chunk) {
    return line * kLineBytes + (chunk ^ line % 8) * kVectorBytes;
  }
  // The offset of the same chunk, `lines` on. Adding `lines` must carry nothing within the low three bits of the line.
  static __device__ __forceinline__ unsigned lines_on(unsigned offset, unsigned lines) {
    return (offset ^ lines % 8 * kVectorBytes) + lines * kLineBytes;
  }
  static __device__ __forceinline__ unsigned element_offset(unsigned line, unsigned index) {
    return chunk_offset(line, index / kVectorSize<Element>) + index % kVectorSize<Element> * sizeof(Element);
  }
};

// Hides where a value came from, so that the compiler keeps it in a register and does not compute it again in a loop.
__device__ __forceinline__ unsigned pinned(unsigned value) { return __shfl_sync(kAllLanes, value, threadIdx.x); }

// One stage of a left operand that never lies in shared memory as numbers. Lane 4 * g + t has 16 neighbouring depths
// of each 64, from 16 * t on. A chunk is 8 of those, and makes two multiplies.
template <class Tile>
struct Fragments {
  static constexpr int kChunks = Tile::kDepth / 32;
  uint32_t registers[kChunks][Tile::kLeft / Tile::kLeftWarps / 16][2][4];
};

// A tile's sums, in the layout of mma.m16n8k16: lane 4 * g + t has the left rows g and g + 8 and the right rows 2 * t
// and 2 * t + 1 of each piece of 16 x 8.
template <class Tile>
class Sums {
 public:
  // How share() lays them out: a line for each right row, padded to keep the stores off each other's banks.
  static constexpr int kSharedStride = Tile::kLeft + 4;
  static constexpr int kSharedBytes = Tile::kRight * kSharedStride * sizeof(float);

  static constexpr int kOwnLeftRows = Tile::kLeft / Tile::kLeftWarps / 8;
  static __device__ __forceinline__ unsigned left_row(int own) { return first_left() + 8 * own + lane() / 4; }

  // Adds the product of one stage, unless all of this warp's right rows lie past `right_rows`.
  template <class Left, class Right>
  __device__ __forceinline__ void add_stage(const char* left, const char* right, int right_rows) {
    if (Tile::kRightWarps > 1 && first_right() >= right_rows) return;
    if constexpr (std::is_same_v<typename Tile::Element, float>) {
      add_floats<Left, Right>(left, right);
    } else {
      add_halves<Left, Right>(shared_address(left), shared_address(right));
    }
  }

  // The same for a tile in strips, as far as `right_rows` reach.
  template <class Right>
  __device__ __forceinline__ void add_stage(const Fragments<Tile>& left, const char* right, int right_rows) {
    static_assert(Tile::kRightWarps == 1);
    constexpr int kAtOnce = std::min(kRightPieces / 2, 4);
    const unsigned own = Right::chunk_offset(lane() / 4, lane() % 4 * 2);
#pragma unroll
    for (int first = 0; first < kRightPieces; first += kAtOnce) {
      if (first > 0 && 8 * first >= right_rows) break;
#pragma unroll
      for (int chunk = 0; chunk < Fragments<Tile>::kChunks; ++chunk) {
        const char* chunks = right + (own ^ chunk % 2 * kVectorBytes) + chunk / 2 * 8 * kVectorBytes;
#pragma unroll
        for (int j = first; j < first + kAtOnce; ++j) {
          const uint4 b = *reinterpret_cast<const uint4*>(chunks + 8 * j * Right::kLineBytes);
#pragma unroll
          for (int i = 0; i < kLeftPieces; ++i) {
            mma<typename Tile::Element>(sums_[i][j], left.registers[chunk][i][0], b.x, b.y);
            mma<typename Tile::Element>(sums_[i][j], left.registers[chunk][i][1], b.z, b.w);
          }
        }
      }
    }
  }

  // Multiplies the sums of left_row(i) by factor_of(i).
  template <class FactorOf>
  __device__ __forceinline__ void scale(FactorOf factor_of) {
    float factors[kOwnLeftRows];
#pragma unroll
    for (int i = 0; i < kOwnLeftRows; ++i) factors[i] = factor_of(i);
    for_each([&](int i, int j, int r) { sums_[i][j][r] *= factors[2 * i + r / 2]; });
  }

  // Adds these sums to `total`, and starts again from zero.
  __device__ __forceinline__ void move_to(Sums& total) {
    for_each([&](int i, int j, int r) {
      total.sums_[i][j][r] += sums_[i][j][r];
      sums_[i][j][r] = 0;
    });
  }

  // Writes the sums over the stages, between two barriers.
  __device__ __forceinline__ void share(float* shared) const {
    __syncthreads();
    float* corner = shared + (first_right() + lane() % 4 * 2) * kSharedStride + first_left() + lane() / 4;
    for_each(
        [&](int i, int j, int r) { corner[(8 * j + r % 2) * kSharedStride + 16 * i + r / 2 * 8] = sums_[i][j][r]; });
    __syncthreads();
  }

 private:
  static constexpr int kLeftPieces = Tile::kLeft / Tile::kLeftWarps / 16;
  static constexpr int kRightPieces = Tile::kRight / Tile::kRightWarps / 8;

  static __device__ __forceinline__ unsigned lane() { return threadIdx.x % kWarpSize; }
  static __device__ __forceinline__ unsigned first_left() {
    return threadIdx.x / kWarpSize % Tile::kLeftWarps * kLeftPieces * 16;
  }
  static __device__ __forceinline__ int first_right() {
    return Tile::kRightWarps == 1 ? 0 : threadIdx.x / kWarpSize / Tile::kLeftWarps * kRightPieces * 8;
  }

  template <class Visit>
  static __device__ __forceinline__ void for_each(Visit visit) {
#pragma unroll
    for (int n = 0; n < kLeftPieces * kRightPieces * 4; ++n) visit(n / 4 / kRightPieces, n / 4 % kRightPieces, n % 4);
  }

  // Loads square `square` of 16 rows from `first_row` on, at depth 16 * `slice`. This lane names a row of the quarter
  // that lies in `row_half` and `depth_half`.
  template <class Panel>
  static __device__ __forceinline__ void load_square(uint32_t (&r)[4], unsigned panel, unsigned first_row, int square,
                                                     int slice, unsigned row_half, unsigned depth_half) {
    if constexpr (Panel::kTransposed) {
      const unsigned offset = Panel::chunk_offset(8 * depth_half + lane() % 8, first_row / 8 + 2 * square + row_half);
      load_matrices<true>(r, panel + offset + 16 * slice * Panel::kLineBytes);
    } else {
      const unsigned offset = Panel::chunk_offset(first_row + 8 * row_half + lane() % 8, 2 * slice + depth_half);
      load_matrices(r, panel + offset + 16 * square * Panel::kLineBytes);
    }
  }

  template <class Left, class Right>
  __device__ __forceinline__ void add_halves(unsigned left, unsigned right) {
    const unsigned odd_quarter = lane() / 8 % 2;
    const unsigned late_quarter = lane() / 16;
#pragma unroll
    for (int slice = 0; slice < Tile::kDepth / 16; ++slice) {
      uint32_t a[kLeftPieces][4];
#pragma unroll
      for (int i = 0; i < kLeftPieces; ++i)
        load_square<Left>(a[i], left, first_left(), i, slice, odd_quarter, late_quarter);
#pragma unroll
      for (int j = 0; j < kRightPieces / 2; ++j) {
        uint32_t b[4];
        load_square<Right>(b, right, first_right(), j, slice, late_quarter, odd_quarter);
#pragma unroll
        for (int i = 0; i < kLeftPieces; ++i) {
          mma<typename Tile::Element>(sums_[i][2 * j], a[i], b[0], b[1]);
          mma<typename Tile::Element>(sums_[i][2 * j + 1], a[i], b[2], b[3]);
        }
      }
    }
  }

  // Four depths of one row.
  template <class Panel>
  static __device__ __forceinline__ float4 load_quad(const char* panel, unsigned row, unsigned quad) {
    if constexpr (Panel::kTransposed) {
      const auto at = [&](int i) {
        return *reinterpret_cast<const float*>(panel + Panel::element_offset(4 * quad + i, row));
      };
      return {at(0), at(1), at(2), at(3)};
    } else {
      return *reinterpret_cast<const float4*>(panel + Panel::chunk_offset(row, quad));
    }
  }

  template <class Left, class Right>
  __device__ __forceinline__ void add_floats(const char* left, const char* right) {
#pragma unroll 2
    for (int quad = 0; quad < Tile::kDepth / 4; ++quad) {
      float4 a[2 * kLeftPieces];
#pragma unroll
      for (int i = 0; i < 2 * kLeftPieces; ++i) a[i] = load_quad<Left>(left, left_row(i), quad);
#pragma unroll
      for (int j = 0; j < 2 * kRightPieces; ++j) {
        const float4 b = load_quad<Right>(right, first_right() + j / 2 * 8 + lane() % 4 * 2 + j % 2, quad);
#pragma unroll
        for (int i = 0; i < 2 * kLeftPieces; ++i) {
          float& sum = sums_[i / 2][j / 2][i % 2 * 2 + j % 2];
          sum = fmaf(a[i].w, b.w, fmaf(a[i].z, b.z, fmaf(a[i].y, b.y, fmaf(a[i].x, b.x, sum))));
        }
      }
    }
  }

  float sums_[kLeftPieces][kRightPieces][4] = {};
};

// The shared memory for a product of this depth and for its sums. A shallow product leaves room for more blocks.
template <class Tile, class Left, class Right>
size_t product_shared_bytes(int64_t depth) {
  const int64_t stages = std::min<int64_t>(ceil_div(depth, Tile::kDepth), Tile::kStages);
  return std::max<size_t>(Left::kScratchBytes + stages * (Left::kStageBytes + Right::kStageBytes),
                          Sums<Tile>::kSharedBytes);
}

// Adds the depths from `begin` to `end` to `sums`, and calls after_stage(the depth reached) as it goes. See
// cuda/operands.cuh for what an operand provides.
template <class Tile, class Left, class Right, class AfterStage>
__device__ __forceinline__ void multiply(Left& left, Right& right, int right_rows, int begin, int end, char* shared,
                                         Sums<Tile>& sums, AfterStage after_stage) {
  constexpr bool kInRegisters = !requires { typename Left::Layout; };
  constexpr int kAhead = Tile::kStages - 1;
  constexpr int kStageBytes = Left::kStageBytes + Right::kStageBytes;
  char* const ring = shared + Left::kScratchBytes;
  const int steps = static_cast<int>(ceil_div(static_cast<unsigned>(end - begin), Tile::kDepth));
  int to_fill = 0;
#pragma unroll 1
  for (int step = -kAhead; step < steps; ++step) {
    const int to_use = to_fill == kAhead * kStageBytes ? 0 : to_fill + kStageBytes;
    const int depth = begin + step * Tile::kDepth;
    const char* left_panel = nullptr;
    if (step >= 0) {
      asm volatile("cp.async.wait_group %0;" ::"n"(kAhead - 1) : "memory");
      left_panel = left.finish(ring + to_use, shared, depth, end);
      __syncthreads();
    }
    if (step + kAhead < steps) {
      left.start(ring + to_fill, depth + kAhead * Tile::kDepth, end);
      right.start(ring + to_fill + Left::kStageBytes, depth + kAhead * Tile::kDepth, end);
    }
    asm volatile("cp.async.commit_group;" ::: "memory");
    if (step >= 0) {
      const char* right_panel = ring + to_use + Left::kStageBytes;
      if constexpr (kInRegisters) {
        sums.template add_stage<typename Right::Layout>(left.fragments(left_panel, depth, end), right_panel,
                                                        right_rows);
      } else {
        sums.template add_stage<typename Left::Layout, typename Right::Layout>(left_panel, right_panel, right_rows);
      }
      after_stage(depth + Tile::kDepth);
    }
    to_fill = to_use;
  }
  if constexpr (kInRegisters) sums.scale([&](int i) { return left.factor_of_row(i); });
}

}  // namespace moesaic::cuda
