"""What we know of each model vendor, as data. The source of a fact stands beside it.

"pydantic-ai" is version 2.82 of that package, under `providers/` unless another folder is named. "SDK" is the
vendor's own Python package. "Recorded" is a real reply of the vendor's API.
"""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from ditto_trio.contracts import ConfigError

from .contract import wire_name

_IMAGES = ("image/jpeg", "image/png", "image/gif", "image/webp")
_PDF = ("application/pdf",)
_ALL = ("",)


class Dialect(NamedTuple):
    """How a server differs from the rest of its kind. Lists of models and media types hold prefixes."""

    max_tokens_field: str = "max_completion_tokens"
    seed_field: str = "seed"
    key_header: str = ""  # carries the bare key, in place of the kind's usual header
    api_version: str = ""  # goes in the query, unless the base URL has one or ends in /v1
    stream_options: bool = True  # whether usage has to be asked for
    json_schema_models: tuple[str, ...] = _ALL  # other models get JSON mode, and the schema in words
    no_schema_beside_tools: tuple[str, ...] = ()  # these get it only in words when they are offered tools
    no_encrypted_reasoning: tuple[str, ...] = ("gpt-3", "gpt-4", "chatgpt", "gpt-5-chat")
    reasoning_fields: tuple[str, ...] = ("reasoning_content", "reasoning", "reasoning_details")  # sent back
    calls_need_reasoning: bool = False  # a message with calls needs reasoning_content, if only an empty one
    call_id_pattern: str = ""  # other ids are sent as nine hex digits
    message_names: bool = True
    user_after_tool: bool = True  # whether a user message may follow a tool's result at once
    media: tuple[str, ...] = ("image/", "application/pdf", "audio/wav", "audio/mpeg")  # taken as bytes
    media_urls: tuple[str, ...] = ("image/",)
    pdf_part: str = "file"  # or "document_url"


class Vendor(NamedTuple):
    """A row of the table. `facts` are the fields of `Dialect` that differ from those of the kind."""

    kind: str
    base_url: str | None
    url_variable: str
    key_variables: tuple[str, ...]
    hosts: tuple[str, ...] = ()
    facts: Mapping[str, Any] = {}
    needs_key: bool = True
    url_has_version: bool = False  # whether its SDK takes the variable as the whole base URL
    otel_name: str | None = None  # where OpenTelemetry's gen_ai.provider.name is not our name
    price_id: str | None = None  # in genai-prices


KINDS: Mapping[str, Dialect] = {
    "openai-compatible": Dialect(),
    # Recorded: audio is refused as a file.
    "openai-responses": Dialect(media=_IMAGES + _PDF, media_urls=_IMAGES + _PDF),
    # SDK: Base64ImageSourceParam, Base64PDFSourceParam, and their URL forms.
    "anthropic": Dialect(media=_IMAGES + _PDF, media_urls=_IMAGES + _PDF),
    "gemini": Dialect(
        media=("image/", "audio/", "video/", *_PDF),
        media_urls=_ALL,
        no_schema_beside_tools=("gemini-1", "gemini-2"),  # pydantic-ai, models/google.py
    ),
}

VENDORS: Mapping[str, Vendor] = {
    "openai": Vendor(
        "openai-responses",  # pydantic-ai, openai.py: from GPT-5.4 on, Chat Completions refuses tools
        "https://api.openai.com/v1",
        "OPENAI_BASE_URL",
        ("OPENAI_API_KEY",),
        hosts=("api.openai.com",),
        url_has_version=True,
        price_id="openai",
    ),
    "anthropic": Vendor(
        "anthropic",
        "https://api.anthropic.com/v1",
        "ANTHROPIC_BASE_URL",
        ("ANTHROPIC_API_KEY",),
        hosts=("api.anthropic.com",),
        price_id="anthropic",
    ),
    "gemini": Vendor(
        "gemini",
        "https://generativelanguage.googleapis.com/v1beta",
        "GOOGLE_GEMINI_BASE_URL",
        ("GOOGLE_API_KEY", "GEMINI_API_KEY"),
        hosts=("generativelanguage.googleapis.com",),
        otel_name="gcp.gemini",
        price_id="google",
    ),
    "azure": Vendor(
        "openai-compatible",
        None,
        "AZURE_OPENAI_ENDPOINT",
        ("AZURE_OPENAI_API_KEY",),
        hosts=("openai.azure.com", "services.ai.azure.com", "cognitiveservices.azure.com"),
        # SDK: lib/azure.py. pydantic-ai, azure.py: an endpoint that ends in /v1 refuses api-version.
        facts={"key_header": "api-key", "api_version": "2024-10-21"},
        otel_name="azure.ai.openai",
        price_id="azure",
    ),
    "ollama": Vendor(
        "openai-compatible",
        "http://localhost:11434/v1",
        "OLLAMA_BASE_URL",
        ("OLLAMA_API_KEY",),
        hosts=("ollama.com", "localhost:11434", "127.0.0.1:11434"),
        facts={
            "max_tokens_field": "max_tokens",  # pydantic-ai, ollama.py: the other is ignored
            "no_schema_beside_tools": _ALL,  # ollama/ollama#8095: with a schema, no tool is ever called
            "media": ("image/",),
            "media_urls": (),
        },
        needs_key=False,
    ),
    "vllm": Vendor(
        "openai-compatible",
        "http://localhost:8000/v1",
        "VLLM_BASE_URL",
        ("VLLM_API_KEY",),
        facts={  # pydantic-ai, vllm.py
            "no_schema_beside_tools": _ALL,  # a schema masks tokens, those that begin a call too
            "media": ("image/", "audio/wav", "audio/mpeg"),  # no documents
        },
        needs_key=False,
    ),
    "deepseek": Vendor(
        "openai-compatible",
        "https://api.deepseek.com",
        "DEEPSEEK_BASE_URL",
        ("DEEPSEEK_API_KEY",),
        hosts=("api.deepseek.com",),
        facts={  # pydantic-ai, deepseek.py
            "max_tokens_field": "max_tokens",  # the other is ignored
            "json_schema_models": (),
            "calls_need_reasoning": True,
            "media": (),  # none is known to work, so none is sent
            "media_urls": (),
        },
        url_has_version=True,
        price_id="deepseek",
    ),
    "openrouter": Vendor(
        "openai-compatible",
        "https://openrouter.ai/api/v1",
        "OPENROUTER_BASE_URL",
        ("OPENROUTER_API_KEY",),
        hosts=("openrouter.ai",),
        facts={"max_tokens_field": "max_tokens"},  # pydantic-ai, openrouter.py
        url_has_version=True,
        price_id="openrouter",
    ),
    "mistral": Vendor(
        "openai-compatible",
        "https://api.mistral.ai/v1",
        "MISTRAL_BASE_URL",
        ("MISTRAL_API_KEY",),
        hosts=("api.mistral.ai",),
        facts={  # SDK: ChatCompletionStreamRequest and its messages. Any other field gets a 422.
            "max_tokens_field": "max_tokens",
            "seed_field": "random_seed",
            "stream_options": False,
            "reasoning_fields": (),
            "message_names": False,
            "media": _IMAGES + _PDF,
            "media_urls": _IMAGES + _PDF,
            "pdf_part": "document_url",
            "call_id_pattern": "[a-zA-Z0-9]{9}",  # pydantic-ai, profiles/mistral.py
            "user_after_tool": False,  # pydantic-ai, models/mistral.py
        },
        otel_name="mistral_ai",
        price_id="mistral",
    ),
    "groq": Vendor(
        "openai-compatible",
        "https://api.groq.com/openai/v1",
        "GROQ_BASE_URL",
        ("GROQ_API_KEY",),
        hosts=("api.groq.com",),
        facts={  # pydantic-ai, groq.py, profiles/groq.py and models/groq.py
            "json_schema_models": ("openai/gpt-oss", "moonshotai/", "meta-llama/llama-4"),
            "no_schema_beside_tools": _ALL,
            "reasoning_fields": (),
            "media": _IMAGES,
        },
        price_id="groq",
    ),
}


def vendor_of(name: str, base_url: str, chosen: str | Mapping[str, Any] | None) -> str | None:
    """Give the row for a provider: the one that its `dialect` names, else its host's, else its name's."""
    if named := chosen if isinstance(chosen, str) else (chosen or {}).get("vendor"):
        return str(named).lower()
    url = urlsplit(base_url)
    for vendor, row in VENDORS.items():
        if any(url.netloc == host or f".{url.hostname}".endswith(f".{host}") for host in row.hosts):
            return vendor
    return name.lower() if name.lower() in VENDORS else None


def dialect_of(kind: str, vendor: str | None, chosen: str | Mapping[str, Any] | None) -> Dialect:
    """Give the facts of a kind, under those of a vendor, under the user's own."""
    return KINDS[kind]._replace(**{**(VENDORS[vendor].facts if vendor else {}), **own_facts(chosen)})


def own_facts(chosen: object) -> dict[str, Any]:
    """Give the facts that a provider's `dialect` sets, or refuse it."""
    facts = dict(chosen) if isinstance(chosen, Mapping) else {"vendor": chosen}
    if (vendor := facts.pop("vendor", None)) is not None and str(vendor).lower() not in VENDORS:
        raise ConfigError(f"dialect must name one of {', '.join(VENDORS)}, or be a mapping of facts.")
    names = {spelling: name for name in Dialect._fields for spelling in (name, wire_name(name))}
    own = {}
    for key, value in facts.items():
        if key not in names:
            known = ", ".join(map(wire_name, Dialect._fields))
            raise ConfigError(f"dialect has no fact {key!r}. It takes vendor, {known}.")
        shape = type(Dialect._field_defaults[names[key]])
        listed = isinstance(value, list | tuple) and all(isinstance(item, str) for item in value)
        if not (listed if shape is tuple else isinstance(value, shape)):
            wanted = {tuple: "a list of strings", bool: "true or false", str: "a string"}[shape]
            raise ConfigError(f"dialect fact {key} must be {wanted}.")
        own[names[key]] = shape(value)
    try:
        re.compile(own.get("call_id_pattern", ""))
    except re.error:
        raise ConfigError("dialect fact callIdPattern must be a regular expression.") from None
    return own
