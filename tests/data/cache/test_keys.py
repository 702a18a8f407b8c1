from dataclasses import fields, replace

from launcher.data.cache.index import RowLayout
from launcher.data.cache.keys import row_key
from launcher.data.sampling.pieces import CuttingRules, PairRules

USUAL = RowLayout(CuttingRules(32, 0), packing=True)
UNUSUAL = RowLayout(CuttingRules(2048, 7, "drop", do_compact=True), False, 0.25, is_held_out=True, num_samples=100)


def test_the_rows_keys_are_those_of_the_first_release():
    assert row_key(["a", "b"], USUAL) == "8189fbf230c26969927b0af4"
    assert row_key(["a", "b"], replace(USUAL, held_out_share=0.0)) == "8189fbf230c26969927b0af4"
    assert row_key(["a", "b"], UNUSUAL) == "f17b8fedbb3d7ce604d5d511"


def test_every_field_of_the_layout_is_in_the_key():
    """A new field fails this until it is in the key, and is given a value here that is not its default."""

    def each_change(usual, unusual):
        return [replace(usual, **{field.name: getattr(unusual, field.name)}) for field in fields(usual)]

    layouts = each_change(USUAL, UNUSUAL)
    of_pairs = replace(UNUSUAL.cutting, pairs=PairRules(8, 1))
    cuttings = each_change(USUAL.cutting, of_pairs)
    cuttings += [replace(USUAL.cutting, pairs=pairs) for pairs in each_change(of_pairs.pairs, PairRules(9, 2))]
    layouts += [replace(USUAL, cutting=cutting) for cutting in cuttings]
    assert len({row_key([], layout) for layout in [USUAL, *layouts]}) == len(layouts) + 1
