"""The project's commands. Plain `nox` runs the tests; docs/contributing.md describes the rest."""

import re
import sys
from pathlib import Path

import nox

nox.needs_version = ">=2025.2.9"
nox.options.sessions = ["tests"]
nox.options.default_venv_backend = "uv|virtualenv"

PROJECT = nox.project.load_toml("pyproject.toml")
EXTRAS = PROJECT["project"]["optional-dependencies"]
EVERYTHING = f".[{','.join(EXTRAS)}]"


def _install(session, *groups):
    session.install("-e", EVERYTHING, *nox.project.dependency_groups(PROJECT, *groups))


def _run_tests(session):
    session.run("pytest", *(session.posargs or ["--numprocesses=auto", "--dist=worksteal"]))


@nox.session
def tests(session):
    """Run the tests. Arguments after `--` go to pytest."""
    _install(session, "test")
    _run_tests(session)


@nox.session(python=nox.project.python_versions(PROJECT))
def pythons(session):
    """Run the tests on each supported Python."""
    _install(session, "test")
    _run_tests(session)


@nox.session(python="3.11")
def lowest(session):
    """Run the tests with the oldest version that each dependency is declared to work with."""
    declared = [*PROJECT["project"]["dependencies"], *(each for extra in EXTRAS.values() for each in extra)]
    pins = [requirement.replace(">=", "==") for requirement in declared]
    session.install("-e", EVERYTHING, *pins, *nox.project.dependency_groups(PROJECT, "test"))
    _run_tests(session)


@nox.session
def lint(session):
    """Check style, types and the direction of imports."""
    _install(session, "lint")
    session.run("ruff", "check")
    session.run("ruff", "format", "--check")
    session.run("mypy", "--strict", "ditto_trio")
    session.run("lint-imports")


@nox.session
def live(session):
    """Test against a real language model and a real embedding model, which it downloads once."""
    _install(session, "test", "live")
    session.run("pytest", "-m", "live", "-n", "2", "--dist=loadgroup", "tests/live", *session.posargs)


@nox.session
def docs(session):
    """Build the manual into build/docs, and fail on any warning."""
    _install(session, "docs")
    session.run("sphinx-build", "--fail-on-warning", "--fresh-env", "--quiet", "docs", "build/docs")


@nox.session
def bench(session):
    """Measure, beside other runtimes. Name benchmarks after `--` to run only those."""
    _install(session, "test", "bench")
    session.run("python", "-m", "tests.benchmarks", *session.posargs)


@nox.session
def soak(session):
    """Put 1,000,000 troubled runs through every placement, and look for leaks."""
    _install(session, "test")
    session.run("python", "-m", "tests.soak", *session.posargs)


@nox.session
def packaging(session):
    """Use the package as a user would: from a wheel, from git, and with each extra alone."""
    root, scratch = Path.cwd(), Path(session.create_tmp()).resolve()
    session.install("uv")
    session.run("uv", "build", "--quiet", "--out-dir", scratch)  # the wheel is built from the sdist
    (wheel,) = scratch.glob("*.whl")
    first_program = re.search(r"```python\n(.*?)```", (root / "docs/tutorial.md").read_text("utf-8"), re.S)[1]
    libraries = {"cost": "genai_prices", "cron": "cronsim", "server": "hypercorn", "vector": "numpy"}
    importers = {name: f"import {libraries.get(name, f'ditto_trio.adapters.{name}')}" for name in EXTRAS}
    trials = [(str(wheel), first_program), (f"git+{root.as_uri()}", first_program)]
    trials += [(f"{wheel}[{extra}]", importers[extra]) for extra in EXTRAS]

    session.chdir(scratch)  # so that the checkout cannot be imported by accident
    for requirement, program in trials:
        session.run("uv", "venv", "--quiet", "--clear", "--python", sys.executable, "env")
        session.run("uv", "pip", "install", "--quiet", "--python", "env/bin/python", requirement)
        session.run("env/bin/python", "-c", program, external=True, log=False)
        session.run("env/bin/ditto-trio", "--help", external=True, silent=True)
