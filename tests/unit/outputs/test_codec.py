import json
import math
import re
import subprocess
import sys
from dataclasses import fields, is_dataclass, replace
from typing import Literal, get_args, get_origin, get_type_hints

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tests.support import samples
from train_exporter.model.incident import Incident
from train_exporter.model.snapshot import Interval, Rank, Snapshot
from train_exporter.outputs.codec import dump_document, encode
from train_exporter.outputs.decoding import FormatError, decode, parse_document


def values(hint):
    """Every field is drawn, so one that is added later is covered too."""
    origin, arguments = get_origin(hint), get_args(hint)
    if is_dataclass(hint):
        hints = get_type_hints(hint)
        special = {"members": st.sampled_from([(), ((0, 8, 2), (9, 10, 1))])}
        return st.builds(hint, **{f.name: special.get(f.name, values(hints[f.name])) for f in fields(hint)})
    if origin is Literal:
        return st.sampled_from(arguments)
    if origin is tuple:
        return st.lists(values(arguments[0]), max_size=1).map(tuple)
    if type(None) in arguments:
        return st.none() | values(arguments[0])
    if arguments:
        return st.dictionaries(values(str), values(arguments[1]), max_size=1)
    texts = st.sampled_from(["", "a", "\udcff\n\u00e9"])
    return {int: st.integers(0, 99), float: st.floats(-1e12, 1e12), str: texts, bool: st.booleans()}[hint]


@settings(derandomize=True, max_examples=40, deadline=None, database=None, suppress_health_check=list(HealthCheck))
@given(values(Incident), values(Rank))
def test_every_field_survives_json(incident, rank):
    incident = replace(incident, snapshot=replace(incident.snapshot, ranks=(rank,)))
    assert decode(Incident, parse_document(dump_document(encode(incident)))) == incident


def test_only_unknown_and_empty_values_are_left_out():
    written = encode(Rank(0, gpu=samples.gpu(throttle_reasons=()), tokens=0))
    assert (written["steps"], written["limit_seconds"], written["tokens"]) == (0, 15.0, 0)
    assert written["gpu"]["throttle_reasons"] == []
    assert "samples" not in written
    assert "pending" not in written


def test_fields_of_a_later_release_are_ignored():
    document = {"job": "a", "novelty": [{}], "ranks": [{"rank": 3, "novelty": None}]}
    assert decode(Snapshot, document) == Snapshot("a", ranks=(Rank(3),))


def test_a_renamed_field_keeps_its_released_key():
    rank = Rank(0, recent_intervals=(Interval(0.0, 10.0),))
    assert ("thirds" in encode(rank), "recent_intervals" in encode(rank)) == (True, False)
    assert decode(Rank, encode(rank)) == rank


def test_whole_numbers_are_exact_up_to_64_bits_and_may_be_written_as_floats():
    rank = decode(Rank, parse_document(dump_document({"rank": 1.0, "tokens": 2**64 - 1})))
    assert (repr(rank.rank), rank.tokens) == ("1", 2**64 - 1)


def test_neither_a_rank_nor_a_watcher_imports_msgspec():
    program = "import sys, train_exporter.rank.exporter, train_exporter.watcher.main; print('msgspec' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", program], text=True, timeout=120) == "False\n"


@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf, 3e38, 0.0])
def test_a_loss_of_any_kind_survives_as_valid_json(value):
    data = dump_document(encode(Rank(0, loss=value, grad_norm=value)))
    rank = decode(Rank, json.loads(data, parse_constant=pytest.fail))
    assert (repr(rank.loss), repr(rank.grad_norm)) == (repr(value), repr(value))


def test_an_infinite_limit_is_still_saved():
    assert decode(Rank, parse_document(dump_document(encode(Rank(0, limit_seconds=math.inf))))).limit_seconds > 1e15


@pytest.mark.parametrize(
    ("rank", "problem"),
    [
        ('{"rank": "1"}', 'snapshot.ranks[1].rank is "1", but must be a whole number'),
        ('{"rank": true}', "rank is true"),
        ('{"host": "a"}', "snapshot.ranks[1].rank is missing"),
        ('{"rank": -1}', "impossible rank -1"),
        ('{"rank": 1, "limit_seconds": NaN}', "limit_seconds is NaN, but must be a finite number"),
        ('{"rank": 1, "loss": "high"}', 'loss is "high"'),
        ('{"rank": 1, "loss": "NaN", "steps": "many"}', 'steps is "many"'),
        ('{"rank": 1, "limit_seconds": 1e999}', "limit_seconds is Infinity"),
        ('{"rank": 1, "steps": 1' + "0" * 400 + "}", "at most 20 digits"),
        ('{"rank": 1, "state": "dozing"}', "must be one of starting, running"),
        ('{"rank": 1, "state": "\\udcff"}', "must be one of starting, running"),
        ('{"rank": 1, "thirds": [{"seconds": 1}]}', "ranks[1].thirds[0].age_seconds is missing"),
        ('{"rank": 1, "loader_waits": {"counts": [-1]}}', "loader_waits has a negative count"),
        ('{"rank": 1, "skips": {"step": 1, "count": -1}}', "skips has a negative count"),
        ('{"rank": 1, "pending": {}}', "pending is an object, but must be a list"),
        ('{"rank": 1, "phase_seconds": {"input": null}}', "phase_seconds.* is null"),
        ('{"rank": 1, "groups": [{"name": "0", "members": [[0, 8, 0]]}]}', "not ranges of ranks"),
        ('{"rank": 1, "groups": [{"name": "0", "members": [[0, 1000000000000, 1]]}]}', "not ranges of ranks"),
        ('{"rank": 1, "groups": [{"name": "0", "members": [[0, 8]]}]}', "must be a list of 3"),
    ],
    ids=lambda text: text[:40],
)
def test_a_wrong_value_is_refused_with_its_place(rank, problem):
    with pytest.raises(FormatError, match=re.escape(problem)):
        decode(Snapshot, json.loads(f'{{"job": "a", "ranks": [{{"rank": 0}}, {rank}]}}'), "snapshot")
