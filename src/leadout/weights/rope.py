"""Rotary position embeddings. Every supported scaling comes down to frequencies and a gain."""

import math
from typing import Annotated, Literal, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import AliasChoices, Field, model_validator

from leadout.weights.settings import Base, Positive, Settings, Share, Size

MAX_HEAD_DIM = 1024


class Rope(Settings):
    """The keys of `rope_parameters`, or of the older `rope_scaling`."""

    rope_type: Literal["default", "linear", "dynamic", "llama3", "yarn", "proportional", "longrope", "su"] = (
        Field(default="default", validation_alias=AliasChoices("rope_type", "type"))
    )
    rope_theta: Base | None = None
    partial_rotary_factor: Share | None = None
    full_attention: None = None
    """Only present when each type of layer has its own parameters, which few families may."""
    factor: Positive = 1.0
    original_max_position_embeddings: Size | None = None
    low_freq_factor: Positive = 1.0
    high_freq_factor: Positive = 4.0
    beta_fast: Positive | None = None
    beta_slow: Positive | None = None
    truncate: bool = True
    attention_factor: Positive | None = None
    mscale: Annotated[float, Field(ge=0)] | None = None
    mscale_all_dim: Annotated[float, Field(ge=0)] | None = None
    short_factor: tuple[Positive, ...] = ()
    long_factor: tuple[Positive, ...] = ()
    llama_4_scaling_beta: Annotated[float, Field(ge=0, allow_inf_nan=False)] = 0.0

    @model_validator(mode="after")
    def _check(self) -> Self:
        if (
            self.rope_type in ("linear", "dynamic", "llama3", "yarn")
            and "factor" not in self.model_fields_set
        ):
            raise ValueError(f"{self.rope_type} scaling needs a factor")
        if self.high_freq_factor <= self.low_freq_factor:
            raise ValueError("high_freq_factor must exceed low_freq_factor")
        return self

    @property
    def is_long(self) -> bool:
        return self.rope_type in ("longrope", "su")

    def short_context(self, context: int) -> int:
        """The longest text that takes other frequencies than one which fills the context, or 0."""
        trained = self.original_max_position_embeddings or context
        return trained if self.is_long and trained < context else 0

    def frequencies(self, head_dim: int, share: float, base: float, context: int) -> tuple[float, ...]:
        """Radians per position. `share` of a head turns. It, `base` and `context` yield to its own keys."""
        share, base = self.partial_rotary_factor or share, self.rope_theta or base
        trained = self.original_max_position_embeddings or context
        turning = int(share * head_dim) // 2
        if head_dim > MAX_HEAD_DIM:
            raise ValueError(f"the head size must be at most {MAX_HEAD_DIM}, not {head_dim}")
        if self.rope_type != "proportional":
            head_dim = 2 * turning
        plain = base ** -(np.arange(0, head_dim, 2) / head_dim)
        slowed: NDArray[np.float64] | float
        match self.rope_type:
            case "default" | "dynamic":  # Dynamic scaling starts only past the context.
                slowed = 0.0
            case "linear":
                slowed = 1.0
            case "proportional":
                plain[turning:], slowed = 0, 1.0
            case "longrope" | "su":
                divisors = self.long_factor if context > trained else self.short_factor
                if len(divisors) != turning:
                    raise ValueError(f"longrope needs {turning} factors")
                return tuple((plain / divisors).tolist())
            case "llama3":
                turns = plain * trained / math.tau
                slowed = np.interp(turns, [self.low_freq_factor, self.high_freq_factor], [1, 0])
            case "yarn":
                slowed = self._yarn_ramp(head_dim, base, trained)
        return tuple((plain * (1 - slowed + slowed / self.factor)).tolist())

    def gain(self, context: int) -> float:
        if self.is_long:
            trained = max(2, self.original_max_position_embeddings or context)
            factor = self.factor if "factor" in self.model_fields_set else context / trained
            return self.attention_factor or math.sqrt(1 + math.log(max(factor, 1), trained))
        if self.rope_type != "yarn":
            return 1.0
        stretch = 0.1 * math.log(max(self.factor, 1))
        if self.attention_factor:
            return self.attention_factor
        if self.mscale and self.mscale_all_dim:
            return (1 + stretch * self.mscale) / (1 + stretch * self.mscale_all_dim)
        return 1 + stretch

    def _yarn_ramp(self, head_dim: int, base: float, trained: int) -> NDArray[np.float64]:
        """From 0 at the pair that turns beta_fast times in the trained context, to 1 at beta_slow's."""
        first, last = (
            head_dim / 2 * math.log(trained / (turns * math.tau), base)
            for turns in (self.beta_fast or 32, self.beta_slow or 1)
        )
        if self.truncate:
            first, last = math.floor(first), math.ceil(last)
        first, last = max(first, 0), min(last, head_dim - 1)
        return np.clip((np.arange(head_dim // 2, dtype=np.float64) - first) / (last - first or 1e-3), 0, 1)
