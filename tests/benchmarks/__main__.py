"""Run the benchmarks that are named, or all of them, each in a process of its own."""

import subprocess
import sys

BENCHMARKS = [
    "agent",
    "steps",
    "stopping",
    "scaling",
    "context_size",
    "vector_search",
    "model_concurrency",
    "checkpoints",
    "jobs",
    "transports",
    "agent_files",
]

names = sys.argv[1:] or BENCHMARKS
if unknown := set(names) - set(BENCHMARKS):
    sys.exit(f"There is no benchmark {min(unknown)!r}. Choose from: {', '.join(BENCHMARKS)}.")
for name in names:
    print(f"\n## {name}\n", flush=True)
    subprocess.run([sys.executable, "-m", f"{__package__}.{name}"], check=True)
