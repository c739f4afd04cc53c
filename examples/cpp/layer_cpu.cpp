// Runs a layer on the CPU.
#include <moesaic/moesaic.h>

#include "problem.h"

int main() {
  Problem p;

  using moesaic::view;
  constexpr auto kFloat = moesaic::DType::kFloat32;
  const moesaic::MoeArgs args = {
      .x = view(p.x.data(), kFloat, {T, H}),
      .experts = {.w1 = {view(p.w1.data(), kFloat, {E, 2 * I, H})}, .w2 = {view(p.w2.data(), kFloat, {E, H, I})}},
      .logits = view(p.logits.data(), kFloat, {T, E}),
      .routing = {.top_k = 2},
      .out = view(p.y.data(), kFloat, {T, H}),
  };
  std::vector<std::byte> workspace(moesaic::workspace_size(args));
  moesaic::moe(args, {workspace.data(), workspace.size()});

  return p.report();
}
