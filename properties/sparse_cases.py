"""Cases for sparse attention and for the indexer, each with an oracle, and where they run."""

import math
from dataclasses import dataclass, replace
from functools import cached_property

import pytest
import torch
from hypothesis import settings
from hypothesis import strategies as st

import funcmla as fm
from funcmla.testing import Case, Widths, assert_equal_states, simulate_ranks
from properties.settings import F32, F64, SETTINGS, Setting
from properties.storage import E4M3, converted, rounded, uneven

WHOLE = fm.Shard()
_IN_PYTORCH, _INTERPRETED = Setting("torch", "cpu", F64), Setting("triton", "cpu", F32)


def _in_settings(usual, model=None):
    """The CPU's settings, thorough unless `usual`, and the GPU's, of one model if it is named."""
    params = []
    for param in SETTINGS:
        (setting,) = param.values
        slow = setting.device == "cpu" and setting not in usual
        if setting.device == "cpu" or model in (None, setting.model):
            marks = [*param.marks, *[pytest.mark.thorough] * slow]
            params.append(pytest.param(setting, id=param.id, marks=marks))
    return pytest.mark.parametrize("setting", params)


at_all_widths = _in_settings([_IN_PYTORCH, _INTERPRETED])
# A GPU compiles a kernel for each storage as well, so there they are tried at DeepSeek's widths.
at_real_widths = _in_settings([_IN_PYTORCH, _INTERPRETED], "deepseek")
# For a law that makes many calls, which are slow in the interpreter.
seldom_interpreted = _in_settings([_IN_PYTORCH], "deepseek")
fewer = settings(max_examples=settings().max_examples // 2)

# Small widths that can be packed, each with its block.
_PACKABLE = {Widths(32, 16, 8, 8): 16, Widths(24, 6, 5, 3): 8, Widths(36, 0, 7, 9): 12}


def list_lengths(setting):
    """Values of k. Few are a multiple of any tile."""
    if setting.device == "cuda":
        return st.sampled_from([2051, 2048, 1, 7, 64, 129, 700])
    return st.sampled_from([37, 1, 2, 7, 64, 131])


def _cases(setting, storages, **options):
    """Draws of a case and a storage, from among "plain", "float8", "row" and "page"."""
    if on_gpu := setting.device == "cuda":
        options = {"of_heads": [16, 1, 20, 64, 128], "max_context": 3000} | options
    options = {"max_requests": 3, "max_query_len": 70 if on_gpu else 6} | options

    def of(name):
        quantised = setting._replace(page_sizes=setting.page_sizes and (64,))
        if name == "plain":
            return st.tuples(setting.cases(**options), st.none())
        if name == "float8":
            return st.tuples(quantised.cases(**options), st.sampled_from([0.03, 0.5]))
        cases = quantised.cases(of_widths=[*_PACKABLE], **options)
        return st.builds(packed, cases, st.just(name), st.just(True) if on_gpu else st.booleans())

    def packed(case, scales, power_of_two):
        return case, fm.BlockScaled(_PACKABLE.get(case.widths, 128), scales, power_of_two)

    return st.sampled_from(storages).flatmap(of)


@dataclass(frozen=True)
class Stored:
    """A case in some storage. Requests share no pages, so that each row can be spoilt alone."""

    setting: Setting
    case: Case
    storage: object = None

    @cached_property
    def values(self):
        values = self.case.values(self.setting.dtype, self.setting.device)
        rows = [uneven(x, self.case.widths.latent, self.storage) for x in values.sequences]
        return values._replace(sequences=rows)

    def having(self, **parts):
        """The same case, with `values` or `lists` that are given and not drawn."""
        other = replace(self)
        vars(other).update(parts)
        return other

    @property
    def held(self):
        """Each request's rows, as the cache holds them."""
        return [rounded(x, self.case.widths.latent, self.storage) for x in self.values.sequences]

    def inputs(self, shard=WHOLE, on_device=False, values=None):
        found = self.case.inputs(shard=shard, on_device=on_device, values=values or self.values)
        return found._replace(cache=converted(found.cache, self.storage))

    def expected(self, **options):
        return self.case.expected(self.values._replace(sequences=self.held), **options)

    def on_ranks(self, build, shard, on_device=False):
        """The results of `build(group)`. With no shard there is one, and the group is None."""
        if shard is None:
            return [build(None)(*self.inputs(on_device=on_device))]

        def one_rank(group):
            return build(group)(*self.inputs(replace(shard, rank=group.rank()), on_device))

        return simulate_ranks(shard.world, one_rank)

    def assert_equals_oracle(self, build, shard=None, on_device=False, **options):
        expected = self.expected(**options)
        for state in self.on_ranks(lambda g: self.setting.compiled(build(g)), shard, on_device):
            assert state.out.dtype == self.setting.dtype
            assert_equal_states(state, expected)


@dataclass(frozen=True)
class Sparse(Stored):
    """Each token has a list of k entries, with holes anywhere. Rows in no list are NaN."""

    k: int = 7
    repeats: bool = False

    @cached_property
    def lists(self):
        random = {"generator": torch.Generator().manual_seed(self.case.seed)}
        lists = [torch.zeros(0, self.k, dtype=torch.int64)]
        for new, length in zip(self.case.query_lens, self.case.seq_lens, strict=True):
            holes = torch.tensor([-1, -1, -1, -5, -(2**31), length, length + 70, 2**31 - 1])
            # A quarter of the keys are in no list, however many tokens there are.
            pool = torch.randperm(length, **random)[length // 4 :]
            for _ in range(new):
                keys = pool[torch.randperm(len(pool), **random)][: self.k]
                if self.repeats:
                    keys = keys[torch.randint(len(keys), (self.k,), **random)]
                share = [0, 0, 0, 0.1, 0.5, 0.5, 0.95, 1][torch.randint(8, (), **random)]
                keys = keys[torch.rand(len(keys), **random) >= share]
                rest = holes[torch.randint(len(holes), (self.k - len(keys),), **random)]
                lists.append(torch.cat([keys, rest])[None, torch.randperm(self.k, **random)])
        return torch.cat(lists).to(self.setting.device, torch.int32)

    @cached_property
    def counts(self):
        """For each request, how often each of its queries lists each of its keys."""
        found, each = [], self.lists.long().split(self.case.query_lens)
        for lists, length in zip(each, self.case.seq_lens, strict=True):
            column = lists.where((lists >= 0) & (lists < length), length)
            counts = lists.new_zeros(len(lists), length + 1)
            found.append(counts.scatter_add(1, column, torch.ones_like(column))[:, :length])
        return found

    def inputs(self, shard=WHOLE, on_device=False):
        pairs = zip(self.values.sequences, self.counts, strict=True)
        spoilt = [rows.where(counts.any(0)[:, None], math.nan) for rows, counts in pairs]
        found = super().inputs(shard, on_device, self.values._replace(sequences=spoilt))
        return found._replace(batch=fm.select(found.batch, self.lists))

    def expected(self, causal=True, mask_mod=None, score_mod=None):
        """The oracle under the matching mask. A key that is listed n times scores ln n more."""
        news, lengths = self.case.query_lens, self.case.seq_lens
        contexts = (torch.tensor(lengths) - torch.tensor(news)).to(self.lists.device)
        table = contexts.new_zeros(len(news), max(news), max(lengths), dtype=F64)
        for own, counts in zip(table, self.counts, strict=True):
            own[: len(counts), : counts.shape[1]] = counts

        def times(request, head, q_pos, k_pos):
            return table[request, q_pos - contexts[request], k_pos]

        def listed(*places):
            return (times(*places) > 0) & (mask_mod(*places) if mask_mod else True)

        def counted(s, *places):
            return (score_mod(s, *places) if score_mod else s) + times(*places).clamp(min=1).log()

        return super().expected(causal=causal, mask_mod=listed, score_mod=counted)


@dataclass(frozen=True)
class Indexed(Stored):
    """The indexer's inputs. `whole_numbers` makes every score exact, and many of them tie."""

    k: int = 7
    float8_queries: bool = False
    whole_numbers: bool = False

    @cached_property
    def values(self):
        q, sequences, _ = values = super().values
        if self.whole_numbers:
            q, *sequences = (x.round().clamp(-2, 2) for x in (2 * q, *sequences))
        return values._replace(q=q.to(E4M3) if self.float8_queries else q, sequences=sequences)

    @cached_property
    def gates(self):
        generator = torch.Generator().manual_seed(self.case.seed + 1)
        gates = torch.randn(self.values.q.shape[:2], generator=generator).to(self.setting.device)
        return (2 * gates).round() / 4 if self.whole_numbers else gates

    def inputs(self, shard=WHOLE, on_device=False):
        # A case lays out its pages in the dtype of its queries.
        plain = self.values._replace(q=self.values.q.to(self.setting.dtype))
        return self.values.q, *super().inputs(shard, on_device, plain)[1:3], self.gates

    def index(self, group=None):
        return fm.indexer(self.k, group=group, backend=self.setting.backend)

    def scores(self):
        """For each token, its visible keys' float64 scores, and the sums of their terms' sizes."""
        tokens = zip(self.values.q.double(), self.gates.double(), strict=True)
        for new, rows in zip(self.case.query_lens, self.held, strict=True):
            for seen in range(len(rows) - new + 1, len(rows) + 1):
                (q, gates), keys = next(tokens), rows[:seen].T
                yield gates @ (q @ keys).clamp(min=0), gates.abs() @ q.abs() @ keys.abs()


def stored_cases(setting, storages, **options):
    return _cases(setting, storages, **options).map(
        lambda drawn: Stored(setting, replace(drawn[0], shared_prefix=0), drawn[1])
    )


@st.composite
def sparse_cases(draw, setting, storages=("plain",), repeats=False, **options):
    stored, k = draw(stored_cases(setting, storages, **options)), draw(list_lengths(setting))
    # One request always has several tokens, and more keys than a list holds.
    case, length = stored.case, 2 * k + draw(st.integers(3, 40))
    case = replace(case, query_lens=(*case.query_lens, 3), seq_lens=(*case.seq_lens, length))
    return Sparse(setting, case, stored.storage, k, repeats)


@st.composite
def indexed_cases(draw, setting, whole_numbers=False):
    on_gpu = setting.device == "cuda"
    sizes = {"of_heads": [64, 32, 3], "max_query_len": 140} if on_gpu else {}
    storages = ["page", "plain"] if on_gpu else ["page", "plain", "row", "float8"]
    sparse = draw(sparse_cases(setting, storages, absorbed=True, **sizes))
    width, storage = 128 if on_gpu else sparse.case.widths.latent, sparse.storage
    if whole_numbers and storage is not None:
        storage = 0.5 if isinstance(storage, float) else replace(storage, power_of_two=True)
    case = replace(sparse.case, widths=Widths(width, 0, 1, 1))
    float8_queries = storage is not None and draw(st.booleans())
    return Indexed(setting, case, storage, sparse.k, float8_queries, whole_numbers)
