import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from mcu_core.base.errors import SimulationError
from mcu_simulators.firmware.cache import cache_folder, cached, digest, prune
from mcu_simulators.firmware.compiler import Compiler

KEY = digest(["key"])
needs_cc = pytest.mark.skipif(not shutil.which("cc"), reason="no host C compiler")


@pytest.fixture(autouse=True)
def private_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("MCU_CACHE", str(tmp_path / "cache"))


def test_a_damaged_entry_is_made_again():
    assert cached(KEY, lambda: b"first") == cached(KEY, lambda: b"second") == b"first"
    (entry,) = cache_folder().iterdir()
    entry.write_bytes(entry.read_bytes()[:-1])
    assert cached(KEY, lambda: b"third") == b"third"


def test_an_unusable_folder_only_costs_time(tmp_path):
    (tmp_path / "cache").write_text("a file")
    assert [cached(KEY, lambda x=x: x) for x in (b"a", b"b")] == [b"a", b"b"]


def test_parallel_writers_agree():
    data = bytes(range(256)) * 4096
    with ThreadPoolExecutor(8) as pool:
        assert set(pool.map(lambda _: cached(KEY, lambda: data), range(32))) == {data}
    assert len(list(cache_folder().iterdir())) == 1


def test_pruning_keeps_the_recently_used():
    keys = [digest([name]) for name in "abc"]
    for age, key in enumerate(keys):
        cached(key, lambda: bytes(1000))
        os.utime(cache_folder() / f"{key}.entry", (age, age))
    cached(keys[0], bytes)
    prune(2500)
    assert {path.stem for path in cache_folder().iterdir()} == {keys[0], keys[2]}


@needs_cc
def test_an_object_depends_on_its_flags_and_included_files_only():
    compiler = Compiler("cc", ())
    files = {
        "c/a.c": b'#include "b.h"\nint x = X;',
        "c/b.h": b'#include "c.h"',
        "c/c.h": b"#define X 1",
    }
    first = compiler.compile(files)
    assert compiler.compile({**files, "c/other.h": b""}) == first
    assert len(list(cache_folder().iterdir())) == 1
    assert compiler.compile({**files, "c/c.h": b"#define X 2"}) != first
    assert compiler.with_flags("-Dx=y").compile(files) != first


@needs_cc
def test_a_file_outside_the_bundle_is_refused(tmp_path):
    with pytest.raises(SimulationError, match="outside itself"):
        Compiler("cc", ()).compile({str(tmp_path / "a.c"): b""})
    assert not (tmp_path / "a.c").exists()
