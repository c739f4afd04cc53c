// The grouped product for quantised weights, which are decoded on their way through shared memory.
//
//   codes --cp.async--> stage --decode, zero point, scale, in the thread that copied them--> one 16-bit panel --> sums
#include "core/formats.h"
#include "cuda/gemm.cuh"

namespace moesaic::cuda {
namespace {

// A thread decodes runs of this many neighbouring codes, which must share a scale.
constexpr int kRun = 16;
using DecodedRun = __half2[kRun / 2];

// The high bytes of the fp16 values of four codes from `first` on. The low bytes of 4-bit formats are zero.
template <class Policy>
__device__ __forceinline__ uint32_t high_bytes(uint32_t first) {
  uint32_t bytes = 0;
#pragma unroll
  for (int i = 0; i < 4; ++i) bytes |= static_cast<uint32_t>(to_fp16(Policy::decode(first + i)) >> 8) << 8 * i;
  return bytes;
}

template <class Policy>
__device__ __forceinline__ uint4 nibble_table() {
  return {high_bytes<Policy>(0), high_bytes<Policy>(4), high_bytes<Policy>(8), high_bytes<Policy>(12)};
}

// Two fp16 numbers whose high bytes are bytes 2 * `pair` and 2 * `pair` + 1 of `word`.
__device__ __forceinline__ uint32_t as_high_bytes(uint32_t word, int pair) {
  return __byte_perm(word, 0, pair == 0 ? 0x1404 : 0x3424);
}

__device__ __forceinline__ void decode_nibbles(uint4 codes, uint4 table, DecodedRun& run) {
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const uint32_t word = i < 2 ? codes.x : codes.y;
    const uint32_t entries = (word & 0x77777777U) >> i % 2 * 16;
    const uint32_t halves_of_table = ((word >> 1 & 0x44444444U) | 0x32103210U) >> i % 2 * 16;
    const uint32_t bytes =
        __byte_perm(__byte_perm(table.x, table.y, entries), __byte_perm(table.z, table.w, entries), halves_of_table);
    run[2 * i] = bit_cast<__half2>(as_high_bytes(bytes, 0));
    run[2 * i + 1] = bit_cast<__half2>(as_high_bytes(bytes, 1));
  }
}

// An e4m3 number's fields, moved into fp16, are 256 times too small. The NaN alone carries into the top exponent bit.
__device__ __forceinline__ __half2 decode_fp8(uint32_t word, int pair) {
  const uint32_t high = as_high_bytes(word, pair);
  const uint32_t fields = high >> 1 & 0x3f803f80U;
  const uint32_t bits = (high & 0x80008000U) | fields | ((fields + 0x00800080U) & 0x40004000U);
  return bit_cast<__half2>(bits) * __float2half2_rn(256);
}

// The fp16 number with the bytes 0x64 and b is 1024 + b.
__device__ __forceinline__ __half2 decode_int8(uint32_t word, int pair) {
  return bit_cast<__half2>(__byte_perm(word ^ 0x80808080U, 0x64, pair == 0 ? 0x4140 : 0x4342)) -
         __float2half2_rn(1024 + 128);
}

// Weights that pass has_runs(), for 16-bit activations. Scales are read one stage ahead of their use.
template <class Tile, bool kTransposed>
class PackedWeights {
 public:
  using Layout = Panel<Tile, Tile::kLeft, kTransposed>;
  static constexpr int kRunsInLine = Layout::kLineSize / kRun;
  static constexpr int kLinesAtOnce = Tile::kThreads / kRunsInLine;
  static constexpr int kRuns = Layout::kLines / kLinesAtOnce;
  static constexpr int kStageBytes = kRuns * Tile::kThreads * kVectorBytes;
  static constexpr int kScratchBytes = Layout::kBytes;

  __device__ __forceinline__ PackedWeights(const Gemm& step, int expert, const int32_t* outputs, bool)
      : weights_(step.weights),
        expert_(expert),
        codes_(static_cast<const char*>(weights_.data[expert].data)),
        table_(weights_.format == Format::kFp4 ? nibble_table<Codec<Format::kFp4>>()
                                               : nibble_table<Codec<Format::kInt4>>()) {
#pragma unroll
    for (int i = 0; i < kRuns; ++i) {
      outputs_[i] = outputs[kTransposed ? index() : line(i)];
      if (!kTransposed) scale_rows_[i] = row_scales(weights_, expert, max(outputs_[i], 0));
    }
    fetch_scales(0, static_cast<int>(weights_.inputs));
  }

  __device__ __forceinline__ void start(char* stage, int depth, int end) const {
    const bool nibbles = codes_per_byte(weights_.format) == 2;
    const char* first = codes_ + (column(depth) >> static_cast<int>(nibbles));
#pragma unroll
    for (int i = 0; i < kRuns; ++i) {
      const unsigned shared = shared_address(stage) + (i * Tile::kThreads + threadIdx.x) * kVectorBytes;
      const char* global = first + row(i, depth) * weights_.data.first.row_stride;
      nibbles ? copy_async<8>(shared, global, exists(i, depth, end))
              : copy_async(shared, global, exists(i, depth, end));
    }
  }

  __device__ __forceinline__ const char* finish(const char* stage, char* panel, int depth, int end) {
    __syncthreads();  // every warp has multiplied by the panel before
#pragma unroll
    for (int i = 0; i < kRuns; ++i) {
      DecodedRun run;
      decode(reinterpret_cast<const uint4*>(stage)[i * Tile::kThreads + threadIdx.x], run);
      const float own_scale = widen_scale(scale_bits_[i], weights_.scales.first.dtype) * scale_rows_[i].global;
      const float scale = exists(i, depth, end) ? own_scale : 0.F;
      const __half2 zero = __half2half2(__int2half_rn(zeros_[i]));
      uint32_t pairs[kRun / 2];
#pragma unroll
      for (int j = 0; j < kRun / 2; ++j) {
        const float2 values = __half22float2(run[j] - zero);
        pairs[j] = pack_pair<typename Tile::Element>(values.x * scale, values.y * scale);
      }
      const unsigned offset = Layout::lines_on(Layout::chunk_offset(line(0), index() / 8), i * kLinesAtOnce);
      *reinterpret_cast<uint4*>(panel + offset) = {pairs[0], pairs[1], pairs[2], pairs[3]};
      *reinterpret_cast<uint4*>(panel + (offset ^ kVectorBytes)) = {pairs[4], pairs[5], pairs[6], pairs[7]};
    }
    fetch_scales(depth + Tile::kDepth, end);
    return panel;
  }

 private:
  // Where this thread's runs lie: in the panel, and in the stored matrix.
  static __device__ __forceinline__ int line(int run) {
    return static_cast<int>(threadIdx.x / kRunsInLine) + run * kLinesAtOnce;
  }
  static __device__ __forceinline__ int index() { return static_cast<int>(threadIdx.x % kRunsInLine) * kRun; }
  __device__ __forceinline__ int row(int run, int depth) const {
    return kTransposed ? depth + line(run) : outputs_[run];
  }
  __device__ __forceinline__ int column(int depth) const { return kTransposed ? outputs_[0] : depth + index(); }
  __device__ __forceinline__ bool exists(int run, int depth, int end) const {
    return outputs_[run] >= 0 && (kTransposed ? line(run) : index()) < end - depth;
  }

  __device__ __forceinline__ void decode(uint4 codes, DecodedRun& run) const {
    const uint32_t words[] = {codes.x, codes.y, codes.z, codes.w};
    if (weights_.format == Format::kFp8) {
#pragma unroll
      for (int i = 0; i < kRun / 2; ++i) run[i] = decode_fp8(words[i / 2], i % 2);
    } else if (weights_.format == Format::kInt8) {
#pragma unroll
      for (int i = 0; i < kRun / 2; ++i) run[i] = decode_int8(words[i / 2], i % 2);
    } else {
      decode_nibbles(codes, table_, run);
    }
  }

  __device__ __forceinline__ void fetch_scales(int depth, int end) {
    if constexpr (kTransposed) {
#pragma unroll
      for (int i = 0; i < kRuns; ++i) {
        if (exists(i, depth, end)) scale_rows_[i] = row_scales(weights_, expert_, row(i, depth));
      }
    }
    const int64_t block = block_column_of(weights_, column(depth));
    const auto fetch = [&]<class Bits>(Bits) {
#pragma unroll
      for (int i = 0; i < kRuns; ++i) {
        if (!exists(i, depth, end)) continue;
        scale_bits_[i] = static_cast<const Bits*>(scale_rows_[i].scales)[block * weights_.scales.first.column_stride];
        if (weights_.zeros) zeros_[i] = scale_rows_[i].zeros[block * weights_.zeros.first.column_stride];
      }
    };
    const int bytes = element_size(weights_.scales.first.dtype);
    bytes == 1 ? fetch(uint8_t{}) : bytes == 2 ? fetch(uint16_t{}) : fetch(uint32_t{});
  }

  const WeightStack& weights_;
  int expert_;
  const char* codes_;
  uint4 table_;
  int32_t outputs_[kRuns];
  RowScales scale_rows_[kRuns];
  uint32_t scale_bits_[kRuns] = {};
  int32_t zeros_[kRuns] = {};
};

bool has_runs(const Gemm& step) {
  const WeightStack& w = step.weights;
  const int bytes = kRun / codes_per_byte(w.format);
  const bool cuts_run = w.transposed && step.has_halves() && w.outputs / 2 % kRun != 0;
  return w.data.first.has_vectors_of(bytes) && w.data.stride % bytes == 0 && shares_scale(w, kRun) && !cuts_run;
}

// Any format, blocks and strides, decoded one weight at a time.
template <class Tile>
class AnyWeights {
 public:
  using Layout = Panel<Tile, Tile::kLeft, false>;
  static constexpr int kStageBytes = Layout::kBytes;
  static constexpr int kScratchBytes = 0;

  __device__ __forceinline__ AnyWeights(const Gemm& step, int expert, const int32_t* outputs, bool)
      : weights_(step.weights), expert_(expert), outputs_(outputs) {}

  __device__ __forceinline__ void start(char* stage, int depth, int end) const {
    const auto fetch = [&](int output, int input) { return weight_at(weights_, expert_, output, input); };
    fill_panel<Tile, Layout, 1>(stage, outputs_, depth, end, fetch, [](float weight) { return weight; });
  }

  __device__ __forceinline__ const char* finish(const char* stage, char*, int, int) const { return stage; }

 private:
  const WeightStack& weights_;
  int expert_;
  const int32_t* outputs_;
};

template <class Tile>
void packed_gemm(const Run& run, const Gemm& step) {
  if (step.weights.transposed) return launch_gemm<Tile, PackedWeights<Tile, true>>(run, step, true);
  launch_gemm<Tile, PackedWeights<Tile, false>>(run, step, true);
}

}  // namespace

void quantised_gemm(const Run& run, const Gemm& step) {
  with_element(step.in.dtype, [&]<class Element>(Element) {
    if constexpr (!std::is_same_v<Element, float>) {
      if (has_runs(step)) return with_tile<Element>(step, [&]<class Tile>(Tile) { packed_gemm<Tile>(run, step); });
    }
    launch_gemm<MediumTile<Element>, AnyWeights<MediumTile<Element>>>(run, step, false);
  });
}

}  // namespace moesaic::cuda
