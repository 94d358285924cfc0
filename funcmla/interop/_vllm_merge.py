"""vLLM's merge of two partial results."""

import torch
from jaxtyping import Float
from torch import Tensor

from funcmla.compiler.functions import merge
from funcmla.core import checks
from funcmla.core.state import State, rows_of, wide
from funcmla.core.torch_modes import refuse_gradient
from funcmla.interop._arguments import check_shape


def merge_attn_states(
    output: Float[Tensor, "tokens heads value"],
    prefix_output: Float[Tensor, "tokens heads value"],
    prefix_lse: Float[Tensor, "heads tokens"],
    suffix_output: Float[Tensor, "tokens heads value"],
    suffix_lse: Float[Tensor, "heads tokens"],
    output_lse: Float[Tensor, "heads tokens"] | None = None,
    prefill_tokens_with_context: int | None = None,
    output_scale: Float[Tensor, "..."] | None = None,
) -> None:
    """Writes the merged state to `output` and `output_lse`, either of which may be an input.

    An LSE of +inf or -inf means empty, whatever the output beside it holds; two empty rows give
    `(0, -inf)`. Tokens from `prefill_tokens_with_context` on take the suffix as it is. With
    `output_scale`, `output` is float8 and receives the result divided by it, saturating.
    """
    _check_output(output, output_scale)
    prefix = _checked_state("prefix", prefix_output, prefix_lse, output)
    suffix = _checked_state("suffix", suffix_output, suffix_lse, output)
    checks.alike("suffix_output", suffix_output, "prefix_output", prefix_output)
    if output_scale is None:
        checks.alike("output", output, "prefix_output", prefix_output)
    else:
        message = "an input requires a gradient, which a float8 output cannot keep; detach it"
        refuse_gradient(message, *prefix, *suffix, output_scale)
    if output_lse is not None:
        _check_lse("output_lse", output_lse, output)
    count = len(output)
    if prefill_tokens_with_context is not None:
        given = checks.integer("prefill_tokens_with_context", prefill_tokens_with_context)
        count = min(count, given)

    def store(tokens: slice, state: State) -> None:
        if output_scale is None:
            output[tokens] = state.out
        else:
            largest = torch.finfo(output.dtype).max
            output[tokens] = (state.out.float() / output_scale.reshape(())).clamp(-largest, largest)
        if output_lse is not None:
            output_lse[:, tokens] = state.lse.T

    both, alone = slice(count), slice(count, None)
    if count:
        out, lse = rows_of(prefix, both)
        # One wide state keeps the merge wide, so that a float8 result is rounded only once.
        first = State(out if output_scale is None else out.to(wide(out.dtype)), lse)
        store(both, merge(first, rows_of(suffix, both)))
    if count < len(output):
        store(alone, rows_of(suffix, alone))


def _check_output(output: Tensor, output_scale: Tensor | None) -> None:
    float8 = checks.instance("output", output, Tensor).dtype in checks.FLOAT8_DTYPES
    if float8 != (output_scale is not None):
        raise TypeError(
            f"output has dtype {output.dtype}; give output_scale if and only if it is "
            f"{' or '.join(map(str, checks.FLOAT8_DTYPES))}"
        )
    dtypes = checks.COMPUTE_DTYPES + checks.FLOAT8_DTYPES
    checks.tensor("output", output, ("tokens", "heads", "value"), dtypes)
    if output_scale is not None:
        if checks.instance("output_scale", output_scale, Tensor).numel() != 1:
            raise ValueError(
                f"output_scale must have one element, got shape {list(output_scale.shape)}"
            )
        checks.same_device("output_scale", output_scale, "output", output)


def _check_lse(name: str, lse: Tensor, output: Tensor) -> None:
    checks.same_device(name, checks.tensor(name, lse, ("heads", "tokens")), "output", output)
    check_shape(name, lse, (output.shape[1], output.shape[0]))


def _checked_state(side: str, out: Tensor, lse: Tensor, output: Tensor) -> State:
    name = f"{side}_output"
    checks.tensor(name, out, ("tokens", "heads", "value"))
    checks.same_device(name, out, "output", output)
    check_shape(name, out, output.shape)
    _check_lse(f"{side}_lse", lse, output)
    return State(out, lse.T.to(wide(out.dtype)))
