"""Just enough of an API server, on loopback, to fail in ways that the real one cannot be made to."""

import collections
import contextlib
import copy
import json
import queue
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlsplit

NODE = "n"


class ApiServer(ThreadingHTTPServer):
    def __init__(self, directory):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.objects = {
            "pods": {},
            "poddisruptionbudgets": {},
            "podgroups": {},
            "leases": {},
            "resourceslices": {},
            "nodes": {NODE: {"metadata": {"name": NODE, "labels": {}}}},
        }
        self.watches = collections.defaultdict(set)
        self.lock, self.version = threading.RLock(), 1
        self.writes = []
        """The last word of each path that was written to, and the body."""
        self.statuses = {}
        """What to answer instead, by that word."""
        self.answering, self.held = threading.Event(), set()
        """While it is clear, evictions get no answer."""
        self.answering.set()
        self.kubeconfig = directory / "kubeconfig"
        self.kubeconfig.write_text(
            "current-context: c\ncontexts: [{name: c, context: {cluster: c, user: u}}]\n"
            "users: [{name: u, user: {token: t}}]\n"
            f"clusters: [{{name: c, cluster: {{server: 'http://127.0.0.1:{self.server_port}'}}}}]\n"
        )
        self.env = {"KUBECONFIG": str(self.kubeconfig), "NODE_NAME": NODE, "no_proxy": "*", "NO_PROXY": "*"}
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()

    def close(self):
        self.fail(503)
        self.shutdown()
        self.server_close()

    def fail(self, status):
        """Every request from now on, until it is given None."""
        with self.lock:
            self.statuses = {"*": status} if status else {}
            for watch in set().union(*self.watches.values()) if status else ():
                watch.put(None)

    def put(self, kind, name, value):
        """None deletes."""
        with self.lock:
            self.version += 1
            old = self.objects[kind].pop(name, None)
            self.objects[kind] |= {name: value} if value else {}
            for watch in self.watches[kind]:
                watch.put({"type": "MODIFIED" if value else "DELETED", "object": value or old})

    def add_pod(self, uid, name, **resources):
        metadata = {"uid": uid, "name": name, "namespace": "default"}
        self.put(
            "pods",
            name,
            {"metadata": metadata, "spec": {"containers": [{"name": "main", "resources": resources}]}},
        )

    def bind(self, binding):
        name = binding["metadata"]["name"]
        pod = copy.deepcopy(self.objects["pods"][name])
        pod["spec"]["nodeName"] = binding["target"]["name"]
        pod["metadata"]["annotations"] |= binding["metadata"]["annotations"]
        self.put("pods", name, pod)

    def written(self, word):
        return [body for found, body in self.writes if found == word]

    @property
    def labels(self):
        return self.objects["nodes"][NODE]["metadata"]["labels"]

    @property
    def annotations(self):
        return self.objects["nodes"][NODE]["metadata"].get("annotations", {})

    def label(self, labels, annotations=None):
        with self.lock:
            both = {"labels": labels, "annotations": self.annotations | (annotations or {})}
            kept = {key: {k: v for k, v in some.items() if v is not None} for key, some in both.items()}
            self.put("nodes", NODE, self.objects["nodes"][NODE] | {"metadata": {"name": NODE, **kept}})

    @property
    def node_status(self):
        return {"conditions": [], "allocatable": {}} | self.objects["nodes"][NODE].get("status", {})

    def set_node_status(self, **fields):
        with self.lock:
            self.put("nodes", NODE, self.objects["nodes"][NODE] | {"status": self.node_status | fields})

    def patch_node_status(self, body, content_type):
        """Returns False if a JSON patch's test fails. Only a strategic merge keeps the other conditions."""
        if content_type == "application/json-patch+json":
            counts = dict(self.node_status["allocatable"])
            for step in body:
                resource = step["path"].removeprefix("/status/allocatable/").replace("~1", "/")
                if step["op"] == "test" and counts.get(resource) != step["value"]:
                    return False
                counts[resource] = step["value"]
            self.set_node_status(allocatable=counts)
            return True
        kept = self.node_status["conditions"] if "strategic" in content_type else []
        merged = {found["type"]: found for found in (*kept, *body["status"]["conditions"])}
        self.set_node_status(conditions=[found for found in merged.values() if "$patch" not in found])
        return True

    def events(self, name):
        bodies = self.written("events")
        return [
            (body["reason"], body["message"]) for body in bodies if body["involvedObject"]["name"] == name
        ]


class _Handler(BaseHTTPRequestHandler):
    def _begin(self, usual):
        self.word = self.path.partition("?")[0].rpartition("/")[2]
        status = self.server.statuses.get(self.word) or self.server.statuses.get("*") or usual
        status = 404 if status == 200 and self.word not in self.server.objects else status
        self.send_response(status)
        return status == usual

    def do_GET(self):
        server, watch = self.server, queue.SimpleQueue()
        is_served = self._begin(200)
        self.end_headers()
        if not is_served:
            return
        with server.lock:
            query = dict(parse_qsl(urlsplit(self.path).query))
            # No pod here has succeeded, or is a RayJob's submitter.
            is_empty = "phase=Succeeded" in query.get("fieldSelector", "") or "!" in query.get(
                "labelSelector", ""
            )
            items = [] if is_empty else list(server.objects[self.word].values())
            if "watch" not in query:
                start = int(query.get("continue", 0))
                end = start + int(query["limit"])
                metadata = {"resourceVersion": str(server.version), "continue": str(end) * (end < len(items))}
                self.wfile.write(json.dumps({"metadata": metadata, "items": items[start:end]}).encode())
                return
            if "*" in server.statuses:
                return  # The failure began after this watch was accepted, and ends it like the others.
            for item in items if query["resourceVersion"] != str(server.version) else ():
                watch.put({"type": "ADDED", "object": item})
            server.watches[self.word].add(watch)
        with contextlib.suppress(ConnectionError):
            for event in iter(watch.get, None):
                event["object"]["metadata"]["resourceVersion"] = "1"
                self.wfile.write(b"" if is_empty else json.dumps(event).encode() + b"\n")
        with server.lock:
            server.watches[self.word].remove(watch)

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if self.path == f"/api/v1/nodes/{NODE}/status":
            self._patch_node_status(body)
            return
        is_served = self._begin(201)
        if self.word == "eviction":
            self.server.held.add(self.word)
            self.server.answering.wait(60)
        self.server.writes.append((self.word if is_served else f"refused {self.word}", body))
        if is_served and self.word == NODE:
            metadata = body["metadata"]
            self.server.label(self.server.labels | metadata.get("labels", {}), metadata.get("annotations"))
        if is_served and self.word == "binding":
            self.server.bind(body)
        self.end_headers()

    do_PATCH = do_POST

    def _patch_node_status(self, body):
        server = self.server
        with server.lock:
            status = server.statuses.get("status") or server.statuses.get("*")
            status = status or (200 if server.patch_node_status(body, self.headers["Content-Type"]) else 422)
            server.writes.append(("status" if status == 200 else "refused status", body))
        self.send_response(status)
        self.end_headers()

    def log_message(self, *_):
        pass
