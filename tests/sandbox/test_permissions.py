import pytest

from ditto_trio.contracts import ConfigError, ContractError, PermissionDeniedError
from ditto_trio.sandbox import Sandbox, SandboxPolicy


@pytest.mark.parametrize("kind", ["read", "write", "execute", "tools", "mcp", "skills", "network"])
def test_everything_is_denied_by_default_and_the_denial_names_the_setting(kind):
    sandbox = Sandbox(".")
    assert not sandbox.allows(kind, "https://example.com")
    with pytest.raises(PermissionDeniedError, match=rf"SandboxPolicy\({kind}=.*ALLOW_{kind.upper()}="):
        sandbox.require(kind, "https://example.com")


def test_names_match_exactly_or_by_star_and_are_copied():
    names = ["inspect"]
    sandbox = Sandbox(".", SandboxPolicy(tools=names, mcp=["*"]))
    names.append("later")
    sandbox.require("tools", "inspect")
    assert sandbox.allows("mcp", "any")
    assert not any(sandbox.allows("tools", name) for name in ("later", "Inspect", "insp", "*", ""))
    assert sandbox.workspace.is_absolute()


@pytest.mark.parametrize(
    ("url", "allowed"),
    [
        ("https://example.com", True),
        ("HTTPS://EXAMPLE.com:443/v1?q=1", True),
        ("http://[::1]:8000/v1", True),
        ("http://example.com", False),
        ("https://example.com:8443", False),
        ("https://example.com.other.test", False),
        ("https://example.com@other.test", False),
        ("https://other.test\\@example.com", False),
        ("example.com", False),
    ],
)
def test_the_network_permission_compares_origins(url, allowed):
    policy = SandboxPolicy(network=["https://example.com/", "http://[::1]:8000"])
    assert Sandbox(".", policy).allows("network", url) is allowed


def test_a_network_denial_quotes_only_the_origin():
    with pytest.raises(PermissionDeniedError, match=r"ALLOW_NETWORK=https://example\.com\.$"):
        Sandbox(".").require("network", "https://example.com/v1?key=SECRET")


@pytest.mark.parametrize(
    "options",
    [{"read": "false"}, {"tools": "abc"}, {"tools": True}, {"mcp": [""]}, {"network": ["example.com"]}],
)
def test_a_wrong_policy_is_refused(options):
    with pytest.raises(ConfigError):
        SandboxPolicy(**options)


def test_a_mapping_is_not_a_policy_and_a_typo_is_not_a_permission():
    with pytest.raises(ConfigError, match="SandboxPolicy"):
        Sandbox(".", {"read": True})
    with pytest.raises(ContractError, match="not a permission"):
        Sandbox(".").allows("tool", "a")
