// Each thread reads one word of a token once, and writes it to all of the token's rows. The first blocks of the grid
// instead look through the rows, and clear those that have no slot.
#include "cuda/element.cuh"
#include "cuda/portable.h"
#include "cuda/row_grid.cuh"

namespace moesaic::cuda {
namespace {

// The policies: what a word is, and what a slot's row gets of it.
template <class Bits>
struct Copy {
  using Word = Bits;
  static __device__ __forceinline__ Word for_slot(Word word, const Spread&, int64_t, int) { return word; }
};

template <class Element>
struct ScaleElement {
  using Word = Element;
  static __device__ __forceinline__ Word for_slot(Word word, const Spread& step, int64_t token, int choice) {
    return static_cast<Element>(static_cast<float>(word) * step.factors.at(token, choice));
  }
};

template <class Element>
struct ScaleVector {
  using Word = uint4;
  static __device__ __forceinline__ Word for_slot(Word word, const Spread& step, int64_t token, int choice) {
    const float factor = step.factors.at(token, choice);
    float values[kVectorSize<Element>];
    unpack<Element>(word, values);
    for (float& value : values) value *= factor;
    return pack<Element>(values);
  }
};

template <class Word>
__device__ __forceinline__ void clear_unused_rows(const Spread& step, int64_t words) {
  const int64_t first = int64_t{blockIdx.x} * kWarpSize;
  const int64_t row = first + threadIdx.x % kWarpSize;
  unsigned unused = __ballot_sync(kAllLanes, row < step.out.rows && step.slots[row] < 0);
  for (; unused != 0; unused &= unused - 1) {
    Word* out = static_cast<Word*>(step.out.data) + (first + __ffs(static_cast<int>(unused)) - 1) * words;
    for (int64_t word = threadIdx.x; word < words; word += RowGrid::kThreads) out[word] = Word{};
  }
}

template <class Policy>
__global__ void __launch_bounds__(RowGrid::kThreads)
    spread_rows(const __grid_constant__ Spread step, RowGrid grid, unsigned clearing_blocks) {
  using Word = typename Policy::Word;
  constexpr int kBatch = 8;
  await_previous_kernel();
  if (blockIdx.x < clearing_blocks) return clear_unused_rows<Word>(step, grid.items());
  const auto [token, item, exists] = grid.place(blockIdx.x - clearing_blocks);
  if (!exists) return;
  const char* in = static_cast<const char*>(step.in.data) + step.in.index(token, 0) * element_size(step.in.dtype);
  const Word word = reinterpret_cast<const Word*>(in)[item * step.in.column_stride];
  Word* out = static_cast<Word*>(step.out.data) + item;
  const int32_t* map = step.row_map + token * step.top_k;
  for (int first = 0; first < step.top_k; first += kBatch) {
    int32_t rows[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) rows[i] = first + i < step.top_k ? map[first + i] : kNoRow;
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      if (rows[i] >= 0) out[rows[i] * grid.items()] = Policy::for_slot(word, step, token, first + i);
    }
  }
}

template <class Word>
__global__ void __launch_bounds__(RowGrid::kThreads) spread_slots(const __grid_constant__ Spread step) {
  const int64_t row = int64_t{blockIdx.x} * RowGrid::kThreads + threadIdx.x;
  await_previous_kernel();
  if (row >= step.out.rows) return;
  const int32_t slot = step.slots[row];
  const auto* in = static_cast<const Word*>(step.in.data);
  static_cast<Word*>(step.out.data)[row] = slot < 0 ? Word{} : in[step.in.index(slot / step.top_k, slot % step.top_k)];
}

template <class Policy>
void launch_rows(const Run& run, const Spread& step) {
  const int64_t words = step.in.columns * element_size(step.in.dtype) / sizeof(typename Policy::Word);
  const RowGrid grid(step.in.rows, words);
  const unsigned clearing_blocks = blocks_for(step.out.rows, kWarpSize).x;
  launch(run, spread_rows<Policy>, {blocks_for(clearing_blocks + grid.blocks()), RowGrid::kThreads}, step, grid,
         clearing_blocks);
}

// The widest word that the rows can be moved in.
int word_bytes(const Spread& step) {
  const int element = element_size(step.in.dtype);
  for (int bytes = kVectorBytes; bytes > element && !step.per_slot; bytes /= 2) {
    if (step.in.has_vectors_of(bytes) && step.out.has_vectors_of(bytes)) return bytes;
  }
  return element;
}

template <class Word>
void copy_in(const Run& run, const Spread& step) {
  if (!step.per_slot) return launch_rows<Copy<Word>>(run, step);
  launch(run, spread_slots<Word>, {blocks_for(step.out.rows, RowGrid::kThreads), RowGrid::kThreads}, step);
}

}  // namespace

void Portable::spread(Run& run, const Spread& step) const {
  const int bytes = word_bytes(step);
  if (step.factors) {
    return with_element(step.in.dtype, [&]<class Element>(Element) {
      bytes == kVectorBytes ? launch_rows<ScaleVector<Element>>(run, step)
                            : launch_rows<ScaleElement<Element>>(run, step);
    });
  }
  switch (bytes) {
    case 1: return copy_in<uint8_t>(run, step);
    case 2: return copy_in<uint16_t>(run, step);
    case 4: return copy_in<uint32_t>(run, step);
    case 8: return copy_in<uint64_t>(run, step);
    default: return copy_in<uint4>(run, step);
  }
}

}  // namespace moesaic::cuda
