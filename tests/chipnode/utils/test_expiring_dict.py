from chipnode.utils.expiring_dict import ExpiringDict


def test_evict_removes_entries_older_than_timeout():
    table = ExpiringDict(timeout_s=5)
    for now, key in enumerate("abc"):
        table.put(key, key.upper(), now)
    assert table.touch("a", 3) == "A"
    assert table["b"] == "B"
    assert table.evict(6) == []
    assert table.evict(7.5) == ["B", "C"]
    assert dict(table) == {"a": "A"}


def test_evict_removes_least_recently_updated_beyond_max_size():
    table = ExpiringDict(max_size=2)
    for value, key in enumerate("abca"):
        table.put(key, value)
    assert table.evict(1e9) == [1]
    assert table.pop_oldest() == ("c", 2)


def test_touch_and_pop_return_none_for_absent_key():
    table = ExpiringDict()
    table.put("a", 1)
    assert [table.pop("a"), table.pop("a"), table.touch("a"), len(table)] == [1, None, None, 0]
