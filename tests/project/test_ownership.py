"""Each thing that will vary has one owner, so that a new field or primitive cannot be lost."""

import re
from dataclasses import fields
from pathlib import Path

import pytest
import torch

import funcmla as fm
from funcmla.compiler.recorder import Recorder
from funcmla.core import memo
from funcmla.core.cache import with_pages
from funcmla.core.call import Call, checked_call
from funcmla.core.primitives import Primitives
from funcmla.testing import Case

PACKAGE = Path(fm.__file__).parent
SOURCES = {str(path.relative_to(PACKAGE)): path.read_text() for path in PACKAGE.rglob("*.py")}


@pytest.mark.parametrize(
    ("pattern", "owner"),
    [
        (
            r"\bCall\(|__new__\(Call\b|_replace\((q|batch|weights|prefetched)=|= call$",
            "core/call.py",
        ),
        (r"\bcall(\.cache)?\[", "core/call.py"),
        (r"\breplace\(\w*cache\b|scale=cache\.scale", "core/cache.py"),
        (r"\b_lengths\b", "core/"),
        (r"\b_memo\b", "core/memo.py"),
        (r"torch\._C\b", "core/torch_modes.py"),
        (r"funcmla\.kernels\.(portable|hopper)", ("kernels/", "compiler/")),
        (r"pages\.shape\[(2|-1)\]", ("core/", "interop/")),
    ],
)
def test_only_its_owner_does_it(pattern, owner):
    users = [name for name, source in SOURCES.items() if re.search(pattern, source, re.MULTILINE)]
    assert [name for name in users if not name.startswith(owner)] == []


def test_every_memo_key_is_a_listed_constant():
    constants = {name for name in vars(memo) if name.isupper() and name[0] != "_"}
    constants -= {"T", "TYPE_CHECKING"}
    assert set(re.findall(r"^\| ([A-Z][A-Z0-9_]+)\b", memo.__doc__, re.MULTILINE)) == constants
    for name, source in SOURCES.items():
        if name != "core/memo.py" and re.search(r"\b(memoised|memo_of)\(", source):
            assert any(re.search(rf"\b{constant}\b", source) for constant in constants), name
            assert not re.search(r'memoised\(\s*\w+,\s*\(?"|memo(\.get\(|\[)\(?"', source), name


def test_a_call_keeps_every_field_that_a_method_does_not_name():
    extras = {"prefetched": object(), "out": object(), "rows": (torch.ones(2), torch.ones(2))}
    extras["mods"] = {}
    old, new = (checked_call(*Case((2,), (9,)).inputs())._replace(**extras) for _ in range(2))
    changed = {
        ("batch", "prefetched"): old.on(new.batch),
        ("q", "batch", "prefetched", "out", "rows"): old.narrowed(new.batch, slice(1)),
        ("q", "weights", "out"): old.absorbed(new.q),
        ("weights", "out"): old.with_inputs(old.q, new.weights),
        ("cache", "batch", "prefetched"): old.over(new.cache, new.batch),
    }
    assert all(value is not None for value in old), "give the new field a value here"
    for names, call in changed.items():
        assert names == tuple(n for n in Call._fields if getattr(call, n) is not getattr(old, n))


def test_a_copy_of_a_cache_keeps_every_other_field():
    pages = torch.zeros(1, 2, 3, dtype=torch.float8_e4m3fn)
    cache = fm.Cache(pages, latent_dim=2, rope_dim=1, scale=0.5)
    copied = with_pages(cache, torch.zeros(4, 2, 3, dtype=torch.uint8))
    assert (copied.pages.dtype, len(copied.pages)) == (pages.dtype, 4)
    spec = fm.BlockScaled(4)
    packed = fm.Cache(
        torch.zeros(1, 2, 8, dtype=torch.uint8), latent_dim=4, rope_dim=0, format=spec
    )
    for field in fields(cache)[1:]:
        given = packed if field.name == "format" else cache
        copied = with_pages(given, given.pages.view(torch.uint8).clone())
        assert getattr(copied, field.name) == getattr(given, field.name) != field.default


def test_the_recorder_overrides_each_primitive():
    primitives = {name for name, value in vars(Primitives).items() if callable(value)}
    # These two are written over other primitives, and so are recorded through those.
    assert primitives - set(vars(Recorder)) == {"finish", "attend_expanded"}


@pytest.mark.kernels
def test_every_kernel_in_the_table_can_refuse_and_attend():
    from funcmla.compiler import dispatch

    for names in dispatch.KERNELS.values():
        assert names[-1].startswith("portable.")
        for module in (dispatch._load(name, required=True) for name in names):
            assert callable(module.refusal) and callable(module.attend)
