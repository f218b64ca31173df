import random
from collections import Counter, OrderedDict
from types import SimpleNamespace

from serve_app.messages import RowSpec
from serve_app.serving.wire import placement as placements
from serve_app.serving.wire.messages import ADAPTERS, ROWS
from serve_app.serving.wire.placement import Placement, adapter_key


def report(rows=0, *adapters):
    return {ROWS: rows, ADAPTERS: [adapter_key(name) for name in (None, *adapters)]}


def split(placement, *adapters, by_adapter=True):
    parts = placement.split([RowSpec("", adapter=name) for name in adapters], by_adapter)
    return {replica: [row.adapter for row in rows] for replica, rows in parts.items()}


def placed(**reports):
    placement = Placement()
    placement.update(reports)
    return placement


def test_a_group_stays_whole_but_for_rows_whose_adapters_are_elsewhere():
    placement = placed(a=report(3, "x"), b=report(0, "y"))
    assert split(placement, None, "x", "new", "y", "tgi") == {
        "a": ["x"],
        "b": [None, "new", "y", "tgi"],
    }
    assert split(placed(a=report(3, "x"), b=report()), "x", by_adapter=False) == {"b": ["x"]}


def test_a_hot_adapter_spreads_and_is_then_balanced():
    placement = placed(a=report(0, "hot"), b=report())
    homes = [replica for _ in range(32) for replica in split(placement, "hot")]
    assert homes[:8] == ["a"] * 8
    assert Counter(homes) == {"a": 16, "b": 16}


def test_an_adapter_counts_as_held_until_a_report_could_show_it(monkeypatch):
    clock = SimpleNamespace(now=0)
    monkeypatch.setattr(placements, "time", SimpleNamespace(monotonic=lambda: clock.now))
    placement = placed(a=report(0), b=report(1))
    assert split(placement, "new") == {"a": ["new"]}
    placement.update({"a": report(5), "b": report(1)})
    assert split(placement, "new") == {"a": ["new"]}
    clock.now += placements._UNTIL_REPORTED_S + 1
    assert split(placement, "new") == {"b": ["new"]}


def test_rows_with_no_replica_or_a_lost_one_go_to_the_emptiest():
    placement, rows = Placement(), [RowSpec("")] * 3
    assert placement.split(rows, True) == {None: rows}
    assert placement.rank(None, rows) == []
    placement.update({"a": report(2), "b": report(0)})
    assert placement.rank("a", rows) == ["a", "b"]
    assert placement.rank("gone", rows) == ["b", "a"]
    assert placement.rank(None, ()) == ["a", "b"]


def test_200_adapters_on_two_replicas_need_under_half_the_loads(monkeypatch):
    """Replicas that keep 128 each, and report after every 16 rows."""
    clock = SimpleNamespace(now=0)
    monkeypatch.setattr(placements, "time", SimpleNamespace(monotonic=lambda: clock.now))

    def loads(by_adapter):
        random.seed(0)
        placement, caches, count = Placement(), {"a": OrderedDict(), "b": OrderedDict()}, 0
        for _ in range(100):
            clock.now += 1
            placement.update({n: report(random.randint(4, 12), *c) for n, c in caches.items()})
            for _ in range(4):
                group = [str(random.randrange(200)) for _ in range(4)]
                for replica, names in split(placement, *group, by_adapter=by_adapter).items():
                    for name in names:
                        count += caches[replica].pop(name, 1)
                        caches[replica][name] = 0
                        if len(caches[replica]) > 128:
                            caches[replica].popitem(last=False)
        return count

    assert loads(True) <= loads(False) / 2
