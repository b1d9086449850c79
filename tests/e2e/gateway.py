"""Real Envoy, with the chart's configuration."""

import json
from collections.abc import Callable
from typing import Any

import yaml

from harness import CHART, Kvatlas, Scene, await_port, free_port


class Config:
    """The parts of it that tests change."""

    def __init__(self, text: str) -> None:
        self.all = yaml.safe_load(text)
        self.gateway, self.listener, self.statistics = self.all["static_resources"]["listeners"]
        self.filters = self.listener["filter_chains"][0]["filters"][0]["typed_config"]["http_filters"]
        self.modes = self.filters[0]["typed_config"]["processing_mode"]
        self.engines, self.picker, _, self.admin, *_ = self.all["static_resources"]["clusters"]


def address_of(config: Any) -> Any:
    return config["address"]["socket_address"]


def endpoint_of(cluster: Any) -> Any:
    return address_of(cluster["load_assignment"]["endpoints"][0]["lb_endpoints"][0]["endpoint"])


def start_envoy(
    scene: Scene, picker: Kvatlas, change: Callable[[Config], None] = lambda _: None, text: str | None = None
) -> str:
    """Returns its URL."""
    config = Config(text or (CHART / "files/envoy.yaml").read_text())
    for part in (config.gateway, config.statistics, config.all["admin"]):
        part["address"]["socket_address"] = {"address": "127.0.0.1", "port_value": free_port()}
    port = address_of(config.gateway)["port_value"]
    endpoint_of(config.admin).update(address_of(config.all["admin"]))
    host, picker_port = picker.logged("picking endpoints")["address"].split(":")
    endpoint_of(config.picker).update(address=host, port_value=int(picker_port))
    change(config)
    path = scene.write(f"envoy-{port}.json", json.dumps(config.all))
    options = "--disable-hot-restart --concurrency 1 --log-level warn --file-flush-interval-msec 100"
    scene.start("envoy", "--config-path", path, *options.split())
    await_port(port)
    return f"http://127.0.0.1:{port}"
