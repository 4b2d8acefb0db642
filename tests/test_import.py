import subprocess
import sys

import pytest

import ditto_trio
from ditto_trio.workers.memory import create_memory_worker

PROBE = """
import os, sys

opened, environment = [], dict(os.environ)
sys.addaudithook(lambda event, args: opened.append(str(args[0])) if event == "open" else None)
import ditto_trio

assert dict(os.environ) == environment
print(*(path for path in opened if not path.endswith(".py") and ".pyc" not in path and not path.isdigit()))
print(*sys.modules)
"""


def test_importing_reads_no_file_and_loads_no_heavy_library():
    files, modules = subprocess.check_output([sys.executable, "-c", PROBE], text=True).splitlines()
    assert files == ""
    assert "ditto_trio.runtime" in modules.split()
    heavy = {"httpx", "jsonschema", "numpy", "pydantic", "trio", "yaml", "ditto_trio.workers"}
    assert heavy.intersection(modules.split()) == set()


def test_the_factories_that_load_late_behave_like_other_names():
    assert ditto_trio.create_memory_worker is create_memory_worker
    assert set(ditto_trio.__all__) <= set(dir(ditto_trio))
    with pytest.raises(AttributeError, match="create_retrieval_worker"):
        _ = ditto_trio.create_retrieval_worker
