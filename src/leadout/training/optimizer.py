"""Adam, run for the layers' matrices in the eigenbasis of their gradients (SOAP, arXiv 2409.11321)."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from leadout.drafters.dspark_weights import CONFIDENCE, CONFIDENCE_BIAS, FC, HEAD, MARKOV_IN, MARKOV_OUT
from leadout.drafters.pointer import BIASES, GATE, KEYS, QUERY
from leadout.training.devices import fastest_dtype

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


# The largest change per step, relative to a tensor's size when training starts...
MATRIX_RATE = 0.04
HEAD_RATE = 0.03
GAIN_RATE = 0.01
# ...and absolute, for the tensors whose unit is the logit.
ABSOLUTE_RATES = {MARKOV_IN: 0.004, MARKOV_OUT: 0.004, CONFIDENCE: 0.003, CONFIDENCE_BIAS: 0.03}
ABSOLUTE_RATES |= {GATE: 0.003, BIASES: 0.03}

MOMENTUM = 0.9
LONGEST_TURNED_SIDE = 400
GRAM_EVERY = 3
GRAM_DECAY = 0.93
BASIS_EVERY = 24
_EARLY_STEPS = 16
_STEEPEST = 1.7
"""The most that a mean can be over the root of its square, at the matrices' decays."""


class Optimizer:
    def __init__(
        self, parameters: Mapping[str, Tensor], whitening: Whitening, memory: dict[str, Tensor]
    ) -> None:
        self.whitening = whitening
        self.memory = memory
        """All that the optimizer remembers, under `parameter:item`."""
        self._parameters = parameters

    @classmethod
    def begin(cls, parameters: Mapping[str, Tensor], whitening: Whitening, rate: float) -> Self:
        memory: dict[str, Tensor] = {}
        for name, parameter in parameters.items():
            items = {
                "rate": torch.tensor(rate * _base_rate(name, parameter.detach(), whitening)),
                "mean": torch.zeros_like(parameter),
                "square": torch.zeros_like(parameter),
            }
            for axis in _turned_axes(name, parameter):
                items[f"gram{axis}"] = torch.zeros(parameter.shape[axis], parameter.shape[axis])
                items[f"basis{axis}"] = torch.eye(parameter.shape[axis])
            memory |= {f"{name}:{item}": tensor for item, tensor in items.items()}
        return cls(parameters, whitening, memory)

    @classmethod
    def resume(
        cls, parameters: Mapping[str, Tensor], groups: Mapping[str, dict[str, Tensor]], device: torch.device
    ) -> Self:
        # The rates stay on the CPU, where reading one does not wait for the device.
        whitening, memory = (
            {name: tensor.to(device) if tensor.ndim else tensor for name, tensor in groups[group].items()}
            for group in ("whitening", "optimizer")
        )
        return cls(parameters, Whitening(**whitening), memory)

    def tensors(self) -> dict[str, dict[str, Tensor]]:
        return {"whitening": vars(self.whitening), "optimizer": self.memory}

    @torch.no_grad()
    def step(self, gradients: Mapping[str, Tensor], count: int, rate: float) -> None:
        """Take step number `count`, from 1, at this share of the full rate."""
        for name, parameter in self._parameters.items():
            # fc learns as if its inputs were whitened, at the cost of its own rows and not of the batch's.
            gradient = self.whitening.whiten(gradients[name]) if name == FC else gradients[name]
            self._follow_basis(name, gradient, count)
            # A rare token's row gets gradients seldom, and must not leap at each of them.
            decay, floor = (0.995, 1e-6) if name in (HEAD, MARKOV_IN, MARKOV_OUT) else (0.98, 1e-12)
            gradient = self._turn(name, gradient)
            mean = self.memory[f"{name}:mean"].lerp_(gradient, 1 - MOMENTUM)
            square = self.memory[f"{name}:square"].mul_(decay).addcmul_(gradient, gradient, value=1 - decay)
            spread = square.sqrt().add_(floor)
            update = self._turn(name, torch.div(mean, spread, out=spread), back=True)
            size = (
                rate * float(self.memory[f"{name}:rate"]) * (1 - decay**count) ** 0.5 / (1 - MOMENTUM**count)
            )
            parameter.sub_(self.whitening.pull_back(update) if name == FC else update, alpha=size)

    def _turn(self, name: str, matrix: Tensor, *, back: bool = False) -> Tensor:
        if not (axes := _turned_axes(name, matrix)):
            return matrix
        # In float32 these products would take a third of the step.
        matrix = matrix.to(fastest_dtype(matrix.device))
        for axis in axes:
            basis = self.memory[f"{name}:basis{axis}"].to(matrix.dtype)
            basis = basis.T if back else basis
            matrix = matrix @ basis if axis else basis.T @ matrix
        return matrix.float()

    def _follow_basis(self, name: str, gradient: Tensor, count: int) -> None:
        axes = _turned_axes(name, gradient)
        early = count <= _EARLY_STEPS
        if early or count % GRAM_EVERY == 0:
            for axis in axes:
                rows = gradient.T if axis else gradient
                self.memory[f"{name}:gram{axis}"].addmm_(rows, rows.T, beta=GRAM_DECAY)
        if axes and (count.bit_count() == 1 if early else count % BASIS_EVERY == 0):
            mean = self._turn(name, self.memory[f"{name}:mean"], back=True)
            for axis in axes:
                # CUDA's solver can fail on a matrix with many equal eigenvalues, as these have at first.
                gram = self.memory[f"{name}:gram{axis}"].cpu()
                gram = gram / (gram.trace() + 1e-30) + 1e-8 * torch.eye(len(gram))
                self.memory[f"{name}:basis{axis}"].copy_(torch.linalg.eigh(gram).eigenvectors)
            mean = self.memory[f"{name}:mean"].copy_(self._turn(name, mean))
            # The squares cannot be turned. One that is left near zero under a new mean gives a huge step.
            self.memory[f"{name}:square"].clamp_(min=(mean / _STEEPEST).square())


def _is_matrix(name: str, tensor: Tensor) -> bool:
    return name in (FC, KEYS, QUERY) or (name.startswith("layers.") and tensor.ndim == 2)


def _turned_axes(name: str, tensor: Tensor) -> list[int]:
    return [axis for axis in (0, 1) if _is_matrix(name, tensor) and tensor.shape[axis] <= LONGEST_TURNED_SIDE]


def _base_rate(name: str, parameter: Tensor, whitening: Whitening) -> float:
    if name in ABSOLUTE_RATES:
        return ABSOLUTE_RATES[name]
    if name == FC:
        parameter = whitening.push_forward(parameter)
    relative = MATRIX_RATE if _is_matrix(name, parameter) else HEAD_RATE if name == HEAD else GAIN_RATE
    return relative * float(parameter.square().mean().sqrt())
