"""The up-projections from the latent to each head's key and value."""

from dataclasses import dataclass

from jaxtyping import Float
from torch import Tensor

from funcmla.core import checks
from funcmla.core.pytree import describe, node


@node("uk", "uv", checked=True)
@dataclass(frozen=True, eq=False, repr=False)
class Weights:
    """Head h's key is `(uk[h] @ latent, rope key)` and its value is `uv[h] @ latent`."""

    uk: Float[Tensor, "heads nope latent"]
    uv: Float[Tensor, "heads value latent"]

    def __post_init__(self) -> None:
        checks.tensor("uk", self.uk, ("heads", "nope", "latent"))
        checks.tensor("uv", self.uv, ("heads", "value", "latent"))
        checks.alike("uv", self.uv, "uk", self.uk)
        checks.integer("the value width, uv.shape[1],", self.uv.shape[1], 1)
        if self.uk.shape[::2] != self.uv.shape[::2]:
            raise ValueError(
                f"uk has shape {list(self.uk.shape)} and uv {list(self.uv.shape)}; they must "
                "agree in heads and latent, the first and last axes"
            )

    @classmethod
    def from_kv_b(
        cls, weight: Float[Tensor, "heads*(nope+value) latent"], heads: int, nope_dim: int
    ) -> "Weights":
        """Views of a checkpoint's `kv_b_proj.weight`. Nothing is copied."""
        checks.tensor("weight", weight, ("heads * (nope + value)", "latent"))
        heads, nope_dim = checks.integer("heads", heads, 1), checks.integer("nope_dim", nope_dim)
        if len(weight) % heads or len(weight) // heads <= nope_dim:
            raise ValueError(
                f"weight has {len(weight)} rows, which is not heads * (nope_dim + value) for "
                f"heads={heads}, nope_dim={nope_dim} and any positive value width"
            )
        per_head = weight.unflatten(0, (heads, -1))
        return cls(per_head[:, :nope_dim], per_head[:, nope_dim:])

    def __repr__(self) -> str:
        return f"Weights(uk={describe(self.uk)}, uv={describe(self.uv)})"
