// moesaic._native: each C++ operator as a function of (inputs followed by outputs, back end).
#include <nanobind/stl/string_view.h>

#include "arguments.h"

namespace moesaic::binding {
namespace {

constexpr std::size_t kTrainingOptions = 3;

void read(Arguments& in, RouterLogitsArgs& args) {
  in.read("x", args.x);
  in.read("router", args.router);
  in.read("router_bias", args.router_bias);
  in.read("out", args.out);
}

void read(Arguments& in, RouteArgs& args) {
  in.read("logits", args.logits);
  in.read(args.options);
  in.read("weights", args.weights);
  in.read("ids", args.ids);
}

void read(Arguments& in, ExpertsArgs& args) {
  in.read("x", args.x);
  in.read("weights", args.weights);
  in.read("ids", args.ids);
  in.read(args.experts);
  in.skip(kTrainingOptions);
  in.read("out", args.out);
}

void read(Arguments& in, MoeArgs& args) {
  in.read("x", args.x);
  in.read("logits", args.logits);
  in.read("router", args.router);
  in.read("router_bias", args.router_bias);
  in.read(args.routing);
  in.read(args.experts);
  in.skip(kTrainingOptions);
  in.read("out", args.out);
}

void read(Arguments& in, PermuteArgs& args) {
  in.read_opaque("x", args.x);
  in.read("ids", args.ids);
  in.read("num_experts", args.experts);
  in.read("weights", args.weights);
  in.read_opaque("scales", args.scales);
  in.read("pad_to", args.pad_to);
  in.read(args.id_options);
  in.read_opaque("rows", args.rows);
  in.read("row_weights", args.row_weights);
  in.read_opaque("row_scales", args.row_scales);
  in.read("row_map", args.row_map);
  in.read("counts", args.counts);
  in.read("offsets", args.offsets);
}

void read(Arguments& in, UnpermuteArgs& args) {
  in.read("rows", args.rows);
  in.read("row_map", args.row_map);
  in.read("weights", args.weights);
  in.read("identity", args.identity);
  in.read("out", args.out);
}

void read(Arguments& in, GroupedGemmArgs& args) {
  in.read("a", args.a);
  in.read("b", args.b);
  in.read("counts", args.counts);
  in.read("offs", args.offs);
  in.read("bias", args.bias);
  in.read("out", args.out);
}

void read(Arguments& in, ActivateArgs& args) {
  in.read("p", args.p);
  in.read(args.activation);
  in.read("interleaved", args.interleaved);
  in.read("out", args.out);
}

void read_training(Arguments& in, ExpertsArgs& args) {
  read(in, args);
  in.read("preactivations", args.preactivations);
}

void read(Arguments& in, ExpertsBackwardArgs& args) {
  in.read("x", args.x);
  in.read("weights", args.weights);
  in.read("ids", args.ids);
  in.read(args.experts);
  in.read("preactivations", args.preactivations);
  in.read("d_out", args.d_out);
  in.skip(1);
  in.read("d_x", args.d_x);
  in.read("d_weights", args.d_weights);
  in.read("d_w1", args.d_w1);
  in.read("d_w2", args.d_w2);
  in.read("d_b1", args.d_b1);
  in.read("d_b2", args.d_b2);
}

void read_accumulating(Arguments& in, ExpertsBackwardArgs& args) {
  in.read("grad_buffers", args.d_w1);
  in.read("grad_buffers", args.d_w2);
  args.accumulate = true;
  read(in, args);
}

void read(Arguments& in, RouteBackwardArgs& args) {
  in.read("logits", args.logits);
  in.read(args.options);
  in.read("ids", args.ids);
  in.read("d_weights", args.d_weights);
  in.read("d_logits", args.d_logits);
}

void read(Arguments& in, UnpermuteBackwardArgs& args) {
  in.read("rows", args.rows);
  in.read("row_map", args.row_map);
  in.read("identity", args.identity);
  in.read("d_out", args.d_out);
  in.read("d_weights", args.d_weights);
}

void read(Arguments& in, GroupedGemmBackwardArgs& args) {
  in.read("a", args.a);
  in.read("b", args.b);
  in.read("counts", args.counts);
  in.read("offs", args.offs);
  in.skip(1);
  in.read("d_out", args.d_out);
  in.skip(1);
  in.read("d_a", args.d_a);
  in.read("d_b", args.d_b);
  in.read("d_bias", args.d_bias);
}

void read(Arguments& in, ActivateBackwardArgs& args) {
  in.read("p", args.p);
  in.read(args.activation);
  in.read("interleaved", args.interleaved);
  in.read("d_out", args.d_out);
  in.read("d_p", args.d_p);
}

void read(Arguments& in, DispatchLayoutArgs& args) {
  in.read("ids", args.ids);
  in.read("placement", args.placement);
  in.read("ranks", args.ranks);
  in.read("capacity", args.capacity);
  in.read("row_map", args.row_map);
  in.read("counts", args.counts);
}

void read(Arguments& in, PackRowsArgs& args) {
  in.read_opaque("x", args.x);
  in.read_opaque("scales", args.scales);
  in.read("ids", args.ids);
  in.read("weights", args.weights);
  in.read("placement", args.placement);
  in.read("row_map", args.row_map);
  in.read("capacity", args.capacity);
  in.skip(2);
  in.read("out", args.out);
}

template <class Args>
void bind(nb::module_& module, const char* name, void (*op)(const Args&, const Context&),
          void (*read_args)(Arguments&, std::type_identity_t<Args>&) = read) {
  module.def(name, [name, op, read_args](const nb::tuple& values, std::string_view backend) {
    Arguments in(name, values);
    Args args;
    read_args(in, args);

    Allocation workspace(nullptr, nullptr);
    const auto allocate_workspace = [&](std::size_t bytes) {
      const nb::gil_scoped_acquire locked;
      workspace = allocate(in.device(), bytes);
      return workspace->dl_tensor.data;
    };
    const Context context = {.stream = current_stream(in.device()), .backend = backend, .allocate = allocate_workspace};
    // A launch is over sooner than another thread would hand the lock back.
    std::optional<nb::gil_scoped_release> unlocked;
    if (in.device().type == DeviceType::kCpu) unlocked.emplace();
    op(args, context);
  });
}

nb::list list_backends(int cuda_device) {
  nb::list list;
  for (const BackendInfo& backend : backends(cuda_device)) {
    list.append(nb::make_tuple(backend.name, backend.device == DeviceType::kCuda ? "cuda" : "cpu", backend.runs_here));
  }
  return list;
}

nb::tuple named_activation(std::string_view name) {
  const Activation a = Activation::named(name);
  return nb::make_tuple(kFunctionNames.at(static_cast<std::size_t>(a.function)), a.gated, a.alpha, a.gate_beta,
                        a.gate_limit, a.post_limit, a.up_limit, a.up_beta, a.up_offset);
}

void define(nb::module_& module) {
  import_torch();
  bind(module, "router_logits", router_logits);
  bind(module, "route", route);
  bind(module, "experts", experts);
  bind(module, "moe", moe);
  bind(module, "permute", permute);
  bind(module, "unpermute", unpermute);
  bind(module, "grouped_gemm", grouped_gemm);
  bind(module, "activate", activate);
  bind(module, "experts_training", experts, read_training);
  bind(module, "experts_backward", experts_backward);
  bind(module, "experts_backward_accumulate", experts_backward, read_accumulating);
  bind(module, "route_backward", route_backward);
  bind(module, "unpermute_backward", unpermute_backward);
  bind(module, "grouped_gemm_backward", grouped_gemm_backward);
  bind(module, "activate_backward", activate_backward);
  bind(module, "dispatch_layout", dispatch_layout);
  bind(module, "pack_rows", pack_rows);
  module.def("backends", list_backends);
  module.def("named_activation", named_activation);
  module.def("needs_dispatcher", needs_dispatcher);
  module.def("any_requires_grad", any_requires_grad);
}

}  // namespace
}  // namespace moesaic::binding

NB_MODULE(_native, module) { moesaic::binding::define(module); }
