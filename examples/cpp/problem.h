// A layer whose answer is known: with these constants, every element of the output is silu(1).
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstdio>
#include <vector>

constexpr std::int64_t T = 16, H = 64, I = 32, E = 8;

struct Problem {
  std::vector<float> x = std::vector<float>(T * H, 1.F);
  std::vector<float> w1 = std::vector<float>(E * 2 * I * H, 1.F / H);
  std::vector<float> w2 = std::vector<float>(E * H * I, 1.F / I);
  std::vector<float> logits = std::vector<float>(T * E, 0.F);
  std::vector<float> y = std::vector<float>(T * H);

  // Returns the program's exit status.
  [[nodiscard]] int report() const {
    const float expected = 1 / (1 + std::exp(-1.F));
    std::printf("y[0] = %f, expected %f\n", y[0], expected);
    return std::all_of(y.begin(), y.end(), [&](float value) { return std::abs(value - expected) < 1e-5F; }) ? 0 : 1;
  }
};
