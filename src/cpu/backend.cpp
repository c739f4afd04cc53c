// The CPU back ends: one for each instruction set, and the test of whether this processor has it.
#include "core/backend.h"

#include <array>

#include "cpu/dispatch.h"
#include "cpu/indices.h"
#include "cpu/kernels.h"
#include "cpu/pages.h"

#if defined(__x86_64__) && defined(__linux__)
#include <sys/syscall.h>
#include <unistd.h>
#endif
#ifdef __x86_64__
#include <cpuid.h>
#endif

namespace moesaic {
namespace cpu {

// clang-format off
namespace baseline { extern const Kernels kKernels; }
namespace avx2 { extern const Kernels kKernels; }
namespace avx512 { extern const Kernels kKernels; }
namespace avx512_bf16 { extern const Kernels kKernels; }
namespace amx { extern const Kernels kKernels; }
// clang-format on

namespace {

class CpuBackend final : public Backend {
 public:
  CpuBackend(std::string_view name, const Kernels& kernels, bool supported)
      : name_(name), kernels_(&kernels), supported_(supported) {}

  [[nodiscard]] std::string_view name() const override { return name_; }
  [[nodiscard]] bool runs_on(int /*device*/) const override { return supported_; }

  void logits(Run& run, const Logits& step) const override {
    const std::array<int32_t, 2> offsets = {0, static_cast<int32_t>(step.x.rows)};
    const WeightStack router = {.outputs = step.router.rows, .inputs = step.router.columns, .data = {step.router}};
    gemm(
        run,
        {.experts = 1, .offsets = offsets.data(), .in = step.x, .weights = router, .bias = step.bias, .out = step.out});
  }
  void route(Run& run, const Route& step) const override {
    if (!run.dry()) check_given_ids(run, step);
    kernels_->route(run, step);
  }
  void sort(Run& run, const Sort& step) const override { cpu::sort(run, step); }
  void spread(Run& run, const Spread& step) const override {
    if (run.dry()) return;
    prepare_shared_rows(step.out, step.out.rows);
    (step.factors ? kernels_->weigh : copy_rows)(step);
    zero_unused_rows(step);
  }
  void combine(Run& run, const Combine& step) const override {
    if (run.dry()) return;
    check_row_map(run, step);
    prefer_huge_pages(step.out);
    kernels_->combine(step);
  }
  void activate(Run& run, const Activate& step) const override {
    if (run.dry()) return;
    prefer_huge_pages(step.out);
    kernels_->activate(step);
  }
  void delimit(Run& run, const Delimit& step) const override {
    if (!run.dry()) cpu::delimit(run, step);
  }
  void gemm(Run& run, const Gemm& step) const override {
    if (!run.dry()) {
      prepare_shared_rows(step.preactivations, step.offsets[step.experts]);
      prepare_shared_rows(step.out, step.offsets[step.experts]);
    }
    kernels_->gemm(run, step);
  }
  void address(Run& run, const Address& step) const override { cpu::address(run, step); }
  void pack(Run& run, const Pack& step) const override { cpu::pack(run, step); }

  void weight_gradient(Run& run, const WeightGradient& step) const override {
    if (!run.dry()) prefer_huge_pages(step.out, step.experts);
    kernels_->weight_gradient(run, step);
  }
  void bias_gradient(Run& run, const BiasGradient& step) const override {
    if (!run.dry()) kernels_->bias_gradient(step);
  }
  void activate_backward(Run& run, const ActivateBackward& step) const override {
    if (run.dry()) return;
    prefer_huge_pages(step.d_preactivations);
    kernels_->activate_backward(step);
  }
  void slot_dots(Run& run, const SlotDots& step) const override {
    if (!run.dry()) kernels_->slot_dots(step);
  }
  void route_backward(Run& run, const RouteBackward& step) const override {
    if (!run.dry()) kernels_->route_backward(step);
  }

 private:
  std::string_view name_;
  const Kernels* kernels_;
  bool supported_;
};

#ifdef __x86_64__
// Every processor with AVX2 and FMA also converts fp16.
bool has_avx2() { return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"); }

bool has_avx512() {
  return has_avx2() && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
         __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
}

bool has_avx512_bf16() {
  return has_avx512() && __builtin_cpu_supports("avx512bf16") && __builtin_cpu_supports("avx512vbmi");
}

// Linux keeps the tile registers from a process until it has asked for them.
bool enable_amx() {
#ifdef __linux__
  constexpr unsigned kBf16AndTiles = 1U << 22 | 1U << 24;  // in EDX of CPUID leaf 7
  constexpr int kRequestPermission = 0x1023;               // ARCH_REQ_XCOMP_PERM
  constexpr int kTileData = 18;                            // XFEATURE_XTILEDATA
  unsigned unused = 0;
  unsigned features = 0;
  __get_cpuid_count(7, 0, &unused, &unused, &unused, &features);
  return has_avx512_bf16() && (features & kBf16AndTiles) == kBf16AndTiles &&
         syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
#else
  return false;
#endif
}
#endif

}  // namespace
}  // namespace cpu

std::span<const Backend* const> cpu_backends() {
  using namespace cpu;
  static const CpuBackend kBaseline("baseline", baseline::kKernels, true);
#ifdef __x86_64__
  static const CpuBackend kAvx2("avx2", avx2::kKernels, has_avx2());
  static const CpuBackend kAvx512("avx512", avx512::kKernels, has_avx512());
  static const CpuBackend kAvx512Bf16("avx512-bf16", avx512_bf16::kKernels, has_avx512_bf16());
  static const CpuBackend kAmx("amx", amx::kKernels, enable_amx());
  static const std::array<const Backend*, 5> kAll = {&kAmx, &kAvx512Bf16, &kAvx512, &kAvx2, &kBaseline};
#else
  static const std::array<const Backend*, 1> kAll = {&kBaseline};
#endif
  return kAll;
}

}  // namespace moesaic
