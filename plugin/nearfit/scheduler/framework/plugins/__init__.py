"""The plugins, by the names that profiles and pods use. They keep no state of their own."""

from collections.abc import Mapping

from nearfit.scheduler.framework.plugin import Filter, Scorer
from nearfit.scheduler.framework.plugins.best_fit import BestFit
from nearfit.scheduler.framework.plugins.device_ids import DeviceIds
from nearfit.scheduler.framework.plugins.gpu_fit import GpuFit, refusal_status
from nearfit.scheduler.framework.plugins.gpu_model import GpuModel, SameModel
from nearfit.scheduler.framework.plugins.least_fragmentation import LeastFragmentation
from nearfit.scheduler.framework.plugins.link_quality import LinkQuality
from nearfit.scheduler.framework.plugins.node_affinity import NodeAffinity
from nearfit.scheduler.framework.plugins.node_books import NodeBooks
from nearfit.scheduler.framework.plugins.numa_fit import NumaFit
from nearfit.scheduler.framework.plugins.pack import Pack, Spread
from nearfit.scheduler.framework.plugins.resources import Resources

__all__ = ["BASE_FILTERS", "FILTERS", "HARD", "SCORERS", "SOFT", "refusal_status"]

FILTERS: Mapping[str, Filter] = {
    plugin.name: plugin
    for plugin in (
        NodeAffinity(),
        NodeBooks(),
        Resources(),
        GpuModel(),
        GpuFit(),
        NumaFit(),
        DeviceIds(),
        LinkQuality(),
        SameModel(),
    )
}
SCORERS: Mapping[str, Scorer] = {
    plugin.name: plugin
    for plugin in (LeastFragmentation(), Pack(), Spread(), LinkQuality(), SameModel(), BestFit())
}

BASE_FILTERS = ("NodeAffinity", "NodeBooks", "Resources", "GpuModel", "GpuFit", "NumaFit", "DeviceIds")
HARD = ("GpuFit", "NumaFit", "LinkQuality", "SameModel")
SOFT = ("LeastFragmentation", "Pack", "Spread", "LinkQuality", "SameModel")
