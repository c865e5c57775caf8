"""The command, with a gauge of its event loop's tasks."""

import asyncio

from prometheus_client import Gauge

from detproxy import app
from detproxy.cli.main import main


class Metrics(app.Metrics):
    def __init__(self):
        super().__init__()
        gauge = Gauge("tasks", "", registry=self.registry)
        gauge.set_function(lambda: len(asyncio.all_tasks()))


app.Metrics = Metrics
main()
