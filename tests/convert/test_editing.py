"""Everything but the requests stays as it was written."""

import json
import re

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from nearfit.convert.manifests import convert_text
from tests.convert.cases import CONVERTED


def convert(text):
    return convert_text(text, "in", "default-scheduler")


# Lines that begin with - are only in the input, and lines that begin with + only in the output.
DIFFS = {
    "comments inside entries": """\
 metadata:
   annotations:
-    nvidia.com/use-gpuuuid: >- # ask first
-      GPU-aa
-    nvidia.com/nouse-gpuuuid:
-      # bad memory
-      GPU-cc
+    nearfit.io/gpu-uuid: "GPU-aa,!GPU-cc" # ask first
+    # bad memory
 spec:
   containers:
   - resources:
       limits:
-        nvidia.com/gpu: # just one
-          1 # really
-        nvidia.com/gpumem: 1024
+        # just one
+        # really
+        nearfit.io/gpu-memory-gib: 1
       requests: {cpu: 1,
-        nvidia.com/gpu: # the same
-          1, nvidia.com/gpumem: 1024}
+        # the same
+        nearfit.io/gpu-memory-gib: 1}
""",
    "a scheduler outside any pod": """\
 metadata: {annotations: {kubectl.kubernetes.io/last-applied-configuration: nvidia.com/gpumem}}
 predictor:
-  schedulerName: hami-scheduler
-  model: {resources: {limits: {nvidia.com/gpumem: 1024}}}
+  schedulerName: default-scheduler
+  model: {resources: {limits: {nearfit.io/gpu-memory-gib: 1}}}
""",
    "comments, quotes and other documents": """\
 # Größe 显存 🙂
 %YAML 1.1
 ---
 kind:   ConfigMap
 data: {text: "nvidia.com/gpu: 1", gpu-memory: '8'}
 ...
 ---
 ---   # the pod
 spec:
-    schedulerName:  'hami-scheduler' # ours
+    schedulerName:  'default-scheduler' # ours
     containers:
     -   resources:
           limits:
-            nvidia.com/gpu: 1   # one is enough
+            # one is enough

             # The model needs this.
-            "nvidia.com/gpumem":   "3000"  # measured
+            "nearfit.io/gpu-memory-gib":   "3"  # measured
             cpu: 0x10
-            nvidia.com/priority: 1
 # The end
""",
    "flow maps over several lines": """\
 resources:
   limits: {
-    nvidia.com/gpu: 1, # first
+     # first
     cpu: 1,
-    nvidia.com/gpumem: !!int 1024,
-    nvidia.com/priority: 1,
+    nearfit.io/gpu-memory-gib: 1,
   }
-  requests: { nvidia.com/gpu: 1, nvidia.com/gpumem: 1024, nvidia.com/priority: 1 }
+  requests: { nearfit.io/gpu-memory-gib: 1 }
""",
    "new resources after a block of text": """\
 metadata:
-  annotations: # for KAI
-    gpu-fraction: >-
-      0.5
+  annotations: {} # for KAI
 spec:
   containers:
     - name: main # the only one
+      resources:
+        limits:
+          nearfit.io/gpu-percent: 50
       args:
         - |
           run

""",
    "a container with no short entry": """\
-metadata: {annotations: {gpu-memory: 1024}}
+metadata: {annotations: {}}
 spec:
   containers:
-  - args:
+  - resources:
+      limits:
+        nearfit.io/gpu-memory-gib: 1
+    args:
     - run
""",
    "empty values": """\
-- metadata: {annotations: {gpu-fraction: .5, a: b}}
+- metadata: {annotations: {a: b}}
   spec:
     containers:
     - resources: # none
+        limits:
+          nearfit.io/gpu-percent: 50
-- metadata: {annotations: {gpu-fraction: .5}}
-  spec: {containers: [{resources: {limits: null}}]}
+- metadata: {annotations: {}}
+  spec: {containers: [{resources: {limits: {nearfit.io/gpu-percent: 50}}}]}
""",
    "anchors whose uses agree": """\
 containers:
 - resources: &all
     limits: &limits
-      nvidia.com/gpu: 1
-      nvidia.com/gpumem: &size 2048
+      nearfit.io/gpu-memory-gib: 2
     requests: *limits
 - resources: *all
 - resources:
     limits:
       <<: *limits
       cpu: 2
 - resources:
     limits:
       <<: [*limits]
-      nvidia.com/gpumem: 4096
-- resources: {limits: {nvidia.com/gpumem: *size}}
+      nearfit.io/gpu-memory-gib: 4
+- resources: {limits: {nearfit.io/gpu-memory-gib: 2}}
""",
    "JSON": r"""
 {
-  "metadata": {"annotations": {"gpu-fraction": "0.5", "mood": "\ud83d\ude42"}},
+  "metadata": {"annotations": {"mood": "\ud83d\ude42"}},
   "spec": {"containers": [{
-    "name": "main"
+    "name": "main",
+    "resources": {"limits": {"nearfit.io/gpu-percent": 50}}
   }]}
 }
""",
}


def sides(diff):
    return ("\n".join(line[1:] for line in diff.split("\n") if line[:1] != other) for other in "+-")


SAVED = {
    "as it is": lambda text: text,
    "with CRLF and a BOM": lambda text: "\ufeff" + text.replace("\n", "\r\n"),
    "with no last line end": lambda text: text.rstrip("\n"),
}


@pytest.mark.parametrize("saved", SAVED)
@pytest.mark.parametrize("case", DIFFS)
def test_only_the_requests_change(case, saved):
    before, after = map(SAVED[saved], sides(DIFFS[case]))
    result = convert(before)
    assert (result.text, result.refusals) == (after, 0)


@pytest.mark.parametrize(
    "text",
    [
        # The second container must keep nvidia.com/gpu, which the first must lose.
        "a: {limits: {<<: &one {nvidia.com/gpu: 1}, nvidia.com/gpumem: 1024}}\nb: {limits: *one}\n",
        # Only the first container is given the fraction.
        "metadata: {annotations: {gpu-fraction: .5}}\n"
        "spec: {containers: [{resources: &r {limits: {cpu: 1}}}, {resources: *r}]}\n",
        "a: {limits: {nvidia.com/gpumem: &size 1024}}\nenv: *size\n",
        "a: {limits: {nvidia.com/gpumem: 1024, nvidia.com/gpumem: 2048}}\n",
    ],
)
def test_an_edit_that_would_change_something_else_is_refused(text):
    other = "---\nlimits: {%s}\n"

    result = convert(text + other % "nvidia.com/gpumem: 1024")

    assert result.text == text + other % "nearfit.io/gpu-memory-gib: 1"
    [message] = result.messages
    assert re.match(r"in:[12]:\d+: not converted: .* Write out the anchors", message)


@given(st.sampled_from(list(CONVERTED)), st.randoms(use_true_random=False), st.data())
def test_any_order_and_mix_of_styles_is_converted_and_keeps_every_comment(case, random, data):
    def restyle(node):
        if isinstance(node, yaml.CollectionNode):
            node.flow_style = random.random() < 0.2
            if isinstance(node, yaml.MappingNode):
                random.shuffle(node.value)
            for item in node.value:
                for child in item if isinstance(item, tuple) else [item]:
                    restyle(child)
        else:
            node.style = random.choice([None, "'", '"']) if node.tag.endswith("str") else None
        return node

    before, after = CONVERTED[case]
    tree = restyle(yaml.compose(json.dumps(before)))
    lines = yaml.serialize(tree, indent=data.draw(st.integers(2, 5)), width=60).splitlines()
    text = "".join(line + random.choice(["\n", "\n\n", f" # {n}, {{\n"]) for n, line in enumerate(lines))
    if yaml.safe_load(text) != before:
        return  # A comment landed inside a folded string.

    result = convert(text)

    assert yaml.load(result.text, yaml.BaseLoader) == yaml.load(json.dumps(after), yaml.BaseLoader)
    assert re.findall("#.*", result.text) == re.findall("#.*", text)
