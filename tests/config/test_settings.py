import re
from pathlib import Path

import pytest

from nearfit.config import ray, scheduler
from nearfit.config.node import OPTIONS, load_settings
from nearfit.model.errors import NearfitError
from tests.support.node import GIB

PLAIN = "whole-gpus: 0,1\nreserved-memory: 0=4Gi,1=2Gi\nsample-interval: 2\n"


@pytest.fixture
def load(tmp_path):
    def load(content, flags=None, environ=None):
        path = tmp_path / "config.yaml"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return load_settings(flags or {}, environ or {}, str(path))

    return load


def test_a_flag_beats_a_variable_which_beats_the_file(load):
    variables = {"NEARFIT_STATE_DIR": "/variable", "NEARFIT_CDI_DIR": "/variable", "NEARFIT_LOG_ROOT": ""}
    settings = load("state-dir: /file\ncdi-dir: /file\nlog-root: /file", {"state-dir": "/flag"}, variables)
    found = (settings.state_dir, settings.cdi_dir, settings.log_root, settings.sys_root)
    assert list(map(str, found)) == ["/flag", "/variable", "/file", "/sys"]


@pytest.mark.parametrize(
    "variant",
    [
        "\ufeff" + PLAIN,
        PLAIN.replace("\n", "\r\n"),
        PLAIN.encode("utf-16"),
        "# ours\n---\n" + PLAIN.replace("\n", "  # why\n\n") + "---\n",
        "whole_gpus: ['0', 1]\nreserved_memory: {0: 4Gi, '1': 2048Mi}\nsample_interval: \"2\"\ncdi-dir:",
        '{"whole-gpus":[0,1], "reserved-memory":{"0":4294967296,"1":"2Gi"}, "sample-interval":"2000ms"}',
        "whole-gpus:\n  - 0\n  - 01\nreserved-memory: 0 = 4Gi, 1 = 2Gi\nsample-interval: 2.0s\napis: null",
    ],
)
def test_ordinary_variants_of_the_file_read_the_same(load, variant):
    settings = load(variant)
    assert settings == load(PLAIN)
    assert (settings.reserved_memory.on(0), settings.sample_interval) == (4 * GIB, 2)


@pytest.mark.parametrize("content", ["", "# nothing\n", "---\n", "{}"])
def test_an_empty_file_gives_the_defaults(load, content):
    assert load(content) == load_settings({}, {})


LAUGHS = "a: &a [x, x, x]\n" + "".join(
    f"k{i}: &k{i} [{'*a, ' * 9}]\n".replace("*a", f"*k{i - 1}" if i else "*a") for i in range(30)
)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("whole-gpu: all", "the key 'whole-gpu' is unknown. Did you mean whole-gpus?"),
        ("state-dir: /a\nstate_dir: /b", "line 2: 'state-dir' is set twice"),
        ("- whole-gpus", "not a map of settings"),
        ("whole-gpus=all", "not a map of settings"),
        ("apis: x\n\tstate-dir: [", "line 2 is not YAML"),
        (b"state-dir: /caf\xe9", "not YAML in UTF-8"),
        ("reserved-memory: 2GB", "reserved-memory: '2GB' is not a size. Write one such as 2Gi"),
        ("#" * (1 << 20) + "\n", "over the limit of 1 MiB"),
        (LAUGHS, "aliases expand the file past the limit"),
        ("apis: &a [*a]", "names no earlier value"),
        ("apis: [[a]]", "nested too deeply"),
        ("apis: " + "[" * 500_000, "a value may be a flat list or map"),
        ("apis: [" + "a," * 400_000 + "]", "over 10000 items"),
    ],
    ids=lambda text: ascii(text[:20]),
)
def test_a_wrong_file_gets_the_cause_and_the_fix(load, content, message):
    with pytest.raises(NearfitError, match=rf"config\.yaml: .*{re.escape(message)}"):
        load(content)


def test_an_endless_or_missing_file_is_refused():
    with pytest.raises(NearfitError, match="over the limit"):
        load_settings({}, {}, "/dev/zero")
    with pytest.raises(NearfitError, match="No such file"):
        load_settings({}, {"NEARFIT_CONFIG": "/no/such.yaml"})


@pytest.mark.parametrize(
    ("key", "text", "message"),
    [
        ("reserved-memory", "2", "Add a unit, as in 2Gi"),
        ("reserved-memory", "-1Gi", "is not a size"),
        ("reserved-memory", "1e99", "over the limit"),
        ("reserved-memory", "a=1Gi", "does not name a NUMA node"),
        ("reserved-memory", "0=1Gi,0=2Gi", "a second time"),
        ("whole-gpus", "all,1", "'all' is not a GPU's index or UUID"),
        ("sample-interval", "0", "out of range"),
        ("sample-interval", "nan", "is not a duration"),
        ("metrics-address", "localhost", "Write one such as :9480"),
        ("metrics-address", ":70000", "is not an address"),
        ("gpu-backend", "cuda", "Write nvml or simulated or none"),
        ("apis", "", "Write device-plugin"),
        ("state-dir", "", "is not a path"),
    ],
)
def test_a_wrong_value_names_its_flag(key, text, message):
    with pytest.raises(NearfitError, match=f"^--{key}: .*{message}"):
        load_settings({key: text}, {})


def test_fractional_sizes_compound_durations_and_ipv6_addresses_are_accepted():
    flags = {"reserved-memory": "1.5Gi,8=500M", "reboot-grace": "1m30s", "metrics-address": "[::1]:80"}
    settings = load_settings(flags, {})
    assert [settings.reserved_memory.on(node) for node in (0, 8)] == [1.5 * GIB, 500_000_000]
    assert (settings.reboot_grace, settings.metrics_address) == (90, ("::1", 80))


@pytest.mark.parametrize(
    ("page", "options"), [("configuration", OPTIONS), ("scheduler", scheduler.OPTIONS), ("ray", ray.OPTIONS)]
)
def test_the_manual_lists_every_setting_with_its_default(page, options):
    manual = (Path(__file__).parents[2] / f"docs/{page}.md").read_text()
    assert dict(re.findall(r"^\| `--([a-z-]+)` \| (?:`([^`]*)` )?\|", manual, re.MULTILINE)) == {
        key: option.default for key, option in options.items()
    }
