"""`ditto.yaml` and the environment, as a frozen `RuntimeConfig`."""

from ._load import load_config
from ._policy import SandboxPolicy
from ._settings import DefaultModel, ProviderConfig, RuntimeConfig

__all__ = ["DefaultModel", "ProviderConfig", "RuntimeConfig", "SandboxPolicy", "load_config"]
