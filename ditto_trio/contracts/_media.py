"""An image or a document in a message."""

import binascii
import re
from collections.abc import Iterator, Mapping
from typing import Any, Self

from ._errors import ContractError

_MEDIA_TYPE = r"[a-z0-9][\w.+-]*/[a-z0-9][\w.+-]*"
_FIELDS = frozenset({"type", "mediaType", "data", "url", "name"})


class Media(Mapping[str, str]):
    """An image or a document, for a prompt or a tool's result: its `data` and `media_type`, or its `url`.

    The vendor fetches a URL; we never do. `name` is a file name to show to the model.

    It is a mapping, and equal to the message part that it is stored as: `{"type": "media", "mediaType": ...}`
    with `"data"` in base64, or with `"url"`.
    """

    __slots__ = ("_part",)

    def __init__(
        self,
        *,
        data: bytes | None = None,
        media_type: str | None = None,
        url: str | None = None,
        name: str | None = None,
    ) -> None:
        if (data is None) == (url is None):
            raise ContractError("Media takes either data= with media_type=, or url=.")
        if data is not None and not (isinstance(data, bytes | bytearray | memoryview) and data):
            raise ContractError("Media's data must be bytes, as Path.read_bytes() gives, and not empty.")
        if url is not None and not (isinstance(url, str) and re.match(r"(?i)(https?|gs)://\S", url)):
            raise ContractError("Media's url must start with https://. For a file, pass its bytes as data=.")
        if data is not None or media_type is not None:
            # A Content-Type header may be passed as it is, with its charset.
            media_type = str(media_type).partition(";")[0].strip().lower()
            if not re.fullmatch(_MEDIA_TYPE, media_type, re.ASCII):
                raise ContractError('Media needs a media_type like "image/png" or "application/pdf".')
        if not isinstance(name, str | None):
            raise ContractError("Media's name must be a string.")
        encoded = None if data is None else binascii.b2a_base64(data, newline=False).decode()
        part = {"type": "media", "mediaType": media_type, "data": encoded, "url": url, "name": name}
        self._part = {key: value for key, value in part.items() if value is not None}

    @classmethod
    def from_part(cls, part: Mapping[str, Any]) -> Self:
        """Give the media that a stored message part holds, or raise `ContractError`."""
        if not (isinstance(part, Mapping) and part.get("type") == "media" and part.keys() <= _FIELDS):
            raise ContractError('A media part has the type "media", a mediaType, and data or a url.')
        try:
            data = binascii.a2b_base64(part["data"], strict_mode=True) if "data" in part else None
        except (ValueError, TypeError):
            raise ContractError("A media part's data must be base64 text.") from None
        return cls(data=data, media_type=part.get("mediaType"), url=part.get("url"), name=part.get("name"))

    @property
    def data(self) -> bytes | None:
        """The content, unless it is at a URL."""
        return binascii.a2b_base64(self._part["data"]) if "data" in self._part else None

    @property
    def media_type(self) -> str | None:
        """Such as `"image/png"`."""
        return self._part.get("mediaType")

    @property
    def url(self) -> str | None:
        """Where the vendor finds the content."""
        return self._part.get("url")

    @property
    def name(self) -> str | None:
        """The file's name."""
        return self._part.get("name")

    def __getitem__(self, key: str) -> str:
        return self._part[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._part)

    def __len__(self) -> int:
        return len(self._part)

    def __hash__(self) -> int:
        return hash(tuple(self._part.values()))

    def __repr__(self) -> str:
        # A signed URL holds its secret in the query.
        where = self.url.partition("?")[0] if self.url else f"{len(self['data'].rstrip('=')) * 3 // 4} bytes"
        return f"<Media {self.media_type or 'of unknown type'}, {where}>"

    @classmethod
    def __get_pydantic_core_schema__(cls, source: Any, handler: Any) -> Any:
        from pydantic_core import core_schema

        def read(part: Mapping[str, Any]) -> Media:
            try:
                return cls.from_part(part)
            except ContractError as error:
                raise ValueError(str(error)) from None

        return core_schema.no_info_after_validator_function(
            read,
            core_schema.dict_schema(core_schema.str_schema(), core_schema.str_schema()),
            serialization=core_schema.plain_serializer_function_ser_schema(dict),
        )
