import asyncio
import os
import signal
import subprocess
import sys

import anyio
import pytest

from ditto_trio.contracts import ConfigError, ContractError, PermissionDeniedError
from ditto_trio.sandbox import (
    CommandResult,
    Sandbox,
    SandboxError,
    SandboxPolicy,
    create_local_sandbox_executor,
)
from tests.support.interaction import cancel_when, is_running, line_in

pytestmark = pytest.mark.anyio

# The real program ignores SIGTERM and holds the wrapper's pipes.
WRAPPER = "trap '' TERM; sleep 300 & echo $! > pid; "


@pytest.fixture
def make(tmp_path):
    def make(*, commands=("sh", "printf", "env"), timeout=60, **options):
        executor = create_local_sandbox_executor(commands=commands, timeout=timeout, **options)
        return Sandbox(tmp_path, SandboxPolicy(execute=True), executor)

    return make


async def test_arguments_stay_literal(make):
    result = await make().run("printf", ["%s", "$(uname); * stays"])
    assert result == CommandResult(stdout="$(uname); * stays", stderr="", exit_code=0)


async def test_a_command_runs_in_the_workspace_with_no_input_and_may_fail(make, tmp_path):
    result = await make().run("sh", ["-c", r"cat; pwd; printf '\377' >&2; exit 3"])
    assert result == CommandResult(stdout=f"{tmp_path}\n", stderr="\ufffd", exit_code=3)
    assert (await make().run("sh", ["-c", "kill -9 $$"])).exit_code == -9


async def test_only_the_given_variables_are_passed_and_options_are_copied(make, monkeypatch):
    monkeypatch.setenv("API_KEY", "secret")
    env, commands = {"A": "1"}, ["env"]
    sandbox = make(env=env, commands=commands)
    env["B"] = "2"
    commands.append("sh")
    assert (await sandbox.run("env")).stdout.split() == ["PATH=/usr/bin:/bin", "A=1"]
    for command in ("sh", "/usr/bin/env"):
        with pytest.raises(PermissionDeniedError, match="commands="):
            await sandbox.run(command)


async def test_running_needs_the_permission_an_executor_and_a_list_of_arguments(make, tmp_path):
    with pytest.raises(PermissionDeniedError, match="execute=True"):
        await Sandbox(tmp_path, None, create_local_sandbox_executor(commands=["env"])).run("env")
    with pytest.raises(PermissionDeniedError, match="no executor"):
        await Sandbox(tmp_path, SandboxPolicy(execute=True)).run("env")
    with pytest.raises(ContractError, match="list of strings"):
        await make().run("printf", "abc")


@pytest.mark.parametrize(
    "options",
    [
        {"commands": "sh"},
        {"commands": ["./tool"]},
        {"timeout": 0},
        {"max_output_bytes": 2**24 + 1},
        {"env": {"A": 1}},
    ],
)
def test_wrong_options_are_refused(make, options):
    with pytest.raises(ConfigError):
        make(**options)


@pytest.mark.parametrize("anyio_backend", ["trio", "asyncio", ("asyncio", {"use_uvloop": True})])
@pytest.mark.parametrize(("command", "args"), [("no-such-program", []), ("env", ["\0"])])
async def test_a_command_that_cannot_start_raises_and_leaks_no_pipe(make, command, args):
    await make().run("env")
    before = len(os.listdir("/dev/fd"))
    with pytest.raises(SandboxError) as raised:
        await make(commands=[command]).run(command, args)
    assert raised.value.code == "COMMAND_NOT_STARTED"
    assert len(os.listdir("/dev/fd")) <= before


async def test_the_output_limit_counts_the_bytes_of_both_streams(make):
    script = ["-c", "printf é; printf é >&2"]
    assert (await make(max_output_bytes=4).run("sh", script)).stdout == "é"
    with pytest.raises(SandboxError, match="over 3 bytes"):
        await make(max_output_bytes=3).run("sh", script)


async def test_output_larger_than_a_pipe_arrives_whole(make):
    script = "head -c 300000 /dev/zero >&2; head -c 300000 /dev/zero"
    result = await make(max_output_bytes=600_000).run("sh", ["-c", script])
    assert result.stdout == result.stderr == "\0" * 300_000


@pytest.mark.parametrize(
    ("rest", "timeout", "code"), [("wait", 1, "COMMAND_TIMEOUT"), ("yes", 60, "COMMAND_OUTPUT_LIMIT")]
)
async def test_a_limit_ends_the_whole_group(make, tmp_path, rest, timeout, code):
    with pytest.raises(SandboxError) as raised:
        await make(timeout=timeout).run("sh", ["-c", WRAPPER + rest])
    assert raised.value.code == code
    assert not is_running(await line_in(tmp_path / "pid"))


async def test_a_cancel_ends_the_whole_group(make, tmp_path):
    await cancel_when(lambda: line_in(tmp_path / "pid"), lambda: make().run("sh", ["-c", WRAPPER + "wait"]))
    assert not is_running(await line_in(tmp_path / "pid"))


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_repeated_native_cancels_end_the_whole_group(make, tmp_path):
    task = asyncio.create_task(make().run("sh", ["-c", WRAPPER + "wait"]))
    pid = await line_in(tmp_path / "pid")
    while task.cancel():  # noqa: ASYNC110
        await asyncio.sleep(0.001)
    assert task.cancelled()
    assert not is_running(pid)


async def test_what_a_finished_wrapper_leaves_behind_is_ended(make, tmp_path):
    result = await make().run("sh", ["-c", WRAPPER + "echo done"])
    assert (result.stdout, result.exit_code) == ("done\n", 0)
    assert not is_running(await line_in(tmp_path / "pid"))


async def test_a_process_that_left_the_group_cannot_hold_the_call_up(make):
    script = "import subprocess; print(subprocess.Popen(['sleep', '300'], start_new_session=True).pid)"
    result = await make(commands=[sys.executable]).run(sys.executable, ["-ISc", script])
    os.kill(int(result.stdout), signal.SIGKILL)
    assert result.exit_code == 0


async def test_nothing_starts_in_a_cancelled_scope(make, tmp_path):
    with anyio.CancelScope() as scope:
        scope.cancel()
        await make().run("sh", ["-c", "touch ran"])
    assert scope.cancelled_caught
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("backend", ["trio", "asyncio"])
def test_ctrl_c_ends_the_command_and_is_not_wrapped(tmp_path, backend):
    program = f"""
import anyio, signal
from ditto_trio.sandbox import *
signal.signal(signal.SIGINT, signal.default_int_handler)
executor = create_local_sandbox_executor(commands=["sh"], timeout=60)
sandbox = Sandbox(".", SandboxPolicy(execute=True), executor)
try:
    anyio.run(sandbox.run, "sh", ["-c", {WRAPPER + "kill -INT $PPID; wait"!r}], backend={backend!r})
except KeyboardInterrupt:
    print("interrupted")
"""
    ran = subprocess.run([sys.executable, "-c", program], cwd=tmp_path, capture_output=True, text=True)
    assert (ran.stdout, ran.stderr) == ("interrupted\n", "")
    assert not is_running((tmp_path / "pid").read_text().strip())
