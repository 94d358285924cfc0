"""A small serving loop: continuous batching, chunked prefill, shared prefixes and graph decode.

The model has random weights and only attention layers. On a CPU the decode step runs eagerly.
"""

import sys
from collections import Counter, deque
from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.nn.functional import rms_norm, scaled_dot_product_attention

import funcmla as fm

VOCAB, HIDDEN, LAYERS = 500, 256, 2
HEADS, LATENT, ROPE, NOPE, VALUE, SCALE = 16, 512, 64, 128, 128, 0.114721
PAGE_SIZE, POOL_PAGES, TABLE_WIDTH = 64, 24, 12
MAX_RUNNING, PREFILL_TOKENS, MAX_KEYS = 4, 256, 256

ON_GPU = torch.cuda.is_available()
DEVICE, DTYPE, TOLERANCE = (
    ("cuda", torch.bfloat16, 2**-5) if ON_GPU else ("cpu", torch.float32, 2e-5)
)

Attend = Callable[[int, Tensor, Tensor], Tensor]  # (layer, q, rows) -> out


class Model:
    def __init__(self) -> None:
        def matrix(rows: int, columns: int) -> Tensor:
            return torch.randn(rows, columns).div(columns**0.5).to(DEVICE, DTYPE)

        self.embedding, self.head = matrix(VOCAB, HIDDEN), matrix(VOCAB, HIDDEN)
        self.q = [matrix(HEADS * (NOPE + ROPE), HIDDEN) for _ in range(LAYERS)]
        self.kv_a = [matrix(LATENT + ROPE, HIDDEN) for _ in range(LAYERS)]
        self.kv_b = [matrix(HEADS * (NOPE + VALUE), LATENT) for _ in range(LAYERS)]
        self.o = [matrix(HIDDEN, HEADS * VALUE) for _ in range(LAYERS)]
        self.frequencies = (10000 ** -(torch.arange(0, ROPE, 2) / ROPE)).to(DEVICE)

    def logits(self, tokens: Tensor, positions: Tensor, attend: Attend) -> Tensor:
        angles = positions[:, None, None] * self.frequencies
        cos, sin = angles.cos().to(DTYPE), angles.sin().to(DTYPE)

        def with_rope(x: Tensor) -> Tensor:
            rest, a, b = x[..., :-ROPE], x[..., -ROPE : -ROPE // 2], x[..., -ROPE // 2 :]
            return torch.cat([rest, a * cos - b * sin, b * cos + a * sin], -1)

        hidden = self.embedding[tokens]
        for layer in range(LAYERS):
            x = rms_norm(hidden, [HIDDEN], eps=1e-6)
            q = with_rope((x @ self.q[layer].T).view(len(x), HEADS, -1))
            rows = with_rope((x @ self.kv_a[layer].T)[:, None])[:, 0]
            hidden = hidden + attend(layer, q, rows).flatten(1) @ self.o[layer].T
        return hidden @ self.head.T


@dataclass
class Request:
    tokens: list[int]  # the prompt, then what has been generated
    new_tokens: int
    stored: int = 0  # how many of `tokens` are in the cache
    pages: list[int] = field(default_factory=list)
    logits: list[Tensor] = field(default_factory=list)

    def emit(self, logits: Tensor) -> None:
        self.logits.append(logits.float().cpu())
        self.tokens.append(int(self.logits[-1].argmax()))


class Pool:
    """Counts each page's users. A free page keeps its prefix until it is handed out again."""

    def __init__(self) -> None:
        self.free = deque(range(POOL_PAGES))
        self.users: Counter[int] = Counter()
        self.page_of: dict[tuple[int, ...], int] = {}  # by all the tokens up to the page's end
        self.hits = self.allocations = 0

    def admit(self, request: Request) -> bool:
        """Reserves all the pages that the request will need, if there are enough."""
        needed = -(-(len(request.tokens) + request.new_tokens) // PAGE_SIZE)
        if needed > len(self.free):
            return False
        # The last token is always computed, because its logits are needed.
        for stop in range(PAGE_SIZE, len(request.tokens), PAGE_SIZE):
            if (page := self.page_of.get(tuple(request.tokens[:stop]))) is None:
                break
            self._use(request, page)
            request.stored, self.hits = stop, self.hits + 1
        while len(request.pages) < needed:
            page = self.free[0]
            self.page_of = {prefix: p for prefix, p in self.page_of.items() if p != page}
            self._use(request, page)
            self.allocations += 1
        return True

    def publish(self, request: Request) -> None:
        """Only full pages are shared, so nobody ever writes to a shared page."""
        for i, page in enumerate(request.pages[: request.stored // PAGE_SIZE]):
            self.page_of.setdefault(tuple(request.tokens[: (i + 1) * PAGE_SIZE]), page)

    def release(self, request: Request) -> None:
        self.users.subtract(request.pages)
        # The first pages are the likeliest to be wanted again, so they are reused last.
        self.free.extend(page for page in reversed(request.pages) if not self.users[page])

    def _use(self, request: Request, page: int) -> None:
        if not self.users[page]:
            self.free.remove(page)
        self.users[page] += 1
        request.pages.append(page)


class Engine:
    def __init__(self, model: Model) -> None:
        self.model, self.mla = model, fm.mla(SCALE, max_keys=MAX_KEYS)
        self.weights = [fm.Weights.from_kv_b(w, heads=HEADS, nope_dim=NOPE) for w in model.kv_b]
        pools = torch.zeros(
            LAYERS, POOL_PAGES, PAGE_SIZE, LATENT + ROPE, device=DEVICE, dtype=DTYPE
        )
        self.caches = [fm.Cache(pages, latent_dim=LATENT, rope_dim=ROPE) for pages in pools]

        # Decode always reads these buffers. A row of length 0 is padding, and stores nothing.
        self.tokens = torch.zeros(MAX_RUNNING, dtype=torch.int64, device=DEVICE)
        self.seq_lens = torch.zeros(MAX_RUNNING, dtype=torch.int32, device=DEVICE)
        self.table = torch.zeros(MAX_RUNNING, TABLE_WIDTH, dtype=torch.int32, device=DEVICE)
        self.prefix_len = torch.zeros((), dtype=torch.int32, device=DEVICE)
        self.prefix_steps = 0
        query_start = torch.arange(MAX_RUNNING + 1, dtype=torch.int32, device=DEVICE)
        self.batch = fm.device_batch(
            query_start,
            self.seq_lens,
            self.table,
            tokens=MAX_RUNNING,
            max_query_len=1,
            prefix_len=self.prefix_len,
        )
        if ON_GPU:
            self.forward(self.tokens, self.batch)  # Kernels must be compiled before a capture.
            self.graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(self.graph):
                self.logits = self.forward(self.tokens, self.batch)

    def forward(self, tokens: Tensor, batch: fm.Batch) -> Tensor:
        def attend(layer: int, q: Tensor, rows: Tensor) -> Tensor:
            cache = fm.append(self.caches[layer], batch, rows, donate=True)
            return self.mla(q, cache, batch, self.weights[layer]).out

        return self.model.logits(tokens, batch.positions.to(DEVICE), attend)

    def prefill(self, requests: list[Request]) -> None:
        """The next `PREFILL_TOKENS` prompt tokens, first come first served."""
        tokens: list[int] = []
        query_lens = []
        for request in requests:
            piece = request.tokens[request.stored :][: PREFILL_TOKENS - len(tokens)]
            request.stored += len(piece)
            tokens += piece
            query_lens.append(len(piece))
        step = query_lens, [r.stored for r in requests], [r.pages for r in requests]
        prefixes = fm.find_prefixes(*step, PAGE_SIZE)
        self.prefix_steps += bool(prefixes)
        batch = fm.host_batch(*step, prefixes=prefixes)
        logits = self.forward(torch.tensor(tokens, device=DEVICE), batch)
        for request, stop in zip(requests, batch.query_start[1:].tolist(), strict=True):
            if request.stored == len(request.tokens):
                request.emit(logits[stop - 1])

    def decode(self, requests: list[Request]) -> None:
        padding = [0] * (MAX_RUNNING - len(requests))
        self.tokens.copy_(torch.tensor([r.tokens[-1] for r in requests] + padding))
        self.seq_lens.copy_(torch.tensor([len(r.tokens) for r in requests] + padding))
        for row, request in enumerate(requests):
            self.table[row, : len(request.pages)].copy_(torch.tensor(request.pages))
        # A graph's batch has one prefix, which all its requests must share.
        step = [1] * len(requests), [len(r.tokens) for r in requests], [r.pages for r in requests]
        common = [
            n for group, n in fm.find_prefixes(*step, PAGE_SIZE) if len(group) == len(requests)
        ]
        self.prefix_len.fill_(max(common, default=0))
        self.prefix_steps += bool(common)
        if ON_GPU:
            self.graph.replay()
        else:
            self.logits = self.forward(self.tokens, self.batch)
        for request, logits in zip(requests, self.logits, strict=False):
            request.stored += 1
            request.emit(logits)


def serve(model: Model, requests: list[Request]) -> None:
    engine, pool, waiting = Engine(model), Pool(), deque(requests)
    running: list[Request] = []
    prefills = decodes = 0
    while waiting or running:
        # One arrival a step, so that requests join while others are under way.
        if waiting and len(running) < MAX_RUNNING and pool.admit(waiting[0]):
            running.append(waiting.popleft())
        if not running:
            raise ValueError(f"a request needs more than the pool's {POOL_PAGES} pages")
        if decoding := [r for r in running if r.logits]:
            engine.decode(decoding)
            decodes += 1
        if prompts := [r for r in running if not r.logits]:
            engine.prefill(prompts)
            prefills += 1
        for request in running:
            pool.publish(request)
            if len(request.logits) == request.new_tokens:
                pool.release(request)
        running = [r for r in running if len(r.logits) < r.new_tokens]
    how = "replayed from one CUDA graph" if ON_GPU else "run eagerly"
    print(f"{len(requests)} requests: {prefills} prefill steps, {decodes} decode steps {how}")
    print(f"prefix hits: {pool.hits} pages, which saved {pool.hits * PAGE_SIZE} prompt tokens")
    print(f"{engine.prefix_steps} steps named a shared prefix, which mla uses if that is faster")
    print(
        f"pages: {pool.allocations} allocations from {POOL_PAGES}, {len(pool.free)} free at the end"
    )


def error_of(model: Model, request: Request) -> Tensor:
    """The worst relative error of the request's logits, against attention without funcmla."""

    def attend(layer: int, q: Tensor, rows: Tensor) -> Tensor:
        latent, rope = rows[:, :LATENT].float(), rows[:, LATENT:].float()
        expanded = latent @ model.kv_b[layer].float().view(HEADS, -1, LATENT).mT
        k = torch.cat([expanded[..., :NOPE], rope.expand(HEADS, -1, -1)], -1)
        q, v = q.float().transpose(0, 1), expanded[..., NOPE:]
        out = scaled_dot_product_attention(q, k, v, is_causal=True, scale=SCALE)
        return out.transpose(0, 1).to(DTYPE)

    tokens = torch.tensor(request.tokens[:-1], device=DEVICE)
    logits = model.logits(tokens, torch.arange(len(tokens), device=DEVICE), attend)
    exact = logits[-request.new_tokens :].float().cpu()
    errors: Tensor = (torch.stack(request.logits) - exact).norm(dim=1) / exact.norm(dim=1)
    return errors.max()


def main() -> None:
    def text(length: int) -> list[int]:
        return torch.randint(VOCAB, (length,)).tolist()

    torch.manual_seed(0)
    model, system_prompts = Model(), [text(200), text(140)]
    sizes = [(330, 12), (20, 30), (56, 9), (400, 20), (1, 16), (250, 1), (90, 40), (310, 14)]
    requests = [
        Request(system_prompts[i // 4] + text(question), new_tokens)
        for i, (question, new_tokens) in enumerate(sizes)
    ]
    serve(model, requests)
    error = torch.stack([error_of(model, request) for request in requests]).max()
    print(f"largest relative error against unpaged, unchunked attention: {error:.1e}")
    if not error < TOLERANCE:
        sys.exit(f"error: that is above the tolerance, {TOLERANCE:.1e}")


if __name__ == "__main__":
    main()
