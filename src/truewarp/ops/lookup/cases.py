from truewarp.ops.lookup import embedding
from truewarp.ops.verification.invariance import SCHEDULES, in_any_layout
from truewarp.ops.verification.suite import Arguments, Case, Draw, Suite


def _make(draw: Draw, rows: int, width: int, vocabulary: int = 301, stray: int = 0) -> Arguments:
    tokens = draw.integers(-stray, vocabulary + stray, rows)
    return {"tokens": tokens, "weight": draw.normal(vocabulary, width)}


_CASES = [
    Case("whole vectors", in_any_layout, typical=True, rows=37, width=576),
    Case("odd width", in_any_layout, rows=37, width=1001),
    Case("ids outside the table", rows=67, width=72, stray=100),
    Case("two packs to a thread", in_any_layout, rows=1100, width=1000, stray=20),
    Case("many rows", *SCHEDULES, small=False, rows=4099, width=520),
    Case("frequent tokens", in_any_layout, rows=1100, width=72, vocabulary=5),
    Case("frequent tokens of an odd width", rows=700, width=77, vocabulary=5, stray=1),
    Case("very wide", small=False, rows=3, width=300_001, vocabulary=5),
]
SUITES = [Suite(embedding, _make, _CASES, per_row=("tokens",))]
