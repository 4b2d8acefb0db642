import pytest

from ditto_trio.config import RuntimeConfig, load_config
from ditto_trio.contracts import ConfigError, PermissionDeniedError
from ditto_trio.runtime import Runtime
from ditto_trio.sandbox import SandboxPolicy, create_local_sandbox_executor
from ditto_trio.workers.interaction import create_interaction_worker, create_read_only_command_tools
from tests.support.programs import require_program
from tests.support.tool_calls import call

pytestmark = pytest.mark.anyio

TOOLS = create_read_only_command_tools()
NAMES = [tool.name for tool in TOOLS]


@pytest.fixture
def root(tmp_path):
    root = tmp_path / "work"
    (root / "docs").mkdir(parents=True)
    (root / "docs/a.txt").write_text("10 b\n9 A\n9 a\n")
    (tmp_path / "secret").write_text("SECRET\n")
    (root / "out").symlink_to(tmp_path)
    return root


def shell(root, *, tools=TOOLS, config=None, execute=True, **limits):
    return Runtime(
        workers=[create_interaction_worker(tools=tools)],
        config=config or RuntimeConfig(workspace=root),
        sandbox=SandboxPolicy(tools=NAMES, execute=execute),
        sandbox_executor=create_local_sandbox_executor(commands=NAMES, timeout=60, **limits),
    )


async def test_each_command_does_what_its_arguments_say(root):
    file = {"path": "docs/a.txt"}
    async with shell(root) as runtime:
        for name, arguments, expected in [
            ("grep", {"pattern": "a", "paths": ["docs/a.txt"], "ignoreCase": True}, "2:9 A 3:9 a"),
            ("grep", {"pattern": "b", "paths": ["docs"], "recursive": True}, "docs/a.txt:1:10 b"),
            ("ls", {}, "docs out"),
            ("ls", {"path": "docs", "all": True}, ". .. a.txt"),
            ("cat", file, "10 b 9 A 9 a"),
            ("find", {"name": "*.txt", "type": "file"}, "./docs/a.txt"),
            ("find", {"maxDepth": 0}, "."),
            ("head", {**file, "lines": 1.0}, "10 b"),
            ("tail", {**file, "lines": 1}, "9 a"),
            ("wc", {**file, "metric": "words"}, "6 docs/a.txt"),
            ("sort", {**file, "numeric": True, "reverse": True}, "10 b 9 a 9 A"),
            ("uniq", {**file, "count": True, "ignoreCase": True}, "1 10 b 2 9 A"),
            ("cut", {**file, "fields": "2-", "delimiter": " "}, "b A a"),
            ("pwd", {}, str(root)),
        ]:
            result = await call(runtime, name, **arguments)
            assert (result.status, result.content.split()) == ("success", expected.split())
        assert "13" in (await call(runtime, "stat", **file)).content.split()
        assert (await call(runtime, "du", path="docs")).content.split()[1:] == ["docs"]


async def test_file_names_the_kind_of_data(root):
    require_program("file")
    async with shell(root) as runtime:
        assert "text" in (await call(runtime, "file", path="docs/a.txt")).content


async def test_no_path_leaves_the_workspace(root):
    async with shell(root) as runtime:
        for path in ("../secret", str(root.parent / "secret"), "docs//a.txt", "a\\b", "a\nb", " "):
            assert (await call(runtime, "cat", path=path)).error.code == "INVALID_ARGUMENTS"
        for name, arguments in [
            ("cat", {"path": "out/secret"}),
            ("ls", {"path": "out"}),
            ("grep", {"pattern": "S", "paths": ["docs/a.txt", "out/secret"]}),
        ]:
            assert (await call(runtime, name, **arguments)).error.code == "PATH_OUTSIDE_WORKSPACE"
        searched = await call(runtime, "grep", pattern="SECRET", paths=["."], recursive=True)
        assert (searched.error.code, searched.structured_content["exitCode"]) == ("COMMAND_EXIT_NONZERO", 1)
        for name in ("find", "du"):
            assert "out/" not in (await call(runtime, name, path=".", maxDepth=9)).content


async def test_a_value_never_becomes_an_option(root):
    for name in ("-delete", "-", "!"):
        (root / name).write_text("--version\n")
    async with shell(root) as runtime:
        for name in ("-delete", "!"):
            assert (await call(runtime, "find", path=name)).content == f"./{name}\n"
        assert (await call(runtime, "grep", pattern="--version", paths=["-"])).content == "1:--version\n"
        assert (await call(runtime, "sort", path="-", output="x")).error.code == "INVALID_ARGUMENTS"


async def test_output_is_cut_at_a_line_or_a_whole_character_and_an_option_beats_the_file(root):
    (root / "ditto.yaml").write_text("workers: {interaction: {commands: {maxEntries: 2, maxOutputBytes: 1}}}")
    config = load_config(root / "ditto.yaml", {"DITTO_RUNTIME_WORKSPACE": str(root)})
    async with shell(
        root, config=config, tools=create_read_only_command_tools(max_output_bytes=5)
    ) as runtime:
        for text, kept in [("a\nb\nc", "a\nb\n"), ("a\nb\n", "a\nb\n"), ("ééé", "éé")]:
            (root / "text").write_bytes(text.encode())
            result = await call(runtime, "cat", path="text")
            assert (result.content, result.structured_content["truncated"]) == (kept, kept != text)
    with pytest.raises(ConfigError, match="max_entries"):
        create_read_only_command_tools(max_entries=10_001)


async def test_the_executors_limit_is_a_failed_result_and_a_denial_raises(root):
    async with shell(root, max_output_bytes=3) as runtime:
        assert (await call(runtime, "cat", path="docs/a.txt")).error.code == "COMMAND_OUTPUT_LIMIT"
    async with shell(root, execute=False) as runtime:
        with pytest.raises(PermissionDeniedError, match="execute"):
            await call(runtime, "pwd")
