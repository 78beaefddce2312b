"""Decodes each member of a sample with the first handler that takes it."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeAlias

from webdataset import autodecode, filters

from ..audio._probe import has_audio_extension
from ..audio._render import Rendering
from ._audio import Audio, decode_clip, torch_audio
from ._by_extension import basichandlers, gzfilter, pre_handlers, refuse_pickle, trusting_handlers
from ._errors import require_dict, undecodable
from ._lazy import LazyAudio, as_sample, raw_members
from ._offsets import OFFSET
from ._stems import DECODING, Draw, Stems

MemberHandler: TypeAlias = Callable[[str, bytes], Any]


def _resolve(handler: MemberHandler | str) -> MemberHandler:
    if isinstance(handler, str):
        return Audio() if handler == "audio" else autodecode.ImageHandler(handler)
    if not callable(handler) or isinstance(handler, type):
        raise TypeError(
            f"A decode handler is 'audio', an image spec, an instance such as Audio(), or a "
            f"function of (extension, bytes), not {handler!r}."
        )
    return handler


def _passes_over_audio(handler: MemberHandler, field: str) -> bool:
    if handler in (basichandlers, trusting_handlers):
        return field.rpartition(".")[2] not in autodecode.decoders
    return handler is gzfilter or type(handler) is autodecode.ImageHandler


class Decoder(autodecode.Decoder):
    """A function from a sample of bytes to a decoded one. Values that are not bytes pass.

    Args:
        handlers: Each is "audio", `Audio(...)`, an image spec such as "rgb", or a function of
            (extension, bytes) that returns None to pass. The first that takes a member decodes it.
        pre: The functions to try before those. By default, the one that unpacks `.gz`.
        post: Those to try after them. By default, the ones for json, txt, cls, npy and the like.
        only: The extensions to decode, if not all.
        partial: Accepted as in webdataset, and has no effect.
        allow_pickle: Unpickle members that need it, which can run any code.
    """

    def __init__(
        self,
        handlers: Sequence[MemberHandler | str],
        pre: Sequence[MemberHandler] | None = None,
        post: Sequence[MemberHandler] | None = None,
        only: Iterable[str] | None = None,
        partial: bool = False,
        *,
        allow_pickle: bool = False,
    ) -> None:
        if pre is None:
            pre = pre_handlers()
        if post is None:
            post = [trusting_handlers if allow_pickle else basichandlers]
        self.handlers = [_resolve(handler) for handler in (*pre, *handlers, *post)]
        self.only = None if only is None else set(only.split() if isinstance(only, str) else only)
        self.partial = partial

    def decode1(self, key: str, data: bytes) -> Any:
        """Decode one member.

        Args:
            key: The member's extension, without a leading dot.
            data: Its bytes.

        Returns:
            The first handler's result that is not None, or else the bytes.
        """
        key = "." + key
        for handler in self.handlers:
            result = handler(key, data)
            if isinstance(result, autodecode.Continue):
                key, data = result.key, result.data
            elif result is not None:
                return result
        return data

    def decode(self, sample: Mapping[str, Any]) -> dict[str, Any]:
        """Decode every member of a sample.

        Args:
            sample: A dict from extensions to bytes.

        Returns:
            A new dict, with the decoded values.
        """
        return self._decode_sample(sample, None)

    def _decode_sample(self, sample: Mapping[str, Any], draw: Draw | None) -> dict[str, Any]:
        require_dict(sample, "decode")
        return self._decode_among(sample, Stems(sample, draw, self.only))

    def _decode_among(self, sample: Mapping[str, Any], stems: Stems) -> dict[str, Any]:
        """`sample` may be a part of the one that `stems` belong to."""
        token = DECODING.set(stems)
        try:
            decoded = self._decode_members(sample)
        finally:
            DECODING.reset(token)
        if stems.offset is not None and OFFSET in decoded:
            decoded[OFFSET] = stems.offset
        return decoded

    def _decode_members(self, sample: Mapping[str, Any]) -> dict[str, Any]:
        members = raw_members(sample)
        result = dict(members)
        for field, value in members.items():
            if not isinstance(value, bytes | LazyAudio):
                continue
            if field.startswith("__") and isinstance(value, bytes):
                with contextlib.suppress(UnicodeDecodeError):
                    result[field] = value.decode()
            elif self.only is None or field in self.only:
                try:
                    if isinstance(value, bytes):
                        result[field] = self.decode1(field, value)
                    elif (decoded := self._decode_lazy(field, value)) is not None:
                        result[field] = decoded
                    else:
                        result[field] = self.decode1(field, value.encode(field))
                except Exception as error:
                    raise undecodable(sample, field, error) from error
        return as_sample(result) if members is not sample else result

    def _decode_lazy(self, field: str, audio: LazyAudio) -> Any:
        """What the handlers would make of its bytes, without encoding any.

        Returns None if a handler is the user's own, and so must be shown the bytes.
        """
        is_own_method = type(self).decode1 is not Decoder.decode1
        if is_own_method or not has_audio_extension(field):
            return None
        for handler in self.handlers:
            if type(handler) is Audio or handler is torch_audio:
                rendering = getattr(handler, "_rendering", Rendering())
                return decode_clip(rendering, audio.open())
            if not _passes_over_audio(handler, field):
                return None
        return audio

    def __call__(self, sample: Mapping[str, Any]) -> dict[str, Any]:
        return self.decode(sample)


def xdecode(*args: Any, allow_pickle: bool = False, **kw: Any) -> Any:
    """webdataset's `xdecode`, which decodes members by patterns of their names.

    Args:
        *args: Pairs of a pattern, such as "*.txt", and a function of a binary stream.
        allow_pickle: Unpickle `.pyd` members, which can run any code.
        **kw: As in webdataset: `must_decode`, `defaults`, and functions by extension.

    Returns:
        The stage.
    """
    if not allow_pickle:
        kw.setdefault("defaults", [*filters.default_decoders, ("*.pyd", refuse_pickle)])
    return filters.xdecode(*args, **kw)
