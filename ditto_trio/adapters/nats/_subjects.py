"""The subjects that callers and workers meet on. A name never acts as a wildcard."""

import hashlib
import re
import uuid
from urllib.parse import quote

from ditto_trio.contracts import ConfigError
from ditto_trio.runtime import WorkerAddress

ANYWHERE = "*"  # the host and process in the address of whichever replica NATS picks
QUEUE = "ditto"


class Subjects:
    def __init__(self, prefix: str) -> None:
        if not isinstance(prefix, str) or not re.fullmatch(
            r"[\w-]{1,64}(\.[\w-]{1,64}){0,7}", prefix, re.ASCII
        ):
            raise ConfigError(f"prefix must be words joined by dots, like 'acme.staging', not {prefix!r}.")
        self._prefix = prefix
        self.cancels = f"{prefix}.cancel"

    def node(self, name: str) -> str:
        return f"{self._prefix}.node.{_tokens(name)}"

    def process(self, host_id: str, process_id: str) -> str:
        return f"{self._prefix}.process.{_tokens(host_id)}.{_tokens(process_id)}"

    def new_replica(self) -> str:
        """Give a subject for one server alone. During a restart, two may have one host and process."""
        return f"{self._prefix}.replica.{uuid.uuid4().hex}"

    def call(self, node: str, target: WorkerAddress) -> str:
        if target.process_id == ANYWHERE:
            return self.node(node)
        return self.process(target.host_id, target.process_id)

    def event(self, type: str) -> str:
        return f"{self._prefix}.event.{_tokens(type)}"


def _tokens(name: str) -> str:
    text = ".".join(quote(part, safe="", errors="surrogatepass") or "%" for part in name.split("."))
    # The server hangs up on a very long subject.
    return text if len(text) <= 256 else hashlib.sha256(text.encode()).hexdigest()
