"""The laws can fail: each fault is planted in the library, and the CI profile must catch it."""

import importlib
import inspect
import linecache
import sys
import textwrap

import pytest
import torch
from hypothesis import Phase, settings

from properties import (
    test_dcp,
    test_indexer,
    test_merge,
    test_packed,
    test_plans,
    test_prefixes,
    test_selection,
    test_shards,
    test_transforms,
)
from properties.settings import F32, Setting

PLAN = test_plans.test_a_plan_covers_each_key_once_aligned_and_within_budget
PARTITION = test_shards.test_shards_partition_the_positions
ROUND_TRIP = test_shards.test_a_rank_gathers_what_it_appended
ASSOCIATIVE, IDENTITY = (
    test_merge.test_merge_is_associative,
    test_merge.test_the_empty_state_is_the_identity,
)
ORACLE = test_transforms.test_attention_equals_the_oracle
CHUNKED = test_transforms.test_chunked_attention_equals_unchunked
LONG = test_transforms.test_decode_equals_the_oracle_where_cores_share_a_request
ROUTED = test_transforms.test_routed_attention_equals_either_side
DCP, CHUNKED_DCP = (
    test_dcp.test_dcp_equals_one_rank,
    test_dcp.test_chunked_dcp_equals_one_rank_unchunked,
)
SHARED = test_prefixes.test_a_shared_prefix_equals_the_definition
PRESET = test_dcp.test_the_preset_with_a_group_equals_one_rank

# name: (where, right, wrong, the law that must notice)
FAULTS = {
    "a DCP chunk aligned to pages alone": (
        "core.plan:alignment",
        "math.lcm(page_size, world * interleave)",
        "page_size",
        CHUNKED_DCP,
    ),
    "a chunk aligned to ranks alone": (
        "core.plan:alignment",
        "math.lcm(page_size, world * interleave)",
        "world * interleave",
        PLAN,
    ),
    "a prefix that covers a request's new tokens": (
        "core.prefixes:checked_groups",
        "seq_lens[members] - query_lens[members]",
        "seq_lens[members]",
        SHARED,
    ),
    "a group's queries placed inside its prefix": (
        "core.prefix_split:split_on_host",
        "stop + counts",
        "np.maximum(stop, counts)",
        SHARED,
    ),
    "a span one key short": (
        "core.plan:plan_chunks",
        "start, start + taken))",
        "start, start + taken - 1))",
        PLAN,
    ),
    "a budget that forgets what it has spent": (
        "core.plan:plan_chunks",
        "free -= padded",
        "pass",
        PLAN,
    ),
    "a merge that multiplies an empty state": (
        "core.state:merge_states",
        "state.out.masked_fill(empty[..., i, None], 0)",
        "state.out",
        IDENTITY,
    ),
    "a merge that takes +inf for a value": (
        "core.state:merge_states",
        "lse.isinf()",
        "lse.isneginf()",
        ASSOCIATIVE,
    ),
    "a softmax without its maximum": (
        "core.state:softmax",
        "top.masked_fill(top.isneginf(), 0)",
        "torch.zeros_like(top)",
        ASSOCIATIVE,
    ),
    "an empty row with LSE 0": (
        "core.state:softmax",
        "masked_fill(empty, -math.inf)",
        "masked_fill(empty, 0)",
        CHUNKED,
    ),
    "a local length that ignores the rank": (
        "core.shard:Shard.local_len",
        " - self.rank * self.interleave",
        "",
        PARTITION,
    ),
    "a position that ignores the interleave": (
        "core.shard:Shard.position",
        " + local % self.interleave",
        "",
        PARTITION,
    ),
    "another rank's tokens appended": (
        "core.paging:slots",
        "batch.shard.position(local) == position",
        "position >= 0",
        ROUND_TRIP,
    ),
    "moved keys left in rank order": (
        "transforms.dcp:_received",
        ".T.flatten()",
        ".flatten()",
        DCP,
    ),
    "routed tokens not put back": (
        "transforms.route:Route.run",
        "rows_of(state, split.order)",
        "state",
        ROUTED,
    ),
    "sharded heads dealt out in turn": (
        "transforms.dcp:MovingStates.run",
        "(world, -1)).transpose(0, 1)",
        "(-1, world)).movedim(2, 0)",
        PRESET,
    ),
    "a selected key read from another rank's slot": (
        "core.selection:slots_at",
        " & (shard.position(local) == positions)",
        "",
        test_selection.test_a_selection_over_ranks_equals_one_rank,
    ),
    "the ranks' best keys left in rank order": (
        "compiler.indexer:Indexer.evaluate",
        "positions.sort(1)",
        "positions, torch.arange(positions.shape[1]).expand(positions.shape)",
        test_indexer.test_every_rank_gets_the_list_of_one_rank,
    ),
    "a page's scales stored by row": (
        "core.cache:has_whole_rows",
        'cache.format is None or cache.format.scales == "row"',
        "True",
        test_packed.test_a_rank_gathers_the_rounding_of_what_it_appended,
    ),
    "a kernel's mask from local lengths": (
        "kernels.device.requests:visible_keys",
        "local_len(requests, tl.maximum(position + 1, 0))",
        "local_len(requests, sight.shift + requests.tokens) - (requests.tokens - 1 - token)",
        DCP,
    ),
    "a kernel's mask one key late": (
        "kernels.device.requests:visible_keys",
        "position + 1",
        "position + 2",
        ORACLE,
    ),
    "a kernel's LSE in base 2": (
        "kernels.device.softmax:softmax_end",
        "tl.fma(tl.log2(total), LN_2, top)",
        "top * LOG2_E + tl.log2(total)",
        ORACLE,
    ),
    "a kernel's empty row with LSE 0": (
        "kernels.device.softmax:softmax_end",
        "tl.fma(tl.log2(total), LN_2, top)",
        "tl.where(total == 0, 0.0, tl.fma(tl.log2(total), LN_2, top))",
        DCP,
    ),
    "a kernel that does not rescale its total": (
        "kernels.device.softmax:unscaled_step",
        "total * shrink[:, None]",
        "total",
        ORACLE,
    ),
    "a kernel that drops the carried state": (
        "kernels.device.prefill_work:finish_rows",
        "if resumes:",
        "if resumes < 0:",
        CHUNKED,
    ),
    "a kernel that multiplies an empty state": (
        "kernels.device.softmax:merge_pair",
        "tl.where(empty_b[:, None], 0.0, out_b)",
        "out_b",
        IDENTITY,
    ),
    "a kernel that reads before its chunk": (
        "kernels.portable.decode:_attend_piece",
        "piece.sight.key_from",
        "piece.first_key * 0",
        CHUNKED,
    ),
    "a kernel that reads unused slots": (
        "kernels.portable.decode:_attend_piece",
        "KeyTile(source, rows, live,",
        "KeyTile(source, rows, key >= 0,",
        ORACLE,
    ),
    "a merge of splits that skips one": (
        "kernels.portable.combine:_merge_few",
        "tl.exp2((lses - top) * LOG2_E)",
        "tl.exp2((lses - top) * LOG2_E) * (i != 1)",
        LONG,
    ),
}


def plant(monkeypatch, where, right, wrong):
    """Rebuilds a function with some of its source replaced, wherever the library refers to it."""
    module_name, path = where.split(":")
    module = importlib.import_module(f"funcmla.{module_name}")
    *classes, name = path.split(".")
    owner = getattr(module, classes[0]) if classes else module
    original = getattr(owner, name)
    source = textwrap.dedent(inspect.getsource(getattr(original, "fn", original)))
    assert right in source, f"{where} has changed; update this fault"
    source, file, made = source.replace(right, wrong), f"<{where} with {wrong}>", {}
    monkeypatch.setitem(linecache.cache, file, (len(source), None, source.splitlines(True), file))
    exec(compile(source, file, "exec"), vars(module), made)
    library = [module for key, module in sys.modules.items() if key.partition(".")[0] == "funcmla"]
    for holder in (owner, *library):
        if vars(holder).get(name) is original:
            monkeypatch.setattr(holder, name, made[name])


@pytest.mark.parametrize("name", FAULTS)
def test_the_laws_catch(monkeypatch, name):
    where, right, wrong, law = FAULTS[name]
    in_a_kernel = where.startswith("kernels")
    if in_a_kernel:
        pytest.importorskip("triton")
        if torch.cuda.is_available():
            pytest.skip("faults are planted in kernels only in the interpreter")
        # A module that was first imported while a fault is planted would keep it for good.
        for module in ("compiler.kernel_primitives", "kernels.portable.sparse"):
            importlib.import_module(f"funcmla.{module}")
    plant(monkeypatch, where, right, wrong)
    # The CI profile's own cases. Only shrinking is left out, for speed.
    unshrunk = settings(
        settings.get_profile("ci"),
        phases=[Phase.explicit, Phase.generate],
        report_multiple_bugs=False,
    )
    monkeypatch.setattr(law, "_hypothesis_internal_use_settings", unshrunk)
    setting = Setting("triton" if in_a_kernel else "torch", "cpu", F32)
    with pytest.raises(AssertionError):
        law(*[setting] * ("setting" in inspect.signature(law).parameters))
