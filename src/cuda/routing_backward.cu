// The gradients of routing weights and of logits. core/routing_backward.h does the arithmetic.
#include "core/routing_backward.h"
#include "cuda/portable.h"
#include "cuda/team.cuh"

namespace moesaic::cuda {
namespace {

// Every member repeats the work on a token's choices, so a small team wastes less than a warp.
using TokenTeam = Team<8>;

__global__ void __launch_bounds__(TokenTeam::kThreads)
    route_backward_kernel(const __grid_constant__ RouteBackward step) {
  const TokenTeam team;
  await_previous_kernel();
  if (team.index() < step.d_logits.rows) route_backward_token(team, step, team.index());
}

template <class SlotTeam>
__global__ void __launch_bounds__(SlotTeam::kThreads) slot_dots_kernel(const __grid_constant__ SlotDots step) {
  const SlotTeam team;
  const int64_t token = team.index() / step.out.columns;
  const int64_t choice = team.index() % step.out.columns;
  await_previous_kernel();
  if (token >= step.out.rows) return;
  const float dot = slot_dot(team, step, token, choice);
  if (team.rank() == 0) step.out.set(token, choice, dot);
}

template <class SlotTeam>
void launch_slot_dots(const Run& run, const SlotDots& step) {
  launch(run, slot_dots_kernel<SlotTeam>, SlotTeam::grid(step.out.rows * step.out.columns), step);
}

}  // namespace

void Portable::route_backward(Run& run, const RouteBackward& step) const {
  launch(run, route_backward_kernel, TokenTeam::grid(step.d_logits.rows), step);
}

void Portable::slot_dots(Run& run, const SlotDots& step) const {
  if (!step.rows && !step.biases && !step.identity) return launch_slot_dots<Team<1>>(run, step);
  with_pieces({step.tokens, step.rows, step.biases, step.identity},
              [&]<class Pieces>(Pieces) { launch_slot_dots<Team<kWarpSize, Pieces>>(run, step); });
}

}  // namespace moesaic::cuda
