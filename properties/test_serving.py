"""A server's whole life, in any order, against the oracle."""

import math
from dataclasses import dataclass, field

import torch
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    precondition,
    rule,
    run_state_machine_as_test,
)

import funcmla as fm
from funcmla.testing import MODELS, Case, Widths, assert_equal_states
from properties.settings import everywhere

PAGES = 400


@dataclass(eq=False)
class Request:
    rows: torch.Tensor
    pages: list = field(default_factory=list)


class Server(RuleBasedStateMachine):
    """Freed pages are filled with NaN, and are the first to be used again."""

    def __init__(self, setting):
        super().__init__()
        widths = MODELS[setting.model] if setting.model else Widths(16, 8, 8, 8)
        self.setting, self.size = setting, (setting.page_sizes or (4,))[-1]
        self.case = Case((), (), heads=3, widths=widths)
        self.weights = self.case.values(setting.dtype, setting.device).weights
        pages = self.weights.uk.new_full((PAGES, self.size, widths.latent + widths.rope), math.nan)
        self.cache = fm.Cache(pages, latent_dim=widths.latent, rope_dim=widths.rope)
        self.mla = fm.mla(self.case.scale, max_keys=8 * self.size, backend=setting.backend)
        self.requests, self.free, self.steps = [], list(range(PAGES)), 0

    @initialize()
    def start(self):
        self.admit()

    @precondition(lambda self: len(self.requests) < 4)
    @rule()
    def admit(self):
        self.requests.append(Request(self.cache.pages[0, :0]))

    @precondition(lambda self: len(self.requests) < 4)
    @rule(data=st.data())
    def share_a_prefix(self, data):
        parent = self.requests[data.draw(st.integers(0, len(self.requests) - 1))]
        whole = len(parent.rows) // self.size
        pages = whole - data.draw(st.integers(0, whole))
        self.requests.append(Request(parent.rows[: pages * self.size], parent.pages[:pages]))

    @precondition(lambda self: len(self.requests) > 1)
    @rule(data=st.data())
    def finish(self, data):
        done = self.requests.pop(data.draw(st.integers(0, len(self.requests) - 1)))
        freed = [page for page in done.pages if all(page not in r.pages for r in self.requests)]
        self.cache.pages[freed] = math.nan
        self.free += freed

    @rule()
    def decode(self):
        self.step([1] * len(self.requests))

    @rule(data=st.data())
    def prefill_some(self, data):
        self.step([data.draw(st.integers(0, 4 * self.size)) for _ in self.requests])

    def step(self, query_lens):
        self.steps += 1
        setting, query_lens = self.setting, tuple(query_lens)
        new = Case(query_lens, query_lens, 3, self.case.widths, seed=self.steps)
        values = new.values(setting.dtype, setting.device)
        for request, rows in zip(self.requests, values.sequences, strict=True):
            request.rows = torch.cat([request.rows, rows])
            while len(request.pages) * self.size < len(request.rows):
                request.pages.append(self.free.pop())
        sequences = [request.rows for request in self.requests]
        given = query_lens, list(map(len, sequences)), [r.pages for r in self.requests]
        batch = fm.host_batch(*given, prefixes=fm.find_prefixes(*given, self.size))
        rows = torch.cat(values.sequences)
        self.cache = fm.append(self.cache, batch, rows, donate=True, backend=setting.backend)
        f = self.mla if self.steps % 2 else fm.shared_prefix(self.mla)
        state = setting.compiled(f)(values.q, self.cache, batch, self.weights)
        assert_equal_states(state, new.expected((values.q, sequences, self.weights)))


@everywhere
def test_a_server_that_admits_prefills_decodes_shares_and_frees_equals_the_oracle(setting):
    runs = settings(max_examples=settings.default.max_examples // 5, stateful_step_count=15)
    run_state_machine_as_test(lambda: Server(setting), settings=runs)
