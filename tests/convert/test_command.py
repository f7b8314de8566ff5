"""`nearfit convert` as a user runs it."""

import pytest
import yaml

from nearfit.cli.convert import LARGEST_INPUT
from tests.support.cluster import DEPLOY
from tests.support.node import nearfit

POD = "spec:\n  schedulerName: %s\n  containers:\n  - resources: {limits: {%s}}\n"
HAMI = POD % ("hami-scheduler", "nvidia.com/gpumem: 3000")
OURS = POD % ("default-scheduler", "nearfit.io/gpu-memory-gib: 3")


def test_it_converts_standard_input_and_says_what_it_rounded():
    result = nearfit("convert", input=HAMI)
    assert (result.returncode, result.stdout) == (0, OURS)
    assert result.stderr.splitlines() == [
        "<stdin>:2:3: note: hami-scheduler becomes default-scheduler.",
        "<stdin>:4:26: note: nvidia.com/gpumem: 3000 MiB is rounded up to 3 GiB on each GPU.",
    ]


def test_files_become_one_stream_and_a_refusal_fails_the_command(tmp_path):
    bad = POD % ("hami-scheduler", "nvidia.com/gpumem: 3Gi")
    (tmp_path / "a.yaml").write_text(HAMI.rstrip())
    (tmp_path / "b\x1b.yaml").write_text("\ufeff" + bad)

    result = nearfit(
        "convert", "--scheduler-name=nearfit", "a.yaml", "b\x1b.yaml", "-", input="{}", cwd=tmp_path
    )

    expected = [OURS.replace("default-scheduler", "nearfit"), bad, "{}"]
    assert list(yaml.safe_load_all(result.stdout)) == [yaml.safe_load(text) for text in expected]
    assert result.returncode == 1
    assert r"b\x1b.yaml:4:26: not converted: nvidia.com/gpumem is '3Gi'" in result.stderr
    assert "1 request was left as it was" in result.stderr


def test_manifests_with_nothing_to_convert_pass_unchanged():
    text = "---\n".join(path.read_text() for path in sorted(DEPLOY.glob("[em]*/*.yaml")))
    result = nearfit("convert", input=text)
    assert "nvidia.com/gpu" in text and (result.returncode, result.stdout, result.stderr) == (0, text, "")


UNREADABLE = {
    "indentation": (b"a:\n  b: 1\n c: 2\n", "in.yaml:3:2: this is not YAML"),
    "a tab": (b"a:\n\tb: 1\n", r"in.yaml:2:1: this is not YAML at '\t'"),
    "a template": (b"image: {{ .Values.image }}\n", "in.yaml:1:9: a key is a map or a list"),
    "joined JSON": (b"{}\n{}\n", "put --- between documents"),
    "UTF-16": ("a: 1".encode("utf-16"), "in.yaml:1: this is not UTF-8"),
    "a control character": (
        "é: 1\nb: \x1b\n".encode(),
        r"in.yaml:2:4: YAML does not allow the character '\x1b'",
    ),
    "a cycle": (b"a: &a [*a]\n", "in.yaml:1:8: the alias 'a' names no earlier value"),
    "a merged list": (b"<<: [1]\n", "in.yaml:1:1: << merges something that is not a map"),
    "size": (b"#" * (LARGEST_INPUT + 1), "over the limit of 4 MiB"),
    "nesting": (b"[" * 1_000_000, "nested more than 100 deep"),
    "nesting by alias": (
        "".join(["- &0 a\n", *(f"- &{n + 1} [*{n}]\n" for n in range(999))]).encode(),
        "nested more than 100 deep",
    ),
    "an alias bomb": (
        "".join(["- &0 a\n", *(f"- &{n + 1} [*{n}, *{n}]\n" for n in range(60))]).encode(),
        "over 500,000 values",
    ),
}


@pytest.mark.parametrize("case", UNREADABLE)
def test_an_unreadable_file_is_named_and_nothing_is_written(tmp_path, case):
    content, message = UNREADABLE[case]
    (tmp_path / "in.yaml").write_bytes(content)
    result = nearfit("convert", "-", "in.yaml", input=HAMI, cwd=tmp_path)
    assert (result.returncode, result.stdout) == (1, "")
    assert result.stderr.startswith("nearfit: in.yaml") and message in result.stderr


@pytest.mark.parametrize(
    ("argument", "message"), [("gone.yaml", "cannot read 'gone.yaml'"), ("--scheduler-name=A b", "'A b'")]
)
def test_a_wrong_argument_is_named(argument, message):
    result = nearfit("convert", argument, input=HAMI)
    assert (result.returncode, result.stdout) == (1, "") and message in result.stderr
