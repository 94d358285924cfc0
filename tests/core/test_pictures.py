"""Plans, shards and masks draw themselves, as text and as SVG."""

from xml.etree import ElementTree

import pytest
import torch

import funcmla as fm

TREE = torch.tensor([[1, 0, 0], [1, 1, 0], [1, 0, 1]]).bool()


def cells(picture):
    return [row for _, row in picture.rows]


def texts(svg):
    return [node.text for node in ElementTree.fromstring(svg).iter() if node.tag.endswith("text")]


def test_a_plan_shows_dropped_and_repeated_keys_at_any_scale():
    assert cells(fm.Plan([[(0, 0, 2)], [(0, 3, 6)], [(0, 5, 7)]]).draw()) == ["00.11!2"]
    (row,) = cells(fm.Plan([[(0, 0, 10**6 - 1)], [(0, 10**6, 2 * 10**6)]]).draw())
    assert row == "0" * 31 + "." + "1" * 32


def test_shipped_masks_draw_themselves():
    assert cells(fm.draw_mask(fm.sliding_window(2), 4, 2)) == [".##.", "..##"]
    assert cells(fm.draw_mask(fm.sliding_window(2), 3, causal=False)) == ["##.", "###", ".##"]
    assert cells(fm.tree_mask(TREE, torch.tensor([500])).draw()) == ["#..", "##.", "#.#"]
    assert cells(fm.draw_mask(lambda r, h, q, k: k == r + h, 4, 1, request=1, head=1)) == ["..#."]


def test_a_long_window_still_shows_its_edge():
    assert cells(fm.sliding_window(8192).draw())[-1].startswith("." * 31)


def test_a_scaled_mask_hides_no_lone_key():
    (row,) = cells(fm.draw_mask(lambda r, h, q, k: (k == 1) | (k >= 6300), 6400, 1))
    assert row == "+" + "." * 62 + "#"


@pytest.mark.parametrize(
    "value",
    [
        fm.Plan(),
        fm.plan_chunks([2**30, 1] * 50, 2**26, 64),
        fm.Shard(),
        fm.Shard(99, 1024, 2**20),
        fm.sliding_window(2**14),
        fm.tree_mask(TREE[None], torch.tensor([0])),
    ],
    ids=lambda value: type(value).__name__,
)
def test_a_picture_of_any_size_fits_a_terminal_and_is_valid_svg(value):
    picture = value.draw()
    assert len(picture.rows) <= 32 and all(len(row) <= 64 for row in cells(picture))
    assert picture.title in texts(value._repr_svg_()) and picture.title in str(picture)
    assert picture._repr_svg_() == picture.svg() == value._repr_svg_()


def test_a_masks_name_stays_text():
    def mask(request, head, q_pos, k_pos):
        return q_pos == k_pos

    mask.__name__ = '</text><script>&"\x00'
    assert texts(fm.draw_mask(mask).svg())[0] == '</text><script>&"\\x00, causal'


@pytest.mark.parametrize(
    ("draw", "error", "message"),
    [
        (lambda: fm.draw_mask(3), TypeError, "mask_mod"),
        (lambda: fm.draw_mask(fm.sliding_window(2), 4, 5), ValueError, "at most seq_len"),
        (lambda: fm.draw_mask(fm.sliding_window(2), 10**6), ValueError, r"2\*\*26"),
        (lambda: fm.draw_mask(lambda r, h, q, k: q - k), TypeError, "booleans"),
        (lambda: fm.draw_mask(lambda r, h, q, k: k < 1 or q == k), ValueError, r"\| for or"),
        (lambda: fm.Shard().draw(0), ValueError, "length"),
    ],
)
def test_what_drawing_refuses(draw, error, message):
    with pytest.raises(error, match=message):
        draw()
