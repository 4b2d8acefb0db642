import math
import traceback
from dataclasses import FrozenInstanceError, replace
from operator import attrgetter
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ditto_trio.config import RuntimeConfig, load_config
from ditto_trio.contracts import ConfigError

EVERY_KEY = Path(__file__).with_name("every_key.yaml")
ENV = {"DITTO_SHARED_PROVIDERS": "my-llm", "DITTO_SHARED_PROVIDER_MY_LLM_BASE_URL": "http://127.0.0.1:1/v1"}

DEFAULT_AND_LOADED = {
    "timeout": (30, 1.5),
    "max_turns": (8, 3),
    "graph_concurrency": (math.inf, 4),
    "loop_max_iterations": (32, 5),
    "react.max_action_calls": (16, 0),
    "react.max_total_tokens": (math.inf, 9000),
    "sandbox_execution.timeout": (5, 0.25),
    "sandbox_execution.max_output_bytes": (65536, 1024),
    "infer.generation.max_tokens": (None, 100),
    "infer.generation.temperature": (None, 0.5),
    "infer.generation.top_p": (None, 0.9),
    "infer.generation.top_k": (None, 40),
    "infer.generation.stop": (None, ("END", "42")),
    "infer.generation.seed": (None, -7),
    "infer.constraints.max_steps": (16, 6),
    "infer.constraints.max_total_tokens": (math.inf, 800),
    "infer.constraints.timeout": (math.inf, 2),
    "infer.strategies.cot.rounds": (2, 3),
    "infer.strategies.long_cot.rounds": (4, 9),
    "infer.strategies.tot.breadth": (3, 4),
    "infer.strategies.tot.depth": (2, 5),
    "infer.strategies.tot.beam_width": (2, 3),
    "infer.strategies.got.breadth": (3, 6),
    "infer.strategies.got.depth": (2, 7),
    "infer.strategies.self_consistency.candidates": (3, 5),
    "infer.deliberate.mode": ("select", "debate"),
    "infer.deliberate.select_count": (1, 2),
    "infer.deliberate.generation.temperature": (None, 0),
    "context.policy.max_inline_bytes": (65536, 2048),
    "context.policy.max_items": (256, 12),
    "context.policy.max_tokens": (math.inf, 4000),
    "context.policy.duplicate": ("replace", "keep-first"),
    "context.policy.missing_removal": ("ignore", "reject"),
    "context.cache.ttl": (3600, 60),
    "context.cache.key_prefix": ("ditto:context:", "app:"),
    "context.local_cache.ttl": (3600, 30),
    "context.local_cache.max_entries": (1000, 10),
    "context.queue.max_pending": (1024, 8),
    "memory.query_limit": (100, 20),
    "memory.search_limit": (10, 2),
    "interaction.commands.max_entries": (1000, 7),
    "interaction.commands.max_output_bytes": (65536, 700),
    "interaction.commands.max_error_bytes": (8192, 70),
    "interaction.web_search.timeout": (30, 4),
    "interaction.web_search.max_response_bytes": (1048576, 5000),
    "retrieval.search_limit": (10, 3),
    "retrieval.embedding.batch_size": (64, 16),
    "retrieval.hybrid.candidate_limit": (100, 30),
    "retrieval.hybrid.rrf_k": (60, 10),
    "retrieval.rerank.candidate_limit": (100, 40),
}


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    path = tmp_path_factory.mktemp("config") / "ditto.yaml"

    def load(content):
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return load_config(path, ENV)

    return load


def test_every_key_has_its_default_and_can_be_set():
    default, loaded = RuntimeConfig(), load_config(EVERY_KEY, ENV)
    found = {key: (attrgetter(key)(default), attrgetter(key)(loaded)) for key in DEFAULT_AND_LOADED}
    assert found == DEFAULT_AND_LOADED


def test_a_provider_entry_tunes_a_provider_but_enables_none():
    provider = load_config(EVERY_KEY, ENV).providers["my-llm"]
    assert (provider.max_tokens_field, provider.max_retries, provider.idle_timeout) == ("max_tokens", 5, 7)
    assert (provider.requests_per_minute, provider.dialect["vendor"]) == (30, "mistral")
    assert provider.options == {"user": "Zoë", "thinking": {"enabled": False, "budget": 1000}}
    assert load_config(EVERY_KEY, {}).providers == {}


def test_without_a_path_no_file_is_read(tmp_path, monkeypatch):
    (tmp_path / "ditto.yaml").write_text("runtime: {maxTurns: 1}")
    monkeypatch.chdir(tmp_path)
    assert load_config(env={}) == replace(RuntimeConfig(), workspace=tmp_path)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows_gives_the_same_result(load, encoding):
    text = EVERY_KEY.read_text(encoding="utf-8").replace("\n", "\r\n")
    assert load(text.encode(encoding)) == load_config(EVERY_KEY, ENV)


@pytest.mark.parametrize(
    "text", ["", "\ufeff", "# nothing\n\n", "---\n", "runtime:\n  # maxTurns: 1\n", "runtime:\n  maxTurns:\n"]
)
def test_a_file_that_sets_nothing_gives_the_defaults(load, text):
    assert load(text) == load_config(env=ENV)


def test_values_are_read_as_people_write_them(load):
    config = load(
        "runtime: {timeoutMs: 30_000, maxTurns: 010, loopMaxIterations: 1e3, graphConcurrency: .inf}\n"
        "workers:\n  infer:\n    generation: &same {stop: [no, 1:30]}\n"
        "    deliberate: {mode: Merge, generation: *same}\n"
    )
    assert (config.timeout, config.max_turns, config.loop_max_iterations) == (30, 10, 1000)
    assert config.graph_concurrency == math.inf
    assert (config.infer.deliberate.mode, config.infer.deliberate.generation.stop) == (
        "merge",
        ("no", "1:30"),
    )


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (
            "runtime:\n  react:\n    graphConcurrency: 2",
            "line 3: runtime.react.graphConcurrency is not a setting. Did you mean runtime.graphConcurrency?",
        ),
        ("runtime:\n  maxTurns:\n    graphConcurrency: 2", "Did you mean runtime.graphConcurrency?"),
        ("graphConcurrency: 2", "Did you mean runtime.graphConcurrency?"),
        ("runtime: {graph_concurrency: 2}", "Did you mean runtime.graphConcurrency?"),
        ("runtime: {sandbox: {timeout: 2}}", "Did you mean runtime.sandbox.timeoutMs?"),
        ("Runtime: {}", "Did you mean runtime?"),
        ("shared: {providers: {a: {retries: 1}}}", "Did you mean shared.providers.<name>.maxRetries?"),
        ("workers: {memory: {zzz: 1}}", "The keys here are queryLimit, searchLimit."),
        ("runtime: {sandbox: {read: true}}", "DITTO_SHARED_SANDBOX_ALLOW_READ"),
        ("runtime:\n  maxTurns: 1\n  maxTurns: 2", "line 3: runtime.maxTurns is already set on line 2"),
        ("runtime: {maxTurns: 0}", "runtime.maxTurns must be a whole number of at least 1"),
        ("runtime: {maxTurns: true}", "must be a whole number"),
        ("runtime: {maxTurns: 1.5}", "must be a whole number"),
        ("runtime: {timeoutMs: 30s}", "runtime.timeoutMs must be a whole number from 1 to 2147483647"),
        ("runtime: {maxTurns: '3'}", "Remove the quotes."),
        ("runtime:\n  maxTurns: ${TURNS}", "Variables are not expanded"),
        ("workers: {infer: {generation: {temperature: .nan}}}", "must be a number from 0 to 2"),
        ("workers: {context: {policy: {duplicate: keep}}}", "one of replace, keep-first, reject"),
        ("shared: {providers: {a: {options: {x: .inf}}}}", "options must be a mapping of JSON values"),
        ("- runtime", "the file must be a mapping"),
        ("runtime:\n\tmaxTurns: 1", "line 2: not valid YAML"),
        ("runtime:\n  maxTurns:\xa01\n  timeoutMs: 1", "no-break spaces"),
        ("runtime: {}\n---\nworkers: {}", "single document"),
        ("runtime: {<<: {maxTurns: 1}}", "In place of a merge"),
        ("# é".encode("latin-1"), "Save it as UTF-8"),
    ],
)
def test_a_mistake_names_the_file_the_key_and_the_fix(load, text, expected):
    with pytest.raises(ConfigError, match=r"ditto\.yaml") as raised:
        load(text)
    assert expected in str(raised.value)


@pytest.mark.parametrize(
    "text",
    [
        "shared: {providers: {a: {apiKey: SECRET}}}",
        "shared: {providers: {a: {options: {api_key: SECRET}}}}",
        "shared: {providers: {a: {options: {headers: {Authorization: SECRET}}}}}",
        "runtime: {maxTurns: SECRET}",
        "key: 'SECRET",
    ],
)
def test_a_credential_is_refused_and_never_quoted(load, text):
    with pytest.raises(ConfigError) as raised:
        load(text)
    assert "SECRET" not in "".join(traceback.format_exception(raised.value))


def test_oversized_files_alias_bombs_and_deep_nesting_are_refused(load):
    layers = "".join(f", a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]" for n in range(30))
    for options, expected in [
        (f"a0: &a0 [x]{layers}", "aliases expanded"),
        ("a: &a [*a]", "refers to itself"),
        ("a: " + "[" * 600 + "]" * 600, "nested too deeply"),
        ("a: " + "x" * 200_000, "over 128 KiB"),
    ]:
        with pytest.raises(ConfigError, match=expected):
            load("shared: {providers: {a: {options: {" + options + "}}}}")


def test_a_missing_file_or_a_folder_is_named(tmp_path):
    for path in (tmp_path / "absent.yaml", tmp_path):
        with pytest.raises(ConfigError, match=path.name):
            load_config(path, {})


PIECES = ["runtime", "maxTurns", "shared", "providers", "options", ": ", "\n", "  ", "1", "&a ", "*a", "!!x "]


@given(st.lists(st.sampled_from([*PIECES, *"[]{},'\"|?-#", '"\\U99999999"']), max_size=14).map("".join))
def test_any_text_loads_or_raises_a_config_error(load, text):
    try:
        assert isinstance(load(text), RuntimeConfig)
    except ConfigError as error:
        assert "ditto.yaml" in str(error)


def test_the_configuration_is_frozen_and_checked_when_made_in_code():
    config = RuntimeConfig(workspace="data")
    assert config.workspace == Path("data")
    with pytest.raises(FrozenInstanceError):
        config.timeout = 1
    with pytest.raises(AttributeError, match="frozen"):
        config.context.policy.max_items = 1
    with pytest.raises(ConfigError, match="graph_concurrency must be"):
        RuntimeConfig(graph_concurrency=0)
