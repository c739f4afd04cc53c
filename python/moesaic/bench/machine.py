"""What the device can do at best, measured with PyTorch's own kernels when first needed."""

import functools
import os
import platform

import torch
from torch.nn import functional

from moesaic.bench.timing import Function, time_eager, time_graph

# One launch and one trip to memory, which no GPU kernel avoids.
GPU_LATENCY_US = 1.7


class Machine:
    """Rates are per microsecond. Each is the best seen, so that floors err on the low side."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.is_gpu = device.type == "cuda"
        # Data of this size outlasts any cache.
        self.cold_bytes = min(2_400_000_000 if self.is_gpu else 1_000_000_000, self.memory() // 8)
        self._flop_rates: dict[torch.dtype, float] = {}

    def name(self) -> str:
        if self.is_gpu:
            return torch.cuda.get_device_name(self.device)
        return f"{platform.machine()} CPU, {torch.get_num_threads()} threads"

    def memory(self) -> int:
        if self.is_gpu:
            return int(torch.cuda.get_device_properties(self.device).total_memory)
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")

    def require_memory(self, needed: float, what: str) -> None:
        if needed > self.memory():
            raise ValueError(
                f"{what} needs about {needed / 1e9:,.1f} GB, and {self.device} has {self.memory() / 1e9:,.1f} GB. "
                "Lower --tokens, or take a share of the layer with --experts or --intermediate"
            )

    def floor(self, read_bytes: float, flops: float = 0, dtype: torch.dtype = torch.bfloat16) -> float:
        """The least time in which to read these bytes and to do this arithmetic."""
        arithmetic = flops / self.flop_rate(dtype) if flops else 0
        return max(read_bytes / self.read_rate + GPU_LATENCY_US * self.is_gpu, arithmetic)

    def copy_floor(self, moved_bytes: float) -> float:
        """The time of a plain copy that reads and writes this many bytes in all."""
        return moved_bytes / self.copy_rate + GPU_LATENCY_US * self.is_gpu

    @functools.cached_property
    def read_rate(self) -> float:
        data = torch.ones(self.cold_bytes // 2**15, 2**13, device=self.device)
        readers: tuple[Function, ...] = (
            data.sum,
            lambda: data.sum(1),
            lambda: data @ data[0],
            lambda: torch.dot(*data.view(2, -1)),
        )
        return data.nbytes / min(map(self._best_time, readers))

    @functools.cached_property
    def copy_rate(self) -> float:
        data = torch.ones(2, self.cold_bytes // 2**15 * 2**12, device=self.device)
        # Eagerly, because in a CUDA graph a copy goes to the copy engine, which is slower than a kernel.
        copies = [data.unbind()] * (8 if self.is_gpu else 1)
        return data.nbytes / time_eager(torch.Tensor.copy_, copies, self.device, patience=0.15).best

    def flop_rate(self, dtype: torch.dtype) -> float:
        """The best rate at which values of `dtype` can be multiplied, in that type or in a wider one."""
        if dtype == torch.float8_e4m3fn and not (self.is_gpu and torch.cuda.get_device_capability() >= (8, 9)):
            dtype = torch.bfloat16
        if dtype not in self._flop_rates:
            self._flop_rates[dtype] = self._gpu_flop_rate(dtype) if self.is_gpu else self._cpu_flop_rate(dtype)
        return self._flop_rates[dtype]

    def ceilings(self) -> list[str]:
        """Those that have been measured, in words."""
        rates = {"read": vars(self).get("read_rate"), "copy": vars(self).get("copy_rate")}
        return [f"{name} {rate / 1e3:,.0f} GB/s" for name, rate in rates.items() if rate] + [
            f"{str(dtype).removeprefix('torch.')} {rate / 1e6:.4g} TFLOP/s" for dtype, rate in self._flop_rates.items()
        ]

    def _gpu_flop_rate(self, dtype: torch.dtype) -> float:
        # Short products, which end before the power limit lowers the clock.
        return max(self._product_rate(dtype, *sizes) for sizes in ((4096, 4096, 4096), (4096, 8192, 4096)))

    def _cpu_flop_rate(self, dtype: torch.dtype) -> float:
        # Without 16-bit instructions PyTorch is very slow, so sizes grow only while a product is quick.
        best = 0.0
        for computed_as in {dtype, torch.float32}:
            for size in (256, 512, 1024, 2048, 4096):
                rate = self._product_rate(computed_as, size, size, size)
                best = max(best, rate)
                if 2 * size**3 / rate > 15_000:
                    break
        return best

    def _product_rate(self, dtype: torch.dtype, rows: int, columns: int, depth: int) -> float:
        a, b = (torch.randn(count, depth, device=self.device).to(dtype) for count in (rows, columns))
        if dtype == torch.float8_e4m3fn:
            one = torch.ones((), device=self.device)
            time = self._best_time(lambda: torch._scaled_mm(a, b.T, one, one, out_dtype=torch.bfloat16))
        else:
            time = self._best_time(lambda: functional.linear(a, b))
        return 2 * rows * columns * depth / time

    def _best_time(self, function: Function) -> float:
        if self.is_gpu:
            return time_graph(function, [(), ()]).best
        return time_eager(function, [()], self.device, patience=0.15).best
