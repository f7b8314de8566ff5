"""How format 1 names an allocation's owner.

It keeps the first three sources apart by where it puts them. Any other source goes before the UID.
"""

from nearfit.model.allocation import SLICES, WHOLE_GPUS, Owner, Source
from nearfit.model.units import PodUid

PLAIN_SOURCES = (SLICES, WHOLE_GPUS)


def owner_key(source: Source, uid: PodUid) -> str:
    return uid if source in PLAIN_SOURCES else f"{source}/{uid}"


def parse_owner(key: str, *, whole: bool = False) -> Owner:
    source, slash, uid = key.partition("/")
    return (
        Owner(Source(source), PodUid(uid)) if slash else Owner(WHOLE_GPUS if whole else SLICES, PodUid(key))
    )
