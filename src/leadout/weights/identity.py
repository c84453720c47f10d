"""What captures, shards and bundles record about the model that they belong to."""

from pydantic import BaseModel, ConfigDict


class Fit(BaseModel):
    """What must match for a drafter to serve a model. Quantizations and fine-tunes share it."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    family: str
    layers: int
    hidden: int
    vocab: int
    tokenizer_sha256: str

    def differences(self, other: "Fit") -> list[str]:
        """One phrase for each field that differs, with this fit's value first."""
        return [
            f"{name} {value}, not {getattr(other, name)}"
            for name, value in self
            if value != getattr(other, name)
        ]


class TargetIdentity(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    source: str
    """The hub id or absolute path that the model was loaded from."""
    weights_sha256: str
    """Provenance only: it is never required to match."""
    fit: Fit
