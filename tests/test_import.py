import subprocess
import sys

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
    heavy = {"httpx", "jsonschema", "numpy", "pydantic", "trio", "yaml", "ditto_trio.workers.retrieval"}
    assert heavy.intersection(modules.split()) == set()
