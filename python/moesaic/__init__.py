"""Mixture-of-experts kernels for PyTorch, on CPU and CUDA."""

from moesaic._dispatch import Backend, backends, use_backend
from moesaic.activation import Activation
from moesaic.operators import Permuted, activate, experts, grouped_gemm, moe, permute, route, unpermute

__all__ = [
    "Activation",
    "Backend",
    "Permuted",
    "activate",
    "backends",
    "experts",
    "grouped_gemm",
    "moe",
    "permute",
    "route",
    "unpermute",
    "use_backend",
]
