from pixserve.handlers.host import memory


def test_a_clips_heap_is_released_only_once_it_has_grown(monkeypatch):
    released, sizes = [], [100, 300, 290, 294, 280, 297, 290, 291]
    monkeypatch.setattr(memory, "_settled_bytes", 0)
    monkeypatch.setattr(memory, "release_freed_memory", lambda: released.append(sizes[0]))
    monkeypatch.setattr(memory, "_resident_bytes", lambda: sizes[0])
    while sizes:
        memory.release_if_grown()
        del sizes[0]
    assert released == [300, 297]
