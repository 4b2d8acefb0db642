"""Every key of `ditto.yaml`, with its default and its rule. Durations are seconds here."""

from collections.abc import Mapping
from math import inf
from types import MappingProxyType
from typing import Any, Literal

from .rules import (
    LIMIT,
    MILLISECONDS,
    OBJECT,
    TEXT,
    TEXTS,
    Rule,
    Section,
    number,
    one_of,
    section,
    setting,
    unlimited_or,
    whole,
)

MIB = 1024 * 1024
COMMAND_OUTPUT_BYTES = whole(1, 16 * MIB)
_BRANCHES = whole(1, 16)
_ROWS = whole(1, 10_000)
_SIZE = whole(1, 1_000_000)

RATE = Rule(
    "a number above 0, or .inf",
    lambda value: type(value) in (int, float) and value > 0,
    expects_in_code="a number above 0, or math.inf for no limit",
)
_DIALECT = Rule("a vendor's name, or a mapping of facts", lambda value: type(value) in (str, dict))


class _Unchosen(str):
    __slots__ = ()


# Reads as the usual field. Only this very object lets a vendor's dialect choose another.
BY_DIALECT: Any = _Unchosen("max_completion_tokens")


class React(Section):
    """`runtime.react`."""

    max_action_calls: int = setting(whole(0), default=16)
    max_total_tokens: float = setting(LIMIT, default=inf)


class SandboxExecution(Section):
    """`runtime.sandbox`."""

    timeout: float = setting(MILLISECONDS, default=5.0)
    max_output_bytes: int = setting(COMMAND_OUTPUT_BYTES, default=65536)


class Runtime(Section):
    """`runtime`."""

    timeout: float = setting(MILLISECONDS, default=30.0)
    max_turns: int = setting(whole(1), default=8)
    graph_concurrency: float = setting(LIMIT, default=inf)
    loop_max_iterations: int = setting(whole(1), default=32)
    react: React = section(React())
    sandbox_execution: SandboxExecution = section(SandboxExecution(), key="sandbox")


class Provider(Section):
    """`shared.providers.<name>`."""

    max_tokens_field: Literal["max_completion_tokens", "max_tokens"] = setting(
        one_of("max_completion_tokens", "max_tokens"), default=BY_DIALECT
    )
    options: Mapping[str, Any] = setting(OBJECT, default=MappingProxyType({}))
    max_retries: int = setting(whole(0, 10), default=2)
    idle_timeout: float = setting(unlimited_or(MILLISECONDS), default=60.0, key="idleTimeoutMs")
    requests_per_minute: float = setting(RATE, default=inf)
    dialect: str | Mapping[str, Any] | None = setting(_DIALECT, default=None)


class Generation(Section):
    """`workers.infer.generation`. `None` leaves the choice to the provider."""

    max_tokens: int | None = setting(whole(1), default=None)
    temperature: float | None = setting(number(0, 2), default=None)
    top_p: float | None = setting(number(0, 1), default=None)
    top_k: int | None = setting(whole(1), default=None)
    stop: tuple[str, ...] | None = setting(TEXTS, default=None)
    seed: int | None = setting(whole(-(2**53)), default=None)


class Constraints(Section):
    """`workers.infer.constraints`."""

    max_steps: int = setting(whole(1), default=16)
    max_total_tokens: float = setting(LIMIT, default=inf)
    timeout: float = setting(unlimited_or(MILLISECONDS), default=inf)


class Chain(Section):
    """`workers.infer.strategies.cot` and `.long-cot`."""

    rounds: int = setting(whole(1, 64), default=2)


class Tree(Section):
    """`workers.infer.strategies.tot`."""

    breadth: int = setting(_BRANCHES, default=3)
    depth: int = setting(_BRANCHES, default=2)
    beam_width: int = setting(_BRANCHES, default=2)


class Layers(Section):
    """`workers.infer.strategies.got`."""

    breadth: int = setting(_BRANCHES, default=3)
    depth: int = setting(_BRANCHES, default=2)


class Vote(Section):
    """`workers.infer.strategies.self-consistency`."""

    candidates: int = setting(_BRANCHES, default=3)


class Strategies(Section):
    """`workers.infer.strategies`."""

    cot: Chain = section(Chain())
    long_cot: Chain = section(Chain(rounds=4), key="long-cot")
    tot: Tree = section(Tree())
    got: Layers = section(Layers())
    self_consistency: Vote = section(Vote(), key="self-consistency")


class Deliberate(Section):
    """`workers.infer.deliberate`. Its generation settings go over the general ones."""

    mode: Literal["select", "merge", "consensus", "debate"] = setting(
        one_of("select", "merge", "consensus", "debate"), default="select"
    )
    select_count: int = setting(whole(1), default=1)
    generation: Generation = section(Generation())


class Infer(Section):
    """`workers.infer`."""

    generation: Generation = section(Generation())
    constraints: Constraints = section(Constraints())
    strategies: Strategies = section(Strategies())
    deliberate: Deliberate = section(Deliberate())


class Policy(Section):
    """`workers.context.policy`."""

    max_inline_bytes: int = setting(_SIZE, default=65536)
    max_items: int = setting(_SIZE, default=256)
    max_tokens: float = setting(unlimited_or(_SIZE), default=inf)
    duplicate: Literal["replace", "keep-first", "reject"] = setting(
        one_of("replace", "keep-first", "reject"), default="replace"
    )
    missing_removal: Literal["ignore", "reject"] = setting(one_of("ignore", "reject"), default="ignore")


class Cache(Section):
    """`workers.context.cache`."""

    ttl: float = setting(MILLISECONDS, default=3600.0)
    key_prefix: str = setting(TEXT, default="ditto:context:")


class LocalCache(Section):
    """`workers.context.localCache`."""

    ttl: float = setting(MILLISECONDS, default=3600.0)
    max_entries: int = setting(_SIZE, default=1000)


class Queue(Section):
    """`workers.context.queue`."""

    max_pending: int = setting(_SIZE, default=1024)


class Context(Section):
    """`workers.context`."""

    policy: Policy = section(Policy())
    cache: Cache = section(Cache())
    local_cache: LocalCache = section(LocalCache())
    queue: Queue = section(Queue())


class Memory(Section):
    """`workers.memory`."""

    query_limit: int = setting(_ROWS, default=100)
    search_limit: int = setting(_ROWS, default=10)


class Commands(Section):
    """`workers.interaction.commands`."""

    max_entries: int = setting(_ROWS, default=1000)
    max_output_bytes: int = setting(whole(1, MIB), default=65536)
    max_error_bytes: int = setting(whole(1, 65536), default=8192)


class WebSearch(Section):
    """`workers.interaction.webSearch`."""

    timeout: float = setting(MILLISECONDS, default=30.0)
    max_response_bytes: int = setting(whole(1, 16 * MIB), default=MIB)


class Interaction(Section):
    """`workers.interaction`."""

    commands: Commands = section(Commands())
    web_search: WebSearch = section(WebSearch())


class Embedding(Section):
    """`workers.retrieval.embedding`."""

    batch_size: int = setting(_ROWS, default=64)


class Hybrid(Section):
    """`workers.retrieval.hybrid`."""

    candidate_limit: int = setting(_ROWS, default=100)
    rrf_k: int = setting(_SIZE, default=60)


class Rerank(Section):
    """`workers.retrieval.rerank`."""

    candidate_limit: int = setting(_ROWS, default=100)


class Retrieval(Section):
    """`workers.retrieval`."""

    search_limit: int = setting(_ROWS, default=10)
    embedding: Embedding = section(Embedding())
    hybrid: Hybrid = section(Hybrid())
    rerank: Rerank = section(Rerank())


class Workers(Section):
    """`workers`."""

    infer: Infer = section(Infer())
    context: Context = section(Context())
    memory: Memory = section(Memory())
    interaction: Interaction = section(Interaction())
    retrieval: Retrieval = section(Retrieval())


class Shared(Section):
    """`shared`. The one key whose own keys the user chooses: each opens a `Provider`."""

    providers: Mapping[str, Provider] = setting(OBJECT, default=MappingProxyType({}))


class File(Section):
    """The whole file."""

    runtime: Runtime = section(Runtime())
    shared: Shared = section(Shared())
    workers: Workers = section(Workers())
