from quadriga.wire.bundles.read_sets import MAX_ENTRIES, covers, with_names


def test_a_few_names_cover_only_themselves():
    entries = with_names(["data/"], ["data/a.csv", "caf\udce9.txt"])
    names = ["data/", "data/a.csv", "caf\udce9.txt", "data/b.csv", "log.txt"]
    assert [covers(entries, name) for name in names] == [True, True, True, False, False]


def test_many_names_become_patterns_that_spare_their_neighbours():
    flat = [f"{n}.png" for n in range(500)]
    nested = [name for n in range(500) for name in (f"cats/{n}/", f"cats/{n}/a.jpg")]
    entries = ["config.json"]
    for name in flat + nested:
        entries = with_names(entries, [name])
    assert entries == ["*.png", "cats/**", "config.json"]
    assert all(covers(entries, name) for name in flat + nested)
    assert not any(covers(entries, name) for name in ("log.json", "plots/a.png"))


def test_names_with_nothing_in_common_become_everything():
    entries = with_names([], [f"{n}/a" for n in range(MAX_ENTRIES + 1)])
    assert entries == with_names(entries, ["more"]) == ["**"]
    assert covers(entries, "any/thing")
