"""A cheap change of basis under which the target's hidden states have no dominant directions."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

DIRECTIONS = 128


@dataclass(frozen=True)
class Whitening:
    """Scales each channel, then shrinks the strongest directions to the level of the next."""

    scales: Tensor
    directions: Tensor
    """[channels, count], orthonormal."""
    shrinkage: Tensor

    @classmethod
    def fit(cls, rows: Tensor, generator: torch.Generator) -> Self:
        # The first position of a sequence is thousands of times larger than the others in some channels.
        norms = rows.norm(dim=1)
        rows = rows[norms <= 3 * norms.median()]
        scales = (rows.square().mean(0) + 1e-12).rsqrt()
        rows = rows * scales
        directions, strengths = principal_directions(rows, DIRECTIONS, generator)
        kept = 1 / strengths.clamp(min=1)
        kept = (kept / kept[-1]).clamp(max=1)
        size = (rows - (rows @ directions * (1 - kept)) @ directions.T).square().mean().sqrt()
        return cls(scales / size.clamp(min=1e-6), directions, 1 - kept)

    def whiten(self, rows: Tensor) -> Tensor:
        return self._shrink(rows * self.scales)

    def pull_back(self, matrix: Tensor) -> Tensor:
        """The matrix that does to raw rows what `matrix` does to whitened ones."""
        return self._shrink(matrix) * self.scales

    def push_forward(self, matrix: Tensor) -> Tensor:
        """The inverse of `pull_back`."""
        matrix = matrix / self.scales
        growth = self.shrinkage / (1 - self.shrinkage)
        return matrix.addmm(matrix @ self.directions * growth, self.directions.T)

    def _shrink(self, rows: Tensor) -> Tensor:
        return rows.addmm(rows @ self.directions * self.shrinkage, self.directions.T, alpha=-1)


def principal_directions(rows: Tensor, count: int, generator: torch.Generator) -> tuple[Tensor, Tensor]:
    """At most `count` orthonormal columns, strongest first, and the root mean square of `rows` along each."""
    basis = torch.randn(rows.shape[1], min(count, *rows.shape), generator=generator)
    for _ in range(2):
        basis = torch.linalg.qr(rows.T @ (rows @ basis)).Q
    reduced = (rows @ basis).double()
    energies, turn = torch.linalg.eigh(reduced.T @ reduced / len(rows))
    return basis @ turn.flip(1).float(), energies.flip(0).clamp(min=0).sqrt().float()
