"""The extender's HTTP protocol."""

import time
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

import msgspec
from aiohttp import web

from nearfit.model.errors import NearfitError, quote
from nearfit.model.units import MIB, PodUid
from nearfit.scheduler.api_objects import ApiNode, ApiPod, as_pod, unreadable_limit
from nearfit.scheduler.extender.verbs import Extender
from nearfit.scheduler.framework.pods import Pod

LARGEST_BODY = 64 * MIB
_TOO_LARGE = "the body is over the limit of 64 MiB. Set nodeCacheCapable: true, so that nodes go by name."

_Args = TypeVar("_Args")


class _Items(msgspec.Struct):
    items: list[msgspec.Raw] | None = None


class _NodeArgs(msgspec.Struct):
    Pod: ApiPod
    Nodes: _Items | None = None
    NodeNames: list[str] | None = None


class _Uid(msgspec.Struct):
    UID: PodUid


class _MetaVictims(msgspec.Struct):
    Pods: list[_Uid] | None = None


class _Victims(msgspec.Struct):
    Pods: list[ApiPod] | None = None


class _PreemptArgs(msgspec.Struct):
    Pod: ApiPod
    NodeNameToVictims: dict[str, _Victims] | None = None
    NodeNameToMetaVictims: dict[str, _MetaVictims] | None = None


class _BindArgs(msgspec.Struct):
    PodUID: PodUid
    Node: str


class _Score(msgspec.Struct, gc=False):
    Host: str
    Score: int


class _Malformed(NearfitError):
    pass


def _decode(body: bytes | msgspec.Raw, kind: type[_Args]) -> _Args:
    try:
        return msgspec.json.decode(body, type=kind)
    except (msgspec.DecodeError, RecursionError, UnicodeError) as error:
        raise _Malformed(f"the request is malformed: {quote(str(error))}") from None


def _pod(found: ApiPod) -> Pod:
    if not found.metadata.uid:
        raise _Malformed("the request is malformed: its pod has no metadata.uid")
    if why := unreadable_limit(found):
        raise NearfitError(why)
    try:
        return as_pod(found)
    except msgspec.ValidationError as error:
        raise _Malformed(f"the pod's affinity is malformed: {quote(str(error))}") from None


def _whole_nodes(args: _NodeArgs) -> dict[str, msgspec.Raw]:
    if args.NodeNames is None and args.Nodes is None:
        raise _Malformed("the request is malformed: it has neither NodeNames nor Nodes")
    return {_decode(raw, ApiNode).metadata.name: raw for raw in (args.Nodes and args.Nodes.items) or ()}


async def _filter(extender: Extender, body: bytes) -> Any:
    args = _decode(body, _NodeArgs)
    whole = _whole_nodes(args)
    passed, failed = extender.filter(_pod(args.Pod), args.NodeNames or list(whole))
    nodes = (
        {"Nodes": {"items": [whole[name] for name in passed]}}
        if args.NodeNames is None
        else {"NodeNames": passed}
    )
    # Failed nodes are unresolvable, because we have already searched them for victims.
    return {**nodes, "FailedNodes": {}, "FailedAndUnresolvableNodes": failed, "Error": ""}


async def _prioritize(extender: Extender, body: bytes) -> Any:
    args = _decode(body, _NodeArgs)
    nodes = args.NodeNames or list(_whole_nodes(args))
    scores = extender.prioritize(_pod(args.Pod), nodes)
    return list(map(_Score, nodes, (scores / 10 + 0.5).astype(int).tolist()))


async def _preempt(extender: Extender, body: bytes) -> Any:
    args = _decode(body, _PreemptArgs)
    proposed = {
        node: [_pod(pod).uid for pod in some.Pods or ()]
        for node, some in (args.NodeNameToVictims or {}).items()
    }
    proposed |= {
        node: [pod.UID for pod in some.Pods or ()]
        for node, some in (args.NodeNameToMetaVictims or {}).items()
    }
    found = extender.preempt(_pod(args.Pod), proposed)
    chosen = (
        {found.node: {"Pods": [_Uid(pod.uid) for pod in found.victims], "NumPDBViolations": 0}}
        if found
        else {}
    )
    return {"NodeNameToMetaVictims": chosen}


async def _bind(extender: Extender, body: bytes) -> Any:
    args = _decode(body, _BindArgs)
    await extender.bind(args.PodUID, args.Node)
    return {"Error": ""}


_VERBS: dict[str, Callable[[Extender, bytes], Awaitable[Any]]] = {
    "filter": _filter,
    "prioritize": _prioritize,
    "preempt": _preempt,
    "bind": _bind,
}


def routes(extender: Extender, observe: Callable[[str, str, float], object]) -> list[web.RouteDef]:
    """`observe` gets each call's verb, result and seconds."""

    async def handle(request: web.Request) -> web.Response:
        verb, began, result = request.path[1:], time.perf_counter(), "error"
        try:
            if (request.content_length or 0) > LARGEST_BODY:
                raise web.HTTPRequestEntityTooLarge(LARGEST_BODY, 0)
            status, reply, result = 200, await _VERBS[verb](extender, await request.read()), "ok"
        except web.HTTPRequestEntityTooLarge:
            status, reply = 413, {"Error": _TOO_LARGE}
        except NearfitError as error:
            # kube-scheduler shows an error only from a reply of 200, and only these two verbs have a field
            # for it.
            is_shown = verb in ("filter", "bind") and not isinstance(error, _Malformed)
            status, reply = 200 if is_shown else 400, {"Error": str(error)}
        observe(verb, result, time.perf_counter() - began)
        return web.Response(body=msgspec.json.encode(reply), status=status, content_type="application/json")

    return [web.post(f"/{verb}", handle) for verb in _VERBS]
