"""Turns a caller's message, with its raw labels and annotations, into a validated request."""

import json
import logging
import math
from collections.abc import Mapping
from functools import lru_cache
from typing import NamedTuple

from nearfit._proto.qrm import api_pb2 as api
from nearfit.config.knobs import KnobRule
from nearfit.config.qrm import QrmSettings
from nearfit.kubelet.calls import BadRequest
from nearfit.model.errors import NearfitError, quote
from nearfit.model.qrm import Entry, Level, Role
from nearfit.model.quantities import parse_quantity
from nearfit.model.units import LARGEST_QUANTITY, NumaId, PodUid
from nearfit.placement.qrm import names
from nearfit.placement.qrm.request import Request

log = logging.getLogger(__name__)

Message = api.ResourceRequest | api.PodResourceRequest

_LONGEST_NAME = 253
_LONGEST_JSON = 16384
_ROLES: dict[int, Role] = {
    api.INIT: Role.INIT,
    api.MAIN: Role.MAIN,
    api.SIDECAR: Role.SIDECAR,
    api.EPHEMERAL: Role.SIDECAR,
}


class Read(NamedTuple):
    request: Request
    labels: dict[str, str]
    annotations: dict[str, str]
    """The reply echoes these labels and annotations."""


class Reader:
    def __init__(self, settings: QrmSettings, knobs: Mapping[str, KnobRule]) -> None:
        self._settings, self._knobs = settings, knobs

    def read(self, message: Message) -> Read:
        settings, raw = self._settings, message.annotations
        container, role = _identify(message)
        level = _level(raw.get(names.LEVEL, Level.SHARED))
        kept = {
            key: raw[key]
            for key in (names.TOTAL, names.RESIZING, *settings.qrm_kept_annotations)
            if key in raw
        }
        enhancements = dict(settings.qrm_enhancement_defaults)
        for key in names.ENHANCEMENTS:
            enhancements |= _enhancement(key, raw[key]) if key in raw else {}
        binding = enhancements.get(names.BINDING) == "true"
        own = _quantity(message)
        try:
            knobs = {name: rule.knob(level, raw) for name, rule in self._knobs.items()}
        except NearfitError as error:
            raise BadRequest(str(error)) from None
        entry = Entry(
            message.pod_namespace,
            message.pod_name,
            role,
            level,
            binding,
            binding and enhancements.get(names.EXCLUSIVE) == "true",
            own,
            follows_spec=level is Level.SHARED and not (raw.get(names.TOTAL) or raw.get(names.RESIZING)),
            knobs=knobs,
        )
        request = Request(
            PodUid(message.pod_uid),
            container,
            entry,
            max(own, _pod_total(raw.get(names.TOTAL, ""))),
            frozenset(map(NumaId, message.hint.nodes)),
            raw.get(names.RESIZING) == "true",
            any(key in raw for key in settings.qrm_debug_annotations),
        )
        labels = {key: message.labels[key] for key in settings.qrm_kept_labels if key in message.labels}
        return Read(
            request, labels | {names.LEVEL: level.value}, kept | enhancements | {names.LEVEL: level.value}
        )


def _identify(message: Message) -> tuple[str, Role]:
    container, role = message.pod_uid, Role.POD
    if isinstance(message, api.ResourceRequest):
        if message.container_type not in _ROLES:
            raise BadRequest(f"the container type {message.container_type} is unknown")
        container, role = message.container_name, _ROLES[message.container_type]
    if not message.pod_uid or not container:
        raise BadRequest("the request must name its pod's UID and its container")
    if max(map(len, (message.pod_uid, container, message.pod_namespace, message.pod_name))) > _LONGEST_NAME:
        raise BadRequest(f"a name in the request is over the limit of {_LONGEST_NAME} characters")
    return container, role


def _level(text: str) -> Level:
    try:
        return Level(text)
    except ValueError:
        raise BadRequest(
            f"annotation {names.LEVEL} is {quote(text)}. Write one of {', '.join(Level)}."
        ) from None


def _quantity(message: Message) -> int:
    requests = dict(message.resource_requests)
    if len(requests) != 1 or not requests.keys() <= {names.MEMORY, names.RECLAIMED_MEMORY}:
        raise BadRequest(
            f"resource_requests has {quote(', '.join(sorted(requests)))}. "
            f"It must have just one of {names.MEMORY} and {names.RECLAIMED_MEMORY}."
        )
    [(name, amount)] = requests.items()
    return _bytes(f"the request for {name}", amount)


def _bytes(what: str, amount: float) -> int:
    if not 0 <= amount <= LARGEST_QUANTITY:
        raise BadRequest(f"{what} is {str(amount)[:40]}. It must be a number of bytes from 0 to 2^60.")
    return math.ceil(amount)


def _object(text: str) -> dict[str, object] | None:
    if len(text) > _LONGEST_JSON:
        raise BadRequest(f"an annotation of Katalyst's is over the limit of {_LONGEST_JSON} characters")
    try:
        found = json.loads(text)
    except (ValueError, RecursionError):
        return None
    return found if isinstance(found, dict) else None


def _pod_total(text: str) -> int:
    """0 if it is absent or cannot be read, so that the container's request stands in."""
    amount = (_object(text) or {}).get(names.MEMORY) if text else None
    amount = parse_quantity(amount) if isinstance(amount, str) else amount
    return _bytes(f"the memory in {names.TOTAL}", amount) if isinstance(amount, int | float) else 0


@lru_cache(maxsize=64)
def _enhancement(key: str, text: str) -> dict[str, str]:
    """A malformed value is logged and skipped, as in Katalyst. The cache keeps that to one log line."""
    found = _object(text)
    # Half of a surrogate pair is valid JSON, and cannot be sent back.
    good = {k: v for k, v in (found or {}).items() if isinstance(v, str) and (k + v).isprintable()}
    if good != found:
        log.warning("annotation %s is %s, and only a JSON object's strings count", key, quote(text))
    return good
