"""Mixture-of-experts kernels for PyTorch, on CPU and CUDA."""

from moesaic._dispatch import Backend, backends, use_backend
from moesaic.activation import Activation
from moesaic.checkpoint import ExpertWeights, load_experts
from moesaic.module import MoE, RoutingStats
from moesaic.operators import Permuted, activate, experts, grouped_gemm, moe, permute, route, router_logits, unpermute
from moesaic.parallel import ExpertParallel
from moesaic.patching import PatchReport, patch, unpatch
from moesaic.quantized import QuantizedWeight
from moesaic.quantizer import quantize

__all__ = [
    "Activation",
    "Backend",
    "ExpertParallel",
    "ExpertWeights",
    "MoE",
    "PatchReport",
    "Permuted",
    "QuantizedWeight",
    "RoutingStats",
    "activate",
    "backends",
    "experts",
    "grouped_gemm",
    "load_experts",
    "moe",
    "patch",
    "permute",
    "quantize",
    "route",
    "router_logits",
    "unpatch",
    "unpermute",
    "use_backend",
]
