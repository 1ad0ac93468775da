"""No damage to a cache file can make up an outcome."""

from hypothesis import given
from strategies import mutations, thorough

from _torch_peer.evidence.cache import Cache
from _torch_peer.evidence.rules import Cause, Outcome


def test_a_mutated_cache_file_is_a_miss_or_unchanged(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_PEER_CACHE_DIR", str(tmp_path))
    entries = [
        (("a", "b"), Outcome(Cause.WRONG_BYTES, "why", checks=("ipc_open",), found_at=1.5)),
        (("b", "a"), Outcome(Cause.PASSED)),
    ]
    cache = Cache("0" * 32)
    cache.write(entries)
    (file,) = tmp_path.iterdir()
    assert cache.read() == entries

    @thorough
    @given(mutations(file.read_bytes()))
    def check(data):
        file.write_bytes(data)
        assert cache.read() in ([], entries)

    check()
