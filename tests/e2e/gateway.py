"""Real Envoy, with the chart's configuration."""

import json
from collections.abc import Callable
from typing import Any

import yaml

from harness import CHART, Kvatlas, Scene, await_port, free_port


class Config:
    """The parts of it that tests change."""

    def __init__(self) -> None:
        self.all = yaml.safe_load((CHART / "files/envoy.yaml").read_text())
        self.listener = self.all["static_resources"]["listeners"][0]
        self.filters = self.listener["filter_chains"][0]["filters"][0]["typed_config"]["http_filters"]
        self.modes = self.filters[0]["typed_config"]["processing_mode"]
        self.engines, self.picker = self.all["static_resources"]["clusters"]


def address_of(config: Any) -> Any:
    return config["address"]["socket_address"]


def start_envoy(scene: Scene, picker: Kvatlas, change: Callable[[Config], None] = lambda _: None) -> str:
    """Returns its URL."""
    config, port = Config(), free_port()
    address_of(config.listener).update(address="127.0.0.1", port_value=port)
    host, picker_port = picker.logged("picking endpoints")["address"].split(":")
    endpoint = config.picker["load_assignment"]["endpoints"][0]["lb_endpoints"][0]["endpoint"]
    address_of(endpoint).update(address=host, port_value=int(picker_port))
    change(config)
    path = scene.write(f"envoy-{port}.json", json.dumps(config.all))
    scene.start("envoy", "--config-path", path, "--disable-hot-restart", "--concurrency", "1", "--log-level", "warn")
    await_port(port)
    return f"http://127.0.0.1:{port}"
