// Runs a layer on a GPU. A host compiler is enough: the kernels are in the library.
#include <cuda_runtime.h>
#include <moesaic/moesaic.h>

#include <cstdlib>

#include "problem.h"

namespace {

void check(cudaError_t status) {
  if (status == cudaSuccess) return;
  std::fprintf(stderr, "CUDA: %s\n", cudaGetErrorString(status));
  std::exit(1);
}

// The memory lasts as long as the program.
moesaic::Tensor upload(const std::vector<float>& values, std::initializer_list<std::int64_t> shape) {
  void* data = nullptr;
  check(cudaMalloc(&data, values.size() * sizeof(float)));
  check(cudaMemcpy(data, values.data(), values.size() * sizeof(float), cudaMemcpyHostToDevice));
  return moesaic::view(data, moesaic::DType::kFloat32, shape, {moesaic::DeviceType::kCuda, 0});
}

}  // namespace

int main() {
  Problem p;
  const moesaic::MoeArgs args = {
      .x = upload(p.x, {T, H}),
      .experts = {.w1 = {upload(p.w1, {E, 2 * I, H})}, .w2 = {upload(p.w2, {E, H, I})}},
      .logits = upload(p.logits, {T, E}),
      .routing = {.top_k = 2},
      .out = upload(p.y, {T, H}),
  };

  cudaStream_t stream = nullptr;
  check(cudaStreamCreate(&stream));
  moesaic::Context context = {.workspace_bytes = moesaic::workspace_size(args), .stream = stream};
  check(cudaMallocAsync(&context.workspace, context.workspace_bytes, stream));
  moesaic::moe(args, context);
  check(cudaFreeAsync(context.workspace, stream));

  check(cudaMemcpyAsync(p.y.data(), args.out.data, p.y.size() * sizeof(float), cudaMemcpyDeviceToHost, stream));
  check(cudaStreamSynchronize(stream));
  return p.report();
}
