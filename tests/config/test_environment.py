import traceback

import pytest

from ditto_trio.config import DefaultModel, ProviderConfig, SandboxPolicy, load_config
from ditto_trio.contracts import ConfigError

ALLOW = "DITTO_SHARED_SANDBOX_ALLOW_"
LOCAL = "DITTO_SHARED_PROVIDER_LOCAL_"
ENABLED = {"DITTO_SHARED_PROVIDERS": "local", LOCAL + "BASE_URL": "http://127.0.0.1:1/v1/"}


def test_every_variable_is_read(tmp_path):
    config = load_config(
        env={
            **ENABLED,
            "DITTO_RUNTIME_ENV": "production",
            "DITTO_RUNTIME_WORKSPACE": str(tmp_path),
            LOCAL + "KIND": "Anthropic",
            LOCAL + "API_KEY": "SECRET\r\n",
            LOCAL + "MODEL": "small",
            "DITTO_WORKER_INFER_MODEL_PROVIDER": "local",
            "DITTO_WORKER_INFER_MODEL": "large",
            ALLOW + "READ": "TRUE",
            ALLOW + "WRITE": "false",
            ALLOW + "EXECUTE": "1",
            ALLOW + "TOOLS": "a, b,",
            ALLOW + "MCP": "*",
            ALLOW + "SKILLS": "c",
            ALLOW + "NETWORK": "HTTPS://Example.com:443/",
        }
    )
    assert (config.environment, config.workspace) == ("production", tmp_path)
    assert config.model == DefaultModel("local", "large")
    assert config.providers == {
        "local": ProviderConfig(
            kind="anthropic", base_url="http://127.0.0.1:1/v1", api_key="SECRET", model="small"
        )
    }
    assert config.sandbox == SandboxPolicy(
        read=True, execute=True, tools=["a", "b"], mcp=["*"], skills=["c"], network=["https://example.com"]
    )
    assert "SECRET" not in repr(config)


def test_the_process_environment_is_the_default_and_an_empty_variable_is_unset(monkeypatch):
    monkeypatch.setenv("DITTO_RUNTIME_ENV", "test")
    monkeypatch.setenv(ALLOW + "READ", "")
    assert (load_config().environment, load_config().sandbox.read) == ("test", False)


def test_vendors_need_only_their_name_and_get_no_network_permission():
    config = load_config(env={"DITTO_SHARED_PROVIDERS": "openai, anthropic,gemini"})
    assert [(provider.kind, provider.base_url) for provider in config.providers.values()] == [
        ("openai-compatible", "https://api.openai.com/v1"),
        ("anthropic", "https://api.anthropic.com/v1"),
        ("gemini", "https://generativelanguage.googleapis.com/v1beta"),
    ]
    assert config.sandbox == SandboxPolicy()


@pytest.mark.parametrize(
    ("variable", "value", "expected"),
    [
        (LOCAL + "BASE_URL", "", "set " + LOCAL + "BASE_URL"),
        (LOCAL + "BASE_URL", "localhost:8000", LOCAL + "BASE_URL must be a URL"),
        (LOCAL + "BASE_URL", "http://me:SECRET@host/v1", LOCAL + "BASE_URL must be a URL"),
        (LOCAL + "BASE_URL", "http://host/v1?key=SECRET", LOCAL + "BASE_URL must be a URL"),
        (LOCAL + "KIND", "SECRET", LOCAL + "KIND must be one of"),
        (LOCAL + "API_KEY", "SECRET\nSECRET", LOCAL + "API_KEY holds a character"),
        ("DITTO_SHARED_PROVIDERS", "local,LOCAL", "would both read"),
        ("DITTO_SHARED_PROVIDERS", "local other", "with commas between"),
        ("DITTO_WORKER_INFER_MODEL", "m", "Set both"),
        ("DITTO_WORKER_INFER_MODEL_PROVIDER", "local", "Set both"),
        (ALLOW + "READ", "maybe", ALLOW + "READ must be true or false"),
        (ALLOW + "TOOL", "a", "must end in one of"),
        (ALLOW + "NETWORK", "https://host/v1?key=SECRET", "an origin like https://host:"),
    ],
)
def test_a_wrong_variable_is_named_and_its_value_is_not(variable, value, expected):
    with pytest.raises(ConfigError) as raised:
        load_config(env={**ENABLED, variable: value})
    assert expected in str(raised.value)
    assert "SECRET" not in "".join(traceback.format_exception(raised.value))


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("DITTO_PROVIDERS", "DITTO_SHARED_PROVIDERS"),
        ("DITTO_PROVIDER_A_API_KEY", "DITTO_SHARED_PROVIDER_A_API_KEY"),
        ("DITTO_MODEL_PROVIDER", "DITTO_WORKER_INFER_MODEL_PROVIDER"),
        ("DITTO_ALLOW_TOOLS", "DITTO_SHARED_SANDBOX_ALLOW_TOOLS"),
        ("DITTO_TIMEOUT_MS", "runtime.timeoutMs"),
    ],
)
def test_legacy_variable_is_ignored_with_a_warning_that_names_todays(old, new):
    with pytest.warns(UserWarning, match=f"{old} is an old name.*{new}") as caught:
        assert load_config(env={old: "hunter2"}) == load_config(env={})
    assert "hunter2" not in str(caught[0].message)
