"""Runs nvitop-exporter's own collector and server, under that package's Python.

It prints its port and the CPU seconds of each collection, then serves until its input closes. Giving it a
hostname turns off the route probe that it would make at start.
"""

import json
import sys
import time

from nvitop import Device
from nvitop_exporter.exporter import PrometheusExporter
from prometheus_client import start_wsgi_server

devices = Device.all()
exporter = PrometheusExporter(devices, hostname="bench")
server, _ = start_wsgi_server(0, addr="127.0.0.1")
costs = []
for _ in range(int(sys.argv[1])):
    # nvitop reuses some readings for up to a second.
    time.sleep(1)
    began = time.process_time()
    for device in devices:
        exporter.update_device(device)
    costs.append(time.process_time() - began)
print(json.dumps({"port": server.server_port, "costs": costs}), flush=True)
sys.stdin.read()
