"""What HAMi's resources and annotations ask for, with the defaults of HAMi's chart."""

import re
from collections.abc import Collection, Mapping

from nearfit.convert.request import MOST_GPUS, MOST_MIB, GpuRequest, round_up_to_gib, share_note
from nearfit.convert.values import Change, Note, Path, Unconvertible, map_at, text_of
from nearfit.model import names
from nearfit.model.errors import quote
from nearfit.model.quantities import parse_quantity
from nearfit.model.request import InvalidRequest, PlacementOptions
from nearfit.model.units import WHOLE_PERCENT

SCHEDULER = "hami-scheduler"
SECTIONS = ("limits", "requests")

MEMORY = "nvidia.com/gpumem"
MEMORY_PERCENT = "nvidia.com/gpumem-percentage"
CORES = "nvidia.com/gpucores"
PRIORITY = "nvidia.com/priority"
RESOURCES = (MEMORY, MEMORY_PERCENT, CORES, PRIORITY)
SUCCESSORS = {
    names.WHOLE_GPU: names.GPU_COUNT,
    MEMORY: names.GPU_MEMORY,
    CORES: names.GPU_PERCENT,
    MEMORY_PERCENT: names.GPU_PERCENT,
}
_RANGES = {
    names.WHOLE_GPU: (MOST_GPUS, "GPUs"),
    MEMORY: (MOST_MIB, "MiB"),
    MEMORY_PERCENT: (WHOLE_PERCENT, "percent"),
    CORES: (MOST_GPUS * WHOLE_PERCENT, "percent"),
}

_UUID_LISTS = {"nvidia.com/use-gpuuuid": "", "nvidia.com/nouse-gpuuuid": "!"}
_TYPE_LISTS = ("nvidia.com/use-gputype", "nvidia.com/nouse-gputype")
_MODE = "nvidia.com/vgpu-mode"
_GPU_POLICY = "hami.io/gpu-scheduler-policy"
_POLICIES = {"spread": "spread", "binpack": "pack"}
_NOT_CARRIED_OVER = {
    "nvidia.com/numa-bind": "nearfit prefers GPUs on one NUMA node, but does not require them.",
    "hami.io/node-scheduler-policy": "The scheduler's own policy chooses the node.",
    "hami.io/device-scoring-weights": "The scheduler's own policy chooses the GPU.",
    _MODE: "The node decides how a slice is enforced.",
}


def restricts(annotation: str, value: object) -> bool:
    """Whether a pod would get GPUs that it must not, if this annotation were ignored."""
    word = {_MODE: "mig", _GPU_POLICY: "mutex"}.get(annotation)
    return word in text_of(value) if word else annotation in (*_UUID_LISTS, *_TYPE_LISTS)


def asks(resources: object) -> bool:
    return any(name in map_at(resources, (section,)) for section in SECTIONS for name in RESOURCES)


def read_resources(resources: object, at: Path, notes: list[Note]) -> GpuRequest:
    places = {
        name: (*at, section, name)
        for section in reversed(SECTIONS)
        for name in (names.WHOLE_GPU, *RESOURCES)
        if name in map_at(resources, (section,))
    }
    amounts = {name: _amount(resources, at, name) for name in _RANGES if name in places}
    if PRIORITY in places:
        notes.append(Note(places[PRIORITY], f"{PRIORITY} is removed. nearfit has no priorities on a GPU."))
    gpus = amounts.get(names.WHOLE_GPU, 1 if amounts else 0)
    if not gpus:
        text = "is removed, because the container asks for 0 GPUs."
        notes += (Note(places[name], f"{name} {text}") for name in amounts if name in RESOURCES)
        return GpuRequest(0)

    mib, share = amounts.get(MEMORY, 0), amounts.get(MEMORY_PERCENT, 0)
    # HAMi's webhook gives the GPU to this container alone if it asks for all the memory and names no cores.
    cores = amounts.get(CORES, WHOLE_PERCENT if share == WHOLE_PERCENT else 0)
    if cores > WHOLE_PERCENT:
        notes.append(Note(places[CORES], f"{CORES}: {cores} counts as 100 on each GPU, as it does in HAMi."))
        cores = WHOLE_PERCENT
    if mib:
        if share:
            notes.append(Note(places[MEMORY_PERCENT], f"{MEMORY_PERCENT} is removed, since {MEMORY} wins."))
        return GpuRequest(gpus, round_up_to_gib(mib, places[MEMORY], notes), cores)

    request = GpuRequest(gpus, percent=max(share or WHOLE_PERCENT, cores))
    if request.is_slice:
        notes.append(share_note(request.percent, places[MEMORY_PERCENT]))
    elif 0 < share < WHOLE_PERCENT or 0 < cores < WHOLE_PERCENT:
        why = "memory" if cores < WHOLE_PERCENT else "compute"
        text = f"the container gets whole GPUs, because HAMi would give it all their {why}."
        notes.append(Note(places[CORES], f"{text} For a slice, add {MEMORY} and convert again."))
    return request


def _amount(resources: object, at: Path, name: str) -> int:
    most, unit = _RANGES[name]
    amounts = set()
    for section in SECTIONS:
        if name in (entries := map_at(resources, (section,))):
            text = text_of(entries[name])
            thousandths = parse_quantity(text, 1000)
            if thousandths is None or thousandths % 1000 or not 0 <= thousandths // 1000 <= most:
                raise Unconvertible(
                    (*at, section, name),
                    f"{name} is {quote(text)}. Write a plain number of {unit} from 0 to {most}.",
                )
            amounts.add(thousandths // 1000)
    if len(amounts) > 1:
        raise Unconvertible((*at, "requests", name), f"{name} differs from its limit. Make the two equal.")
    return amounts.pop()


def convert_annotations(
    annotations: Mapping[str, object],
    at: Path,
    requests: Collection[GpuRequest],
    notes: list[Note],
    *,
    has_whole_gpus: bool,
) -> Change:
    """A preference that nearfit lacks gets a note. A restriction that it cannot keep is refused."""
    texts = {key: text_of(value) for key, value in annotations.items()}
    for key in filter(texts.get, _TYPE_LISTS):
        raise Unconvertible(
            (*at, key),
            f"nearfit cannot choose a GPU by part of its name. Replace {key} with a node affinity on the "
            f"label {names.MODEL_LABEL}.",
        )
    if texts.get(_MODE) and not re.search("hami-core|mps", texts[_MODE]):
        raise Unconvertible(
            (*at, _MODE),
            f"{_MODE} allows only MIG, but nearfit creates no MIG instances. Remove it to get a slice.",
        )
    policies = _items(texts.get(_GPU_POLICY, ""))
    if "mutex" in policies and any(r.is_slice and r.percent < WHOLE_PERCENT for r in requests):
        raise Unconvertible(
            (*at, _GPU_POLICY),
            f"nearfit has no mutex policy. Write {CORES}: 100 to have the GPU alone, or remove mutex.",
        )
    for key, why in _NOT_CARRIED_OVER.items():
        if texts.get(key):
            notes.append(Note((*at, key), f"{key} is not carried over. {why}"))

    put: dict[str, str] = {}
    successors: dict[str, str] = {}
    if lists := [key for key in _UUID_LISTS if _items(texts.get(key, ""))]:
        put[names.GPU_UUID] = _uuids(texts, lists, at, has_whole_gpus)
        successors |= dict.fromkeys(lists, names.GPU_UUID)
    kept = next((name for name in _POLICIES if name in policies and names.GPU_POLICY not in texts), None)
    if kept:
        put[names.GPU_POLICY] = _POLICIES[kept]
        successors[_GPU_POLICY] = names.GPU_POLICY
    if lost := ",".join(name for name in policies if name != kept):
        notes.append(Note((*at, _GPU_POLICY), f"{_GPU_POLICY}: {quote(lost)} is not carried over."))
    return Change(at, tuple(successors), put, successors)


def _items(text: str) -> list[str]:
    return list(filter(None, map(str.strip, text.split(","))))


def _uuids(texts: Mapping[str, str], lists: list[str], at: Path, has_whole_gpus: bool) -> str:
    first = (*at, lists[0])
    if has_whole_gpus:
        raise Unconvertible(
            first,
            f"the kubelet chooses whole GPUs, so {lists[0]} would not hold. Remove it, or ask for a slice "
            f"with {MEMORY}.",
        )
    if names.GPU_UUID in texts:
        raise Unconvertible(first, f"the pod has both {lists[0]} and {names.GPU_UUID}. Keep one of them.")
    for key in lists:
        for uuid in _items(texts[key]):
            if not re.fullmatch("GPU-[0-9A-Za-z-]+", uuid):
                raise Unconvertible(
                    (*at, key),
                    f"{key} has {quote(uuid)}, which is not a GPU's UUID. Copy it from nvidia-smi -L.",
                )
    joined = ",".join(_UUID_LISTS[key] + uuid for key in lists for uuid in _items(texts[key]))
    try:
        PlacementOptions.from_annotations({names.GPU_UUID: joined})
    except InvalidRequest as error:
        raise Unconvertible(first, str(error)) from None
    return joined
