"""Which rank holds each expert."""

import zlib
from collections.abc import Sequence

import torch
from torch import Tensor


class Placement:
    """By default each rank has one run of experts, and the first ranks have one more if they do not divide."""

    def __init__(self, experts: int, ranks: int, owners: Sequence[int] | None = None) -> None:
        self._in_runs = owners is None
        each, extra = divmod(experts, ranks)
        self._experts: list[list[int]] = [[] for _ in range(ranks)]
        table = []
        for expert, rank in enumerate(owners or (r for r in range(ranks) for _ in range(each + (r < extra)))):
            table.append((rank, len(self._experts[rank])))
            self._experts[rank].append(expert)
        self._table = torch.tensor(table, dtype=torch.int32, device="cpu")
        self._copies = {self._table.device: self._table}
        self.description = f"{experts} experts placed as {zlib.crc32(self._table.numpy().tobytes()):08x}"

    def experts_of(self, rank: int) -> Sequence[int]:
        first = sum(map(len, self._experts[:rank]))
        return range(first, first + len(self._experts[rank])) if self._in_runs else tuple(self._experts[rank])

    def on(self, device: torch.device) -> Tensor:
        """int32 [E, 2]: each expert's rank, and its index there."""
        if device not in self._copies:
            self._copies[device] = self._table.to(device)
        return self._copies[device]
