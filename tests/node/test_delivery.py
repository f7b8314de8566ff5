"""What reaches a container on each kind of node. tests/cluster/test_delivery.py runs them for real."""

import json
import shutil

import msgspec
import pytest

from nearfit.host.gpus import DeviceInventory
from nearfit.model.allocation import SLICES
from nearfit.model.errors import NearfitError
from nearfit.simulation.kubelet import NotStarted
from tests.support import toolkit
from tests.support.node import HOST, MEMORY, WHOLE
from tests.support.rigs import gpus_of
from tests.support.standin import uuid

CONTROL = {"/dev/nvidiactl", "/dev/nvidia-uvm", "/dev/nvidia-uvm-tools"}
BY_UUID = {uuid(0): 0, uuid(1): 1}
GKE = "/home/kubernetes/bin/nvidia"
NVIDIAS_FILE = "k8s.device-plugin.nvidia.com-gpu.json"
ASKS = pytest.mark.parametrize("ask", [{MEMORY: 10}, {WHOLE: 1}], ids=["slice", "whole"])


def start(desk, ask, **flags):
    """GPU 0 serves the request, and GPU 1 is there to be given by mistake."""
    desk.start(whole_gpus="0" if WHOLE in ask else "1", **flags)


def given(desk, pod, key):
    """What the runtime would add to the container, from every CDI name that the kubelet passes it."""
    names = {device.name for _, reply in pod.held["main"].values() for device in reply.cdi_devices}
    found = []
    for path in desk.host.cdi.glob("*.json"):
        spec = json.loads(path.read_text())
        devices = [d for d in spec["devices"] if f"{spec['kind']}={d['name']}" in names]
        for part in [spec, *devices] if devices else ():
            found += part.get("containerEdits", {}).get(key, [])
    return found


def nodes(desk, pod):
    return {node.get("hostPath", node["path"]) for node in given(desk, pod, "deviceNodes")}


def variable(pod):
    assert pod.env["main"]["NEARFIT_GPU_UUIDS"] == uuid(0)
    return pod.env["main"]["NVIDIA_VISIBLE_DEVICES"]


def why_it_waits(desk, pod):
    with pytest.raises(NearfitError) as refusal:
        desk.kubelet.start_containers(pod)
    desk.tick()
    return desk.state.held_back[pod.uid] if WHOLE in pod.held["main"] else str(refusal.value)


def with_the_operator(desk, runtime):
    desk.toolkit.unlink()
    toolkit.write(desk.toolkit.with_name("management.yaml"), toolkit.management_spec([0, 1]))
    runtime.add("/dev/nvidia-caps/nvidia-cap1")
    runtime.with_nvidias_runtime()


@ASKS
@pytest.mark.parametrize("names", [BY_UUID, {"1": 0, "0": 1}], ids=["uuid", "index"])
def test_the_toolkits_spec_gives_its_own_node_the_control_nodes_and_the_driver(desk, runtime, ask, names):
    toolkit.write(desk.toolkit, toolkit.spec(names))
    start(desk, ask)
    pod = desk.run("a", ask)
    assert nodes(desk, pod) == {"/dev/nvidia0", *CONTROL}
    assert [mount["hostPath"] for mount in given(desk, pod, "mounts")] == [toolkit.LIBCUDA]
    assert not any({"major", "minor"} & node.keys() for node in given(desk, pod, "deviceNodes"))
    assert (variable(pod), desk.warnings()) == (uuid(0), "")


@ASKS
def test_the_operators_management_spec_gives_one_gpu_although_it_lists_them_all(desk, runtime, ask):
    with_the_operator(desk, runtime)
    start(desk, ask)
    pod = desk.run("a", ask)
    assert nodes(desk, pod) == {"/dev/nvidia0", *CONTROL}
    assert (len(given(desk, pod, "mounts")), desk.warnings()) == (1, "")


def test_the_variable_is_void_only_under_a_runtime_that_would_act_on_it(desk, runtime):
    with_the_operator(desk, runtime)
    desk.start(whole_gpus="1")
    plain, classy = (desk.kubelet.admit(name, {"main": {MEMORY: 10}}) for name in ("plain", "classy"))
    runtime.pod_handlers[classy.uid] = "nvidia"
    for pod in (plain, classy):
        desk.kubelet.start_containers(pod)
    assert (variable(plain), variable(classy)) == (uuid(0), "void")
    assert desk.run("whole", {WHOLE: 1}).env["main"]["NVIDIA_VISIBLE_DEVICES"] == "void"


def test_a_slice_is_rebuilt_from_a_spec_whose_variable_is_void_and_from_a_released_one(desk, runtime):
    runtime.with_nvidias_runtime("nvidia")
    desk.start()
    new, old = desk.run("new", {MEMORY: 70}), desk.run("old", {MEMORY: 70})
    granted = desk.state.of(SLICES)
    path = desk.host.cdi / f"nearfit-pod-{old.uid}.json"
    text = path.read_text().replace('"NVIDIA_VISIBLE_DEVICES=void",', "")
    path.write_text(text.replace("NEARFIT_GPU_UUIDS", "NVIDIA_VISIBLE_DEVICES"))
    (desk.host.state / "checkpoint.json").unlink()
    desk.start()
    assert (variable(new), desk.state.of(SLICES)) == ("void", granted)


@ASKS
def test_nvidias_runtime_as_the_default_needs_only_the_variable(desk, runtime, ask):
    desk.toolkit.unlink()
    runtime.with_nvidias_runtime("nvidia")
    start(desk, ask)
    pod = desk.run("a", ask)
    assert (variable(pod), nodes(desk, pod), desk.warnings()) == (uuid(0), set(), "")


def test_with_only_a_runtime_class_a_slice_without_that_class_waits(desk, runtime):
    desk.toolkit.unlink()
    runtime.with_nvidias_runtime()
    desk.start(whole_gpus="1")
    plain, classy = (desk.kubelet.admit(name, {"main": {MEMORY: 10}}) for name in ("plain", "classy"))
    runtime.pod_handlers[classy.uid] = "nvidia"
    desk.kubelet.start_containers(classy)
    assert variable(classy) == uuid(0)
    assert "runtimeClassName" in why_it_waits(desk, plain)
    assert "pods may need the runtime class" in desk.warnings()


def test_with_only_a_runtime_class_a_whole_gpu_goes_only_to_a_pod_with_that_class(desk, runtime):
    desk.toolkit.unlink()
    runtime.with_nvidias_runtime()
    desk.start(whole_gpus="0")
    classy = desk.kubelet.admit("classy", {"main": {WHOLE: 1}})
    runtime.pod_handlers[classy.uid] = "nvidia"
    desk.tick()
    desk.stop()
    desk.kubelet.start_containers(classy)
    assert variable(classy) == uuid(0)

    desk.start()
    desk.kubelet.delete(classy)
    plain = desk.kubelet.admit("plain", {"main": {WHOLE: 1}})
    assert "runtimeClassName" in why_it_waits(desk, plain)
    toolkit.write(desk.toolkit, toolkit.spec(BY_UUID))
    desk.tick(3)
    desk.kubelet.start_containers(plain)
    assert nodes(desk, plain) == {"/dev/nvidia0", *CONTROL}


@ASKS
def test_after_a_reboot_a_container_waits_for_the_operators_spec(desk, runtime, ask):
    with_the_operator(desk, runtime)
    start(desk, ask)
    pod = desk.run("a", ask)
    desk.tick()
    desk.reboot()
    (path := desk.toolkit.with_name("management.yaml")).unlink()
    desk.start()
    with pytest.raises(NearfitError):
        desk.bring_back(pod)

    toolkit.write(path, toolkit.management_spec([0, 1]))
    desk.tick(3)
    desk.kubelet.start_containers(pod)
    assert nodes(desk, pod) == {"/dev/nvidia0", *CONTROL}


@ASKS
def test_the_operators_class_does_not_stand_in_for_its_stale_spec(desk, runtime, ask):
    with_the_operator(desk, runtime)
    runtime.on_host(toolkit.LIBCUDA).unlink()
    start(desk, ask)
    pod = desk.kubelet.admit("a", {"main": ask})
    runtime.pod_handlers[pod.uid] = "nvidia"
    assert "management.yaml names" in why_it_waits(desk, pod)


def test_a_whole_gpu_that_has_no_device_node_does_not_take_cdi_from_the_others(desk, runtime):
    with_the_operator(desk, runtime)
    toolkit.write(desk.toolkit.with_name("management.yaml"), toolkit.spec(BY_UUID))
    runtime.on_host("/dev/nvidia1").unlink()
    desk.start(whole_gpus="all")
    assert nodes(desk, desk.run("a", {WHOLE: 1})) == {"/dev/nvidia0", *CONTROL}
    pod = desk.kubelet.admit("b", {"main": {WHOLE: 1}})
    runtime.pod_handlers[pod.uid] = "nvidia"
    assert "The host has no /dev/nvidia1" in why_it_waits(desk, pod)


@pytest.mark.parametrize("case", ["a spec is required", "the runtime is silent and the spec is stale"])
def test_a_whole_gpu_is_left_to_nvidias_default_runtime_although(desk, runtime, case):
    runtime.with_nvidias_runtime("nvidia")
    runtime.on_host(toolkit.LIBCUDA).unlink()
    if "silent" in case:
        runtime.stop()
    desk.start(whole_gpus="0", toolkit_cdi="required" if "required" in case else "optional")
    pod = desk.run("a", {WHOLE: 1})
    assert (variable(pod), nodes(desk, pod)) == (uuid(0), set())


@ASKS
@pytest.mark.parametrize("default", ["nvidia", "runc"])
def test_a_spec_with_which_cuda_cannot_start_is_passed_over(desk, runtime, ask, default):
    spec = toolkit.spec(BY_UUID)
    del spec["containerEdits"]["deviceNodes"][0]
    toolkit.write(desk.toolkit, spec)
    runtime.on_host("/dev/nvidia-uvm").unlink()
    runtime.with_nvidias_runtime(default)
    start(desk, ask)
    pod = desk.kubelet.admit("a", {"main": ask})
    if default == "nvidia":
        desk.kubelet.start_containers(pod)
        assert (variable(pod), nodes(desk, pod)) == (uuid(0), set())
    else:
        assert "nvidia-modprobe" in why_it_waits(desk, pod)


@ASKS
def test_a_gpu_with_no_minor_number_takes_the_entry_under_its_uuid(desk, runtime, ask):
    devices = desk.source.inventory.devices
    desk.source.inventory = DeviceInventory(
        2, {**devices, 0: msgspec.structs.replace(devices[0], minor=None)}
    )
    toolkit.write(desk.toolkit, toolkit.spec({uuid(0): 5, uuid(1): 1}))
    start(desk, ask)
    assert nodes(desk, desk.run("a", ask)) == {"/dev/nvidia5", *CONTROL}
    assert "is used unchecked" in desk.warnings()


def test_a_link_that_loops_is_named_and_hides_no_other_spec(desk, runtime):
    (link := desk.toolkit.with_name("loop.yaml")).symlink_to("loop.yaml")
    desk.start()
    assert nodes(desk, desk.run("a", {MEMORY: 10})) == {"/dev/nvidia0", *CONTROL}
    assert str(link) in desk.warnings()


@ASKS
def test_bottlerockets_runtime_ignores_the_variable_so_its_spec_is_needed(desk, runtime, ask):
    runtime.with_nvidias_runtime("nvidia")
    config = "accept-nvidia-visible-devices-envvar-when-unprivileged = false"
    runtime.add("/etc/nvidia-container-runtime/config.toml", text=config)
    desk.toolkit.unlink()
    start(desk, ask)
    pod = desk.kubelet.admit("a", {"main": ask})
    assert "set to ignore NVIDIA_VISIBLE_DEVICES" in why_it_waits(desk, pod)

    toolkit.write(desk.toolkit, toolkit.spec(BY_UUID))
    desk.tick(3)
    desk.kubelet.start_containers(pod)
    assert (variable(pod), nodes(desk, pod)) == (uuid(0), {"/dev/nvidia0", *CONTROL})


@ASKS
def test_gkes_driver_directory_is_mounted_where_cuda_images_look(desk, runtime, ask):
    desk.toolkit.unlink()
    runtime.add(f"{GKE}/lib64/libcuda.so.580.65.06")
    runtime.on_host(f"{GKE}/lib64/libcuda.so.1").symlink_to(f"{GKE}/lib64/libcuda.so.580.65.06")
    start(desk, ask)
    pod = desk.run("a", ask)
    [mount] = given(desk, pod, "mounts")
    assert (mount["hostPath"], mount["containerPath"], mount["options"][0]) == (
        GKE,
        "/usr/local/nvidia",
        "ro",
    )
    assert (variable(pod), nodes(desk, pod), desk.warnings()) == (uuid(0), {"/dev/nvidia0", *CONTROL}, "")


@ASKS
@pytest.mark.parametrize("mode", ["optional", "required"])
def test_where_nothing_delivers_a_container_waits_until_something_does(desk, runtime, ask, mode):
    desk.toolkit.unlink()
    start(desk, ask, toolkit_cdi=mode)
    desk.run("only-host-memory", {HOST: 1})
    pod = desk.kubelet.admit("a", {"main": ask})
    reason = why_it_waits(desk, pod)
    assert reason.startswith("waiting for the toolkit") and "nvidia-ctk cdi generate" in reason
    assert "Containers wait for their GPU" in desk.warnings()

    toolkit.write(desk.toolkit, toolkit.spec(BY_UUID))
    desk.tick(3)
    desk.kubelet.start_containers(pod)
    assert "/dev/nvidia0" in nodes(desk, pod)
    assert (desk.state.held_back, "GPU" in desk.warnings()) == ({}, False)


@ASKS
def test_a_container_does_not_restart_once_the_driver_files_have_gone(desk, runtime, ask):
    start(desk, ask)
    pod = desk.run("a", ask)
    runtime.on_host(toolkit.LIBCUDA).unlink()
    desk.tick(3)
    with pytest.raises(NearfitError):
        desk.kubelet.start_containers(pod)
    assert f"{desk.toolkit} names '{toolkit.LIBCUDA}', which is not on the host" in desk.warnings()


@ASKS
@pytest.mark.parametrize("silence", ["no socket", "docker"])
def test_where_the_runtime_cannot_be_asked_a_container_starts_with_a_warning(desk, runtime, ask, silence):
    desk.toolkit.unlink()
    runtime.stop() if silence == "no socket" else setattr(runtime, "name", "docker")
    start(desk, ask)
    assert variable(desk.run("a", ask)) == uuid(0)
    assert "containers may start without their GPU" in desk.warnings()


def test_a_spec_is_still_used_when_the_hosts_files_and_the_runtime_are_out_of_sight(desk, runtime):
    runtime.stop()
    shutil.rmtree(runtime.host_root / "usr")
    desk.start()
    assert nodes(desk, desk.run("a", {MEMORY: 10})) == {"/dev/nvidia0", *CONTROL}


def test_a_runtime_that_restarts_is_asked_again_and_meanwhile_its_last_answer_stands(desk, runtime):
    desk.toolkit.unlink()
    desk.start()
    pod = desk.kubelet.admit("a", {"main": {MEMORY: 10}})
    runtime.stop()
    desk.tick(3)
    assert "has no NVIDIA runtime" in why_it_waits(desk, pod)
    runtime.with_nvidias_runtime("nvidia")
    runtime.start()
    desk.kubelet.start_containers(pod)
    assert variable(pod) == uuid(0)


@pytest.mark.parametrize("delivers", ["handler", "hook", None])
def test_cri_o_delivers_through_a_handler_or_a_hook(desk, runtime, delivers):
    desk.toolkit.unlink()
    runtime.name, runtime.version, runtime.config = "cri-o", "1.34.1", {}
    runtime.listed = ["crun", "kata-nvidia-gpu", *["nvidia"] * (delivers == "handler")]
    runtime.add(*["/usr/share/containers/oci/hooks.d/oci-nvidia-hook.json"] * (delivers == "hook"))
    desk.start()
    pod = desk.kubelet.admit("a", {"main": {MEMORY: 10}})
    if delivers:
        desk.kubelet.start_containers(pod)
        assert variable(pod) == uuid(0)
    else:
        assert "cri-o 1.34.1 has no NVIDIA runtime" in why_it_waits(desk, pod)


def test_with_cdi_off_a_slice_waits_and_a_whole_gpu_needs_nvidias_runtime(desk, runtime):
    runtime.config["enableCDI"] = False
    desk.start(whole_gpus="0")
    assert "ignores CDI" in why_it_waits(desk, desk.kubelet.admit("a", {"main": {MEMORY: 10}}))
    with pytest.raises(NotStarted, match="would not reach the container"):
        desk.kubelet.admit("b", {"main": {WHOLE: 1}})
    runtime.with_nvidias_runtime("nvidia")
    desk.start()
    pod = desk.run("c", {WHOLE: 1})
    assert (variable(pod), nodes(desk, pod)) == (uuid(0), set())


def with_a_node(spec, place, **node):
    place = spec if place == "common" else spec["devices"][0]
    place["containerEdits"]["deviceNodes"].append(node)
    return spec


WRONG = {
    "swapped minors": lambda: toolkit.spec({uuid(0): 1, uuid(1): 0}),
    "another machine's": lambda: toolkit.spec({uuid(8): 0, uuid(9): 1}),
    "a second GPU in its entry": lambda: with_a_node(toolkit.spec(BY_UUID), "own", path="/dev/nvidia1"),
    "a GPU for every container": lambda: with_a_node(toolkit.spec(BY_UUID), "common", path="/dev/nvidia1"),
    "a GPU under another name": lambda: with_a_node(
        toolkit.spec(BY_UUID), "own", path="/dev/nvidia0", hostPath="/dev/nvidia1"
    ),
    "a MIG capability": lambda: with_a_node(
        toolkit.spec(BY_UUID), "own", path="/dev/nvidia-caps/nvidia-cap9"
    ),
}


@ASKS
@pytest.mark.parametrize("fault", WRONG)
def test_a_stale_or_foreign_spec_is_named_and_never_gives_anothers_gpu(desk, runtime, ask, fault):
    toolkit.write(desk.toolkit, WRONG[fault]())
    start(desk, ask)
    assert nodes(desk, desk.run("a", ask)) == {"/dev/nvidia0", *CONTROL}
    assert f"{desk.toolkit} is stale, or from another machine" in desk.warnings()


@pytest.mark.parametrize(("card", "is_given"), [("card1", True), ("card2", False)])
def test_a_drm_node_is_given_only_if_sysfs_says_that_it_is_this_gpus(desk, runtime, card, is_given):
    device = msgspec.structs.replace(desk.source.inventory.devices[0], bus_id="00000000:1B:00.0")
    desk.source.inventory = DeviceInventory(1, {0: device})
    (desk.host.root / "sys/bus/pci/devices/0000:1b:00.0/drm/card1").mkdir(parents=True)
    runtime.add(f"/dev/dri/{card}")
    toolkit.write(desk.toolkit, with_a_node(toolkit.spec(BY_UUID), "own", path=f"/dev/dri/{card}"))
    desk.start()
    assert (f"/dev/dri/{card}" in nodes(desk, desk.run("a", {MEMORY: 10}))) == is_given
    assert ("is stale" in desk.warnings()) != is_given


def test_device_nodes_below_a_driver_containers_root_are_found_there(desk, runtime):
    spec, root = toolkit.management_spec([1]), "/run/nvidia/driver"
    for node in spec["devices"][0]["containerEdits"]["deviceNodes"]:
        node["hostPath"] = root + node["path"]
    runtime.add(*(root + path for path in ("/dev/nvidia0", "/dev/nvidia1", *CONTROL)))
    toolkit.write(desk.toolkit, spec)
    desk.start()
    assert nodes(desk, desk.run("a", {MEMORY: 10})) == {root + path for path in ("/dev/nvidia0", *CONTROL)}


@pytest.mark.parametrize("suffix", [".json", ".yaml"])
def test_a_spec_that_is_cut_anywhere_gives_all_the_drivers_libraries_or_is_named(desk, runtime, suffix):
    desk.toolkit.unlink()
    libraries = [
        toolkit.LIBCUDA.replace("libcuda", name) for name in ("libcuda", "libnvidia-ml", "libnvoptix")
    ]
    runtime.add(*libraries)
    spec = toolkit.spec(BY_UUID, {library: library for library in libraries})
    toolkit.write(path := desk.toolkit.with_suffix(suffix), spec)
    text, outcomes = path.read_text(), set()
    desk.start(whole_gpus="1")
    pod = desk.kubelet.admit("a", {"main": {MEMORY: 10}})
    line_ends = [end + 1 for end, character in enumerate(text) if character == "\n"]
    for end in sorted({*range(0, len(text), 7), *line_ends, len(text)}):
        path.write_text(text[:end])
        desk.tick(3)
        try:
            desk.kubelet.start_containers(pod)
        except NearfitError as error:
            outcomes.add("waits")
            assert str(path) in str(error) and str(path) in desk.warnings(), text[:end]
        else:
            mounts = given(desk, pod, "mounts")
            outcomes.add(len(mounts))
            assert nodes(desk, pod) == {"/dev/nvidia0", *CONTROL}
            assert mounts == spec["containerEdits"]["mounts"][: len(mounts)], text[:end]
            assert (f"{path} may have been cut short" in desk.warnings()) == (len(mounts) < 3)
    assert outcomes == {"waits", 3} | ({2} if suffix == ".yaml" else set())


@pytest.mark.parametrize(
    "edits", [{"deviceNodes": [3]}, {"mounts": {"a": 1}}, {"hooks": [{"path": None}]}, {"env": "A=1"}]
)
def test_a_malformed_spec_is_named_and_the_next_is_used(desk, runtime, edits):
    toolkit.write(desk.host.cdi / "later.yaml", toolkit.spec(BY_UUID) | {"containerEdits": edits})
    desk.start()
    assert nodes(desk, desk.run("a", {MEMORY: 10})) == {"/dev/nvidia0", *CONTROL}
    assert "later.yaml is not a readable CDI spec" in desk.warnings()


def test_a_stale_spec_that_nvidias_plugin_left_is_replaced(desk, runtime):
    stale = toolkit.spec({uuid(0): 1, uuid(1): 0}) | {"kind": "k8s.device-plugin.nvidia.com/gpu"}
    toolkit.write(desk.host.cdi / NVIDIAS_FILE, stale)
    desk.start(whole_gpus="0")
    pod = desk.run("a", {WHOLE: 1})
    assert (gpus_of(pod), nodes(desk, pod)) == ([0], {"/dev/nvidia0", *CONTROL})


def test_a_stale_spec_of_that_kind_in_a_lower_directory_is_overridden(desk, runtime):
    stale = toolkit.spec({uuid(0): 1, uuid(1): 0}) | {"kind": "k8s.device-plugin.nvidia.com/gpu"}
    toolkit.write(path := desk.toolkit.with_name(NVIDIAS_FILE), stale)
    runtime.config["cdiSpecDirs"].insert(0, str(path.parent))
    desk.start(whole_gpus="0")
    assert nodes(desk, desk.run("a", {WHOLE: 1})) == {"/dev/nvidia0", *CONTROL}
    assert str(path) in desk.warnings()


def test_a_stale_spec_of_that_kind_that_cannot_be_overridden_makes_the_pod_wait(desk, runtime):
    stale = toolkit.spec({uuid(0): 1, uuid(1): 0}) | {"kind": "k8s.device-plugin.nvidia.com/gpu"}
    toolkit.write(path := desk.host.cdi / "renamed.json", stale)
    desk.start(whole_gpus="0")
    assert str(path) in why_it_waits(desk, desk.kubelet.admit("a", {"main": {WHOLE: 1}}))
    assert str(path) in desk.warnings()
