// What only the C++ interface shows: the caller's workspace and outputs. The Python tests check the mathematics.
#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <random>
#include <stdexcept>

#include "arena.h"
#include "moesaic/moesaic.h"

namespace moesaic::test {
namespace {

constexpr DType kBf16 = DType::kBFloat16;
constexpr DType kFp32 = DType::kFloat32;
constexpr DType kInt32 = DType::kInt32;
constexpr std::int64_t kExperts = 5;
constexpr std::int64_t kTopK = 2;

struct Sizes {
  std::int64_t tokens;
  std::int64_t hidden;
  std::int64_t intermediate;
};
// One launch on a GPU, ragged tiles, and sizes that no vector divides.
constexpr Sizes kSizes[] = {{3, 72, 40}, {210, 136, 72}, {19, 37, 21}};

class Interface : public testing::TestWithParam<BackendInfo> {
 protected:
  void SetUp() override {
    if (!GetParam().runs_here) GTEST_SKIP() << "this machine cannot run " << GetParam().name;
  }
  void TearDown() override { EXPECT_TRUE(arena_.bands_are_intact()); }

  Tensor blank(DType dtype, Shape shape) { return arena_.tensor(dtype, shape); }

  Tensor integers(DType dtype, Shape shape, int low = -1, int high = 1) {
    const Tensor tensor = blank(dtype, shape);
    std::vector<double> values(count(tensor));
    for (double& value : values) value = std::uniform_int_distribution(low, high)(random_);
    write(tensor, values);
    return tensor;
  }

  Experts some_experts(const Sizes& s) {
    return {.w1 = {integers(kBf16, {kExperts, 2 * s.intermediate, s.hidden})},
            .w2 = {integers(kBf16, {kExperts, s.hidden, s.intermediate})},
            .b1 = integers(kBf16, {kExperts, 2 * s.intermediate}),
            .b2 = integers(kBf16, {kExperts, s.hidden})};
  }

  MoeArgs some_layer(const Sizes& s) {
    return {.x = integers(kBf16, {s.tokens, s.hidden}),
            .experts = some_experts(s),
            .router = integers(kBf16, {kExperts, s.hidden}),
            .routing = {.top_k = kTopK},
            .out = blank(kBf16, {s.tokens, s.hidden})};
  }

  // Gives the operator exactly the bytes that it asks for, at an odd address.
  template <class Args>
  void run(void (*op)(const Args&, const Context&), const Args& args, unsigned char garbage = 0xff) {
    Context context = {.backend = GetParam().name};
    context.workspace_bytes = workspace_size(args, context);
    context.workspace = static_cast<char*>(arena_.allocate(context.workspace_bytes + 1, garbage)) + 1;
    op(args, context);
  }

  // NaN equals nothing, so this also shows that every element is written.
  template <class Args>
  void expect_same_for_any_garbage(void (*op)(const Args&, const Context&), const Args& args,
                                   std::initializer_list<Tensor> outputs) {
    run(op, args);
    std::vector<std::vector<double>> first;
    for (const Tensor& output : outputs) first.push_back(read(output));
    for (const unsigned char garbage : {0x00, 0x01, 0x7f}) {
      for (const Tensor& output : outputs) write(output, std::vector<double>(count(output), garbage));
      run(op, args, garbage);
      for (std::size_t i = 0; i < first.size(); ++i)
        EXPECT_TRUE(read(outputs.begin()[i]) == first[i]) << "output " << i;
    }
  }

 private:
  Arena arena_{GetParam().device};
  std::mt19937 random_{0};
};

TEST_P(Interface, GroupedGemmIsExact) {
  for (const auto& [rows, inner, outputs] : kSizes) {
    const GroupedGemmArgs args = {.a = integers(kBf16, {rows, inner}),
                                  .b = {.data = integers(kBf16, {3, outputs, inner}), .transposed = true},
                                  .counts = blank(kInt32, {3}),
                                  .out = blank(kBf16, {rows, outputs})};
    write(args.counts, {1, 0, static_cast<double>(rows - 2)});
    run(grouped_gemm, args);

    const std::vector<double> a = read(args.a);
    const std::vector<double> b = read(args.b.data);
    std::vector<double> expected(count(args.out));
    for (std::int64_t i = 0; i < (rows - 1) * outputs; ++i) {
      const std::int64_t row = i / outputs;
      const std::int64_t weight_row = (row == 0 ? 0 : 2 * outputs) + i % outputs;
      for (std::int64_t k = 0; k < inner; ++k) expected[i] += a[row * inner + k] * b[weight_row * inner + k];
    }
    EXPECT_TRUE(read(args.out) == expected);
  }
}

TEST_P(Interface, MoeTakesAnyWorkspace) {
  for (const Sizes& sizes : kSizes) {
    const MoeArgs args = some_layer(sizes);
    expect_same_for_any_garbage(moe, args, {args.out});
  }
}

TEST_P(Interface, MoeIsItsSteps) {
  for (const Sizes& sizes : kSizes) {
    const MoeArgs layer = some_layer(sizes);
    const Tensor logits = blank(kFp32, {sizes.tokens, kExperts});
    const RouteArgs routing = {logits, layer.routing, blank(kFp32, {sizes.tokens, kTopK}),
                               blank(kInt32, {sizes.tokens, kTopK})};
    const ExpertsArgs rest = {layer.x, layer.experts, routing.weights, routing.ids, layer.x};
    run(moe, layer);
    run(router_logits, {.x = layer.x, .router = layer.router, .out = logits});
    run(route, routing);
    run(experts, rest);
    EXPECT_TRUE(read(rest.out) == read(layer.out));
  }
}

TEST_P(Interface, BackwardTakesAnyWorkspace) {
  for (const Sizes& s : kSizes) {
    const ExpertsBackwardArgs args = {.x = integers(kBf16, {s.tokens, s.hidden}),
                                      .experts = some_experts(s),
                                      .weights = integers(kFp32, {s.tokens, kTopK}),
                                      .ids = integers(kInt32, {s.tokens, kTopK}, -1, kExperts - 2),
                                      .d_out = integers(kBf16, {s.tokens, s.hidden}),
                                      .d_x = blank(kBf16, {s.tokens, s.hidden}),
                                      .d_weights = blank(kFp32, {s.tokens, kTopK}),
                                      .d_w1 = blank(kBf16, {kExperts, 2 * s.intermediate, s.hidden}),
                                      .d_w2 = blank(kFp32, {kExperts, s.intermediate, s.hidden}).transposed(),
                                      .d_b1 = blank(kBf16, {kExperts, 2 * s.intermediate}),
                                      .d_b2 = blank(kFp32, {kExperts, s.hidden})};
    expect_same_for_any_garbage(experts_backward, args,
                                {args.d_x, args.d_weights, args.d_w1, args.d_w2, args.d_b1, args.d_b2});
  }
}

TEST_P(Interface, PermuteTakesAnyWorkspace) {
  for (const auto& [tokens, hidden, pad_to] : kSizes) {
    const std::int64_t rows = permuted_rows(tokens * kTopK, kExperts, pad_to);
    const PermuteArgs args = {.x = integers(kBf16, {tokens, hidden}),
                              .ids = integers(kInt32, {tokens, kTopK}, -1, kExperts - 1),
                              .experts = kExperts,
                              .weights = integers(kFp32, {tokens, kTopK}),
                              .pad_to = pad_to,
                              .rows = blank(kBf16, {rows, hidden}),
                              .row_weights = blank(kFp32, {rows}),
                              .row_map = blank(kInt32, {tokens, kTopK}),
                              .counts = blank(kInt32, {kExperts}),
                              .offsets = blank(kInt32, {kExperts + 1})};
    expect_same_for_any_garbage(permute, args, {args.rows, args.row_weights, args.row_map, args.counts, args.offsets});
  }
}

TEST_P(Interface, SizesAWorkspaceBeforeAnyTensorExists) {
  MoeArgs args = some_layer(kSizes[0]);
  const Context context = {.backend = GetParam().name};
  const std::size_t needed = workspace_size(args, context);
  args.x.data = args.out.data = args.router.data = args.experts.w1.data.data = args.experts.w2.data.data = nullptr;
  EXPECT_GE(workspace_size(args, context), needed);
}

TEST_P(Interface, AsksForAWorkspaceThatIsMissing) {
  const MoeArgs args = some_layer(kSizes[0]);
  run(moe, args);
  MoeArgs again = args;
  again.out = blank(kBf16, {kSizes[0].tokens, kSizes[0].hidden});
  std::vector<std::size_t> requests;
  const Context context = {.backend = GetParam().name, .allocate = [&](std::size_t bytes) {
                             requests.push_back(bytes);
                             return blank(DType::kUInt8, {static_cast<std::int64_t>(bytes)}).data;
                           }};
  moe(again, context);
  EXPECT_EQ(requests, std::vector{workspace_size(args, context)});
  EXPECT_EQ(read(again.out), read(args.out));
}

TEST_P(Interface, RefusesBeforeItWrites) {
  const MoeArgs good = some_layer(kSizes[0]);
  const auto expect_refusal = [&](const char* name, const auto& call) {
    try {
      call();
      ADD_FAILURE() << name << " was accepted";
    } catch (const std::invalid_argument& error) {
      EXPECT_NE(std::string_view(error.what()).find(name), std::string_view::npos) << error.what();
    }
    const std::vector<double> out = read(good.out);
    EXPECT_TRUE(std::all_of(out.begin(), out.end(), [](double value) { return std::isnan(value); })) << name;
  };
  const auto expect_refused_change = [&](const char* name, void (*change)(MoeArgs&)) {
    MoeArgs args = good;
    change(args);
    expect_refusal(name, [&] { run(moe, args); });
  };
  expect_refusal("workspace", [&] { moe(good, {.backend = GetParam().name}); });
  expect_refusal("backend", [&] { moe(good, {.backend = "tpu"}); });
  expect_refused_change("x has no memory", [](MoeArgs& args) { args.x.data = nullptr; });
  expect_refused_change("x has strides", [](MoeArgs& args) { args.x.strides[0] = -1; });
  expect_refused_change("x has shape", [](MoeArgs& args) { args.x.rank = 9; });
  expect_refused_change("x is not aligned", [](MoeArgs& args) { args.x.data = static_cast<char*>(args.x.data) + 1; });
  expect_refused_change("w2 is missing", [](MoeArgs& args) { args.experts.w2 = {}; });
  expect_refused_change("out overlaps w1", [](MoeArgs& args) { args.out.data = args.experts.w1.data.data; });
}

INSTANTIATE_TEST_SUITE_P(, Interface, testing::ValuesIn(backends()), [](const auto& info) {
  std::string name = (info.param.device == DeviceType::kCuda ? "cuda_" : "cpu_") + std::string(info.param.name);
  std::replace_if(name.begin(), name.end(), [](unsigned char c) { return std::isalnum(c) == 0; }, '_');
  return name;
});

}  // namespace
}  // namespace moesaic::test
