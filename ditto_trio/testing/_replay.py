"""A model provider that records real calls in a file, and plays them again."""

import json
import os
import re
import threading
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path

import anyio.lowlevel

from ditto_trio._support.canonical import canonical_json, digest
from ditto_trio._support.messages import is_media
from ditto_trio._support.text import well_formed
from ditto_trio._support.waiting import in_thread
from ditto_trio.contracts import ConfigError, ContractError, JsonObject, JsonValue, from_json, to_json
from ditto_trio.workers.infer import InferError, ModelProvider, Models, Report, SampleInput, SampleOutput

_VERSION = 1
_SECRET_NAME = re.compile(r"(KEY|TOKEN|SECRET|PASSWORD)$")
_SHORTEST_SECRET = 8  # a shorter value, such as "test", would be found in ordinary text


class ReplayProvider:
    """Answers each request with the reply that the JSON file at `path` has for it, with its deltas.

    A request that the file lacks goes to `record`, which is `"vendor:model"`, a provider or a list of those,
    and is added. Without `record` it fails as NOT_RECORDED, saying how it differs from the nearest one. A
    request that was recorded several times gets its replies in order. Failures are not recorded.

    Requests are matched by messages, tools, schema, generation settings and model name. Headers, options and
    metadata are never stored. `secrets`, and the values of environment variables whose names end in KEY,
    TOKEN, SECRET or PASSWORD, are taken out of all text.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        *,
        record: str | ModelProvider | Sequence[str | ModelProvider] | None = None,
        secrets: Iterable[str] = (),
    ) -> None:
        self._path = Path(path)
        self._record = record
        self._secrets = [secrets] if isinstance(secrets, str) else list(secrets)
        self._calls = [] if record is not None and not self._path.exists() else _read(self._path)
        self._played: Counter[str] = Counter()
        self._saving = threading.Lock()
        self._by_request: dict[str, list[JsonObject]] = {}
        for call in self._calls:
            self._by_request.setdefault(digest(call["request"]), []).append(call)

    async def invoke(self, request: SampleInput, report: Report, /) -> SampleOutput:
        """Play the recorded reply, or get and record one."""
        await anyio.lowlevel.checkpoint()
        asked = self._without_secrets(_essence(request))
        key = digest(asked)
        calls, turn = self._by_request.get(key, []), self._played[key]
        self._played[key] += 1
        if self._record is not None and turn >= len(calls):
            return await self._ask(request, asked, report)
        if not calls:
            raise InferError(
                f"{self._path} has no such request{self._difference(asked)}. Pass record= to add it.",
                code="NOT_RECORDED",
            )
        call = calls[min(turn, len(calls) - 1)]
        for delta in call["deltas"]:
            await report({"type": delta["type"], "delta": delta["delta"]})
        return from_json(SampleOutput, call["reply"], ignore_unknown=True)

    async def _ask(self, request: SampleInput, asked: JsonObject, report: Report) -> SampleOutput:
        deltas: list[JsonObject] = []

        async def keep(delta: JsonObject) -> None:
            deltas.append(delta)
            await report(delta)

        # Made only now, so that a run which finds everything in the file needs no key.
        reply = await Models(self._record).invoke(request, keep)
        call = {
            "request": asked,
            "deltas": self._safe(deltas),
            "reply": self._without_secrets(to_json(reply)),
        }
        self._calls.append(call)
        self._by_request.setdefault(digest(asked), []).append(call)
        await in_thread(self._save)
        return reply

    def _safe(self, deltas: list[JsonObject]) -> list[JsonObject]:
        """Give the deltas as they came, unless a secret is spread over them."""
        kinds = ("reasoning_delta", "text_delta")
        whole = [{"type": k, "delta": "".join(d["delta"] for d in deltas if d["type"] == k)} for k in kinds]
        safe = self._without_secrets(whole)
        return to_json(deltas) if safe == well_formed(whole) else [delta for delta in safe if delta["delta"]]

    def _without_secrets(self, data: JsonValue) -> JsonValue:
        found = [
            v for name, v in os.environ.items() if _SECRET_NAME.search(name) and len(v) >= _SHORTEST_SECRET
        ]
        secrets = sorted(filter(None, [*self._secrets, *found]), key=len, reverse=True)

        def clean(item: JsonValue) -> JsonValue:
            if isinstance(item, dict):
                return {clean(key): clean(value) for key, value in item.items()}
            if isinstance(item, list):
                return [clean(value) for value in item]
            for secret in secrets if isinstance(item, str) else ():
                item = item.replace(secret, "[secret]")
            return item

        return well_formed(clean(data))

    def _save(self) -> None:
        with self._saving:
            draft = self._path.with_name(f"{self._path.name}.{os.getpid()}.part")
            draft.parent.mkdir(parents=True, exist_ok=True)
            text = json.dumps({"version": _VERSION, "calls": self._calls[:]}, indent=1, ensure_ascii=False)
            draft.write_text(text + "\n", "utf-8", "backslashreplace")
            draft.replace(self._path)

    def _difference(self, asked: JsonObject) -> str:
        now = canonical_json(asked)
        recorded = [canonical_json(call["request"]) for call in self._calls]
        if not recorded:
            return ""
        same, then = max((len(os.path.commonprefix([now, text])), text) for text in recorded)  # noqa: RUF071 (these are no paths)
        around = slice(max(same - 40, 0), same + 60)
        return f". It has …{then[around]}… where this one has …{now[around]}…"


def _essence(request: SampleInput) -> JsonObject:
    """Give what a request is known by. Call ids are numbered, since some are made up anew on each run."""
    numbers: dict[str, int] = {}

    def shown(part: JsonValue) -> JsonValue:
        # Bytes would swell the file, and a signed URL has its secret in the query.
        if not is_media(part):
            return part
        return {"media": part["url"].partition("?")[0] if "url" in part else digest(part)}

    messages = []
    for message in to_json(request.messages):
        metadata, content = message.pop("metadata", {}), message["content"]
        message["content"] = (
            [shown(part) for part in content] if isinstance(content, list) else shown(content)
        )
        if calls := metadata.get("actionRequests"):
            message["calls"] = [call | {"id": numbers.setdefault(call["id"], len(numbers))} for call in calls]
        if "actionRequestId" in metadata:
            message["answers"] = numbers.get(metadata["actionRequestId"])
        messages.append(message)
    essence = {
        "messages": messages,
        "tools": [[a.name, a.description, to_json(a.input_schema)] for a in request.actions or ()],
        "schema": to_json(request.output_schema),
        "generation": to_json(request.generation),
        "model": request.model and request.model.model,
    }
    return {key: value for key, value in essence.items() if value}


def _read(path: Path) -> list[JsonObject]:
    try:
        saved = json.loads(path.read_bytes())
    except OSError as error:
        raise ConfigError(f"Cannot read {path}: {error.strerror}. Pass record= to make it.") from None
    except (ValueError, RecursionError) as error:
        raise ConfigError(f"{path} is not JSON: {error}.") from None
    version = saved.get("version") if isinstance(saved, dict) else None
    if type(version) is int and version > _VERSION:
        raise ConfigError(f"{path} has format {version}, and this ditto_trio reads {_VERSION}. Upgrade it.")
    try:
        calls: list[JsonObject] = saved["calls"]
        for call in calls:
            from_json(SampleOutput, call["reply"], ignore_unknown=True)
            digest(call["request"])
            if not all(isinstance(delta[key], str) for delta in call["deltas"] for key in ("type", "delta")):
                raise ContractError("a delta is not text")
    except (TypeError, KeyError, ContractError) as error:
        problem = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise ConfigError(f"{path} is not a recording of model calls: {problem}.") from None
    return calls
