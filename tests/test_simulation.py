"""The benchmark's replay of a ninja build on more cores."""

from benchmarks import simulation


def test_a_step_waits_for_what_it_needs_and_for_a_core():
    parts = {f"part{n}": {"start": n, "seconds": 10, "needs": ["header"]} for n in range(4)}
    steps = parts | {
        "header": {"start": 0, "seconds": 5, "needs": []},
        "link": {"start": 9, "seconds": 1, "needs": list(parts)},
    }
    assert [simulation.seconds_on(cores, steps) for cores in (1, 2, 3, 64)] == [46, 26, 26, 16]
