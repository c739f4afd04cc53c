// What one launch of the persistent kernel is to do.
#pragma once

#include <cuda.h>

#include "core/run.h"
#include "core/steps.h"

namespace moesaic::cuda::sm90 {

// How token rows are held for the tensor cores; see row_forms.cuh.
enum class RowForm : uint8_t { kPlain, kFp8, kDealt };

// One grouped product. A second pass reads the output of the first.
struct Pass {
  CUtensorMap weight_map;
  CUtensorMap input_map;  // set only if `maps_input`
  int32_t blocks;         // tiles that cover an expert's weights
  int32_t steps;          // stages that cover the inputs
  bool maps_input;
  bool converts_output;  // to the form that the second pass reads
  Gemm gemm;
  // Present where the rows of gemm.in or gemm.out are FP8.
  Matrix input_scales;
  Matrix output_scales;
};

// See queue.cuh.
struct alignas(16) QueueHead {
  uint64_t stamp;
  uint32_t tickets;
  uint32_t clearing;
};

// A batch so small that every block routes and sorts all of it, and the kernel combines it too.
struct SmallBatch {
  static constexpr int kMaxSlots = 512;
  static constexpr int kMaxTokensToRoute = 32;
  static constexpr int kMaxExperts = 1 << 22;

  bool routes;
  Matrix ids;
  ExpertIds experts;
  Route route;
  Combine combine;
};

struct Job {
  QueueHead* head;
  // For each group of rows, how many of its first-pass tiles are stored. The last one counts second-pass tiles.
  uint32_t* counters;
  int32_t counter_count;
  int32_t pass_count;
  int32_t borrowed_rows;  // at the end of the second pass's output, which hold input of the first
  bool is_small;
  SmallBatch small;
  Pass passes[2];
};

// A compiled variant of the kernel.
struct Kernel {
  int rows;    // weight rows in a tile
  int tokens;  // the most tokens in a tile
  int depth;   // inputs in a stage
  int weight_box_rows;
  int weight_box_bytes;
  bool pairs_runs;     // whether weights that have halves need make_pairing_map()
  int input_box_rows;  // 0 if it always loads row by row
  RowForm row_form;    // of the rows that it reads from memory
  bool takes_small;    // whether it can run a SmallBatch
  void (*launch)(const Run&, const Job&, int blocks);
};

}  // namespace moesaic::cuda::sm90
