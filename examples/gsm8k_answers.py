"""A model's greedy answers to a batch of problems, and its log-likelihoods of the references.

This takes the place of lm-eval's `HFLM`, which would prefill each prompt twice, and go on decoding
a batch's finished rows.
"""

import inspect
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from gsm8k_task import Problem
from jaxtyping import Float, Int
from torch import Tensor
from transformers import DynamicCache


class Encoded(NamedTuple):
    prompt: list[int]
    reference: list[int]
    stops: Sequence[str]

    @property
    def length(self) -> int:
        return len(self.prompt) + len(self.reference)


class Answer(NamedTuple):
    generation: str
    tokens: int  # generated, those that ended it included
    log_likelihood: float  # of the whole reference answer, in nats


def encode(tokenizer: Any, problem: Problem) -> Encoded:
    """The reference is tokenized after its prompt, as some tokenizers mark the start of a text."""
    prompt = tokenizer.encode(problem.prompt)
    reference = tokenizer.encode(problem.prompt + problem.reference)[len(prompt) :]
    if not prompt or not reference:
        raise ValueError("a problem has no tokens; check that the checkpoint has a tokenizer")
    return Encoded(prompt, reference, problem.stops)


class Sequences:
    """The padded rows that a model has read so far."""

    def __init__(self, model: Any, rows: int) -> None:
        self.model, self.cache = model, DynamicCache()
        self.mask = torch.empty(rows, 0, dtype=torch.long, device=model.device)
        renamed = "cache" in inspect.signature(model.forward).parameters
        self.cache_argument = {"cache" if renamed else "past_key_values": self.cache}

    def extend(
        self, ids: Int[Tensor, "rows new"], mask: Int[Tensor, "rows new"], keep: int
    ) -> Float[Tensor, "rows keep vocabulary"]:
        self.mask = torch.cat([self.mask, mask.to(self.mask)], 1)
        positions = (self.mask.cumsum(1) - 1).clamp(min=0)[:, -ids.shape[1] :]
        logits: Tensor = self.model(
            ids.to(self.mask),
            attention_mask=self.mask,
            position_ids=positions,
            logits_to_keep=keep,
            use_cache=True,
            **self.cache_argument,
        ).logits
        return logits

    def drop_columns(self, count: int) -> None:
        self.cache.crop(-count)
        self.mask = self.mask[:, :-count]

    def keep_rows(self, rows: list[int]) -> None:
        if len(rows) < len(self.mask):
            self.cache.batch_select_indices(torch.tensor(rows, device=self.mask.device))
            self.mask = self.mask[rows]


@torch.no_grad()
def answer(
    model: Any,
    tokenizer: Any,
    batch: Sequence[Encoded],
    max_new_tokens: int,
    on_step: Callable[[int, int], object],
) -> list[Answer]:
    """`on_step` hears how many tokens have been generated, and how many rows have finished."""
    sequences = Sequences(model, len(batch))
    log_likelihoods, tokens = _prefill(sequences, batch)
    ends = model.generation_config.eos_token_id
    ends = {tokenizer.eos_token_id, *(ends if isinstance(ends, list) else [ends])}
    generated: list[list[int]] = [[] for _ in batch]
    texts, active = [""] * len(batch), list(range(len(batch)))
    for step in range(1, max_new_tokens + 1):
        going = []
        for row, (index, token) in enumerate(zip(active, tokens.tolist(), strict=True)):
            generated[index].append(token)
            text = texts[index] = tokenizer.decode(generated[index], skip_special_tokens=True)
            for stop in batch[index].stops:
                texts[index] = texts[index].partition(stop)[0]
            if texts[index] == text and token not in ends and step < max_new_tokens:
                going.append(row)
        on_step(step, len(batch) - len(going))
        if not going:
            break
        sequences.keep_rows(going)
        active, new = [active[row] for row in going], tokens[going, None]
        tokens = sequences.extend(new, torch.ones_like(new), keep=1)[:, 0].argmax(1)
    return list(map(Answer, texts, map(len, generated), log_likelihoods))


def _prefill(
    sequences: Sequences, batch: Sequence[Encoded]
) -> tuple[list[float], Int[Tensor, " rows"]]:
    """The references' log-likelihoods and the first greedy tokens. Only the prompts stay cached.

    Prompts are padded on the left and references on the right, so that they meet in one column.
    """
    before, after = max(len(p.prompt) for p in batch), max(len(p.reference) for p in batch)
    ids, mask = torch.zeros(2, len(batch), before + after, dtype=torch.long)
    for row, (prompt, reference, _) in enumerate(batch):
        columns = slice(before - len(prompt), before + len(reference))
        ids[row, columns], mask[row, columns] = torch.tensor(prompt + reference), 1
    logits = sequences.extend(ids, mask, keep=after + 1)
    sequences.drop_columns(after)
    log_likelihoods = []
    for scores, (_, reference, _) in zip(logits, batch, strict=True):
        # In float32 the sum over the vocabulary errs by more than attention does.
        log_probabilities = scores[: len(reference)].double().log_softmax(1)
        log_likelihoods.append(float(log_probabilities[range(len(reference)), reference].sum()))
    return log_likelihoods, logits[:, 0].argmax(1)
