// Multiplies rows by a panel: weights laid out as [word of inputs][kOutputs], so that lanes run along
// the outputs. A kernel keeps a tile of kRows x kOutputs sums in registers.
#pragma once

#include "cpu/simd/method.h"

namespace moesaic::cpu::MOESAIC_ISA {

struct PanelProduct {
  const Words* rows;  // one group of a Batch
  const Words* panel;
  int64_t words;  // of each row; both operands have zeros up to a whole vector of them
  Sums sums;
  bool accumulate;
};

// Broadcasts each word of a row against the panel.
template <class Arithmetic>
struct PanelKernel {
  static constexpr int kRows = 6;
  static constexpr int kVectors = kRegisters / 8;
  static constexpr int kOutputs = kVectors * kLanes;
  static constexpr int kWords = kLanes == 16 ? 128 : 256;  // so that a panel stays in the first cache
  static constexpr int kWordsPerStep = 4;                  // of the prefetcher

  static void multiply(int64_t rows, const PanelProduct& product, Prefetcher& prefetcher) {
    with_count<kRows>(rows, [&](auto count) { multiply_tile<count>(product, prefetcher); });
  }

 private:
  template <int kCount>
  [[gnu::noinline]] static void multiply_tile(const PanelProduct& product, Prefetcher& shared_prefetcher) {
    Prefetcher prefetcher = shared_prefetcher;
    const Sums sums = product.sums;
    Floats tile[kCount][kVectors];
    MOESAIC_UNROLL
    for (int i = 0; i < kCount * kVectors; ++i) {
      const float* sum = sums.at(i / kVectors, int64_t{i % kVectors} * kLanes);
      tile[i / kVectors][i % kVectors] = product.accumulate ? load<Floats>(sum) : Floats{};
    }

    const Words* panel = product.panel;
    const auto* inputs = reinterpret_cast<const uint32_t*>(product.rows);
    for (int64_t first = 0; first < product.words; first += kWordsPerStep) {
      prefetcher.step();
#pragma GCC unroll 1
      for (int word = 0; word < kWordsPerStep; ++word, ++inputs, panel += kVectors) {
        MOESAIC_UNROLL
        for (int64_t row = 0; row < kCount; ++row) {
          const Words input = broadcast(load<uint32_t>(inputs + row * kLanes));
          MOESAIC_UNROLL
          for (int i = 0; i < kVectors; ++i) tile[row][i] = Arithmetic::multiply_add(tile[row][i], input, panel[i]);
        }
      }
      if ((first + kWordsPerStep) % kLanes == 0) inputs += (kRows - 1) * kLanes;
    }

    MOESAIC_UNROLL
    for (int i = 0; i < kCount * kVectors; ++i) {
      store(sums.at(i / kVectors, int64_t{i % kVectors} * kLanes), tile[i / kVectors][i % kVectors]);
    }
    shared_prefetcher = prefetcher;
  }
};

#ifdef __AMX_BF16__
// GCC's tile intrinsics do not declare the memory that they touch.
MOESAIC_INLINE void order_memory(const void* escaping = nullptr) { asm volatile("" : : "r"(escaping) : "memory"); }

// Gives this thread eight tiles of 16 x 64 bytes while it lives.
struct TileRegisters {
  TileRegisters() {
    struct alignas(64) {
      uint8_t palette = 1;
      uint8_t reserved[15] = {};
      uint16_t row_bytes[16] = {64, 64, 64, 64, 64, 64, 64, 64};
      uint8_t rows[16] = {16, 16, 16, 16, 16, 16, 16, 16};
    } configuration;
    order_memory(&configuration);
    _tile_loadconfig(&configuration);
    order_memory(&configuration);
  }
  TileRegisters(const TileRegisters&) = delete;
  TileRegisters& operator=(const TileRegisters&) = delete;
  ~TileRegisters() { _tile_release(); }
};

// Tiles 0 to 3 hold the sums, 4 and 5 the rows, 6 and 7 the panel. Rows past the last one are
// multiplied too, whatever they hold, and their sums are never read.
template <>
struct PanelKernel<Bf16Arithmetic> {
  static constexpr int kRows = 32;
  static constexpr int kVectors = 2;
  static constexpr int kOutputs = kVectors * kLanes;
  static constexpr int kWords = 256;
  static constexpr int kWordsPerStep = kLanes;

  static void multiply(int64_t rows, const PanelProduct& product, Prefetcher& prefetcher) {
    order_memory();
    (rows > 16 ? multiply_tiles<true> : multiply_tiles<false>)(product, prefetcher);
    order_memory();
  }

 private:
  template <bool kTall>
  static void multiply_tiles(const PanelProduct& product, Prefetcher& shared_prefetcher) {
    constexpr int64_t kPanelStride = int64_t{kVectors} * kVectorBytes;
    Prefetcher prefetcher = shared_prefetcher;
    const Sums sums = product.sums;
    const int64_t sums_stride = sums.stride * 4;
    if (product.accumulate) {
      _tile_loadd(0, sums.at(0, 0), sums_stride);
      _tile_loadd(1, sums.at(0, 16), sums_stride);
      if (kTall) _tile_loadd(2, sums.at(16, 0), sums_stride);
      if (kTall) _tile_loadd(3, sums.at(16, 16), sums_stride);
    } else {
      _tile_zero(0);
      _tile_zero(1);
      _tile_zero(2);
      _tile_zero(3);
    }

    for (int64_t vector = 0; vector * kLanes < product.words; ++vector) {
      const Words* rows = product.rows + vector * kRows;
      const Words* panel = product.panel + vector * kLanes * kVectors;
      _tile_stream_loadd(4, rows, kVectorBytes);  // the hint keeps the panel in the first cache
      _tile_loadd(6, panel, kPanelStride);
      _tile_dpbf16ps(0, 4, 6);
      _tile_loadd(7, panel + 1, kPanelStride);
      _tile_dpbf16ps(1, 4, 7);
      if (kTall) {
        _tile_stream_loadd(5, rows + 16, kVectorBytes);
        _tile_dpbf16ps(2, 5, 6);
        _tile_dpbf16ps(3, 5, 7);
      }
      prefetcher.step();
    }

    _tile_stored(0, sums.at(0, 0), sums_stride);
    _tile_stored(1, sums.at(0, 16), sums_stride);
    if (kTall) _tile_stored(2, sums.at(16, 0), sums_stride);
    if (kTall) _tile_stored(3, sums.at(16, 16), sums_stride);
    shared_prefetcher = prefetcher;
  }
};
#else
struct TileRegisters {};
#endif

}  // namespace moesaic::cpu::MOESAIC_ISA
