// moesaic._native: each C++ operator as a function of (inputs followed by outputs, back end).
#include <nanobind/stl/string_view.h>

#include "arguments.h"

namespace moesaic::binding {
namespace {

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
  in.read("out", args.out);
}

void read(Arguments& in, MoeArgs& args) {
  in.read("x", args.x);
  in.read("logits", args.logits);
  in.read("router", args.router);
  in.read("router_bias", args.router_bias);
  in.read(args.routing);
  in.read(args.experts);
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
  if (!args.x) args.rows = {};
  if (!args.weights) args.row_weights = {};
  if (!args.scales) args.row_scales = {};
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

template <class Args>
void bind(nb::module_& module, const char* name, void (*op)(const Args&, const Context&)) {
  module.def(name, [name, op](const nb::tuple& values, std::string_view backend) {
    Arguments in(name, values);
    Args args;
    read(in, args);

    Context context = {.stream = current_stream(in.device()), .backend = backend};
    context.workspace_bytes = workspace_size(args, context);
    Allocation workspace(nullptr, nullptr);
    if (context.workspace_bytes > 0) {
      workspace = allocate(in.device(), context.workspace_bytes);
      context.workspace = workspace->dl_tensor.data;
    }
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
  bind(module, "route", route);
  bind(module, "experts", experts);
  bind(module, "moe", moe);
  bind(module, "permute", permute);
  bind(module, "unpermute", unpermute);
  bind(module, "grouped_gemm", grouped_gemm);
  bind(module, "activate", activate);
  module.def("backends", list_backends);
  module.def("named_activation", named_activation);
  module.def("needs_dispatcher", needs_dispatcher);
}

}  // namespace
}  // namespace moesaic::binding

NB_MODULE(_native, module) { moesaic::binding::define(module); }
