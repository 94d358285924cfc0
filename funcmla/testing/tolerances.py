"""How far a result may lie from the oracle's."""

from collections.abc import Sequence

import torch
from torch import Tensor

# For values and scores of about unit size, as a `Case` makes them.
#
# A 16-bit result is rounded at up to four places: the projected query or key, the softmax weights,
# the latent output or value, and the output. Each errs by at most half an epsilon of a number that
# may be 2 or more, so the bound is 4 epsilons. In float32 and float64 those roundings are small
# beside the error of summing hundreds of products, and of a GPU's approximate exp2 and log2.
TOLERANCES = {
    torch.bfloat16: 4 * 2**-7,
    torch.float16: 4 * 2**-10,
    torch.float32: 2e-5,
    torch.float64: 1e-12,
}


def assert_equal_states(
    found: Sequence[Tensor], exact: Sequence[Tensor], dtype: torch.dtype | None = None
) -> None:
    """Every element of `out` is within tolerance × (1 + |exact|), and of `lse` within tolerance.

    NaN never passes, and an empty row must be `(0, -inf)`. The tolerance is that of `dtype`, or by
    default of `found`'s output.
    """
    tolerance = TOLERANCES[dtype or found[0].dtype]
    for name, mine, theirs in zip(("out", "lse"), found, exact, strict=True):
        torch.testing.assert_close(
            mine.detach().double(),
            theirs.detach().to(mine.device, torch.float64),
            atol=tolerance,
            rtol=tolerance if name == "out" else 0,
            msg=lambda text: f"{name} differs from the expected one. {text}",  # noqa: B023
        )
