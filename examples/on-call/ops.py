"""The on-call team's tools, hook and catalog, over a made-up shop. Usage: python ops.py [HOST:PORT]"""

import json
import logging
import sys
from dataclasses import dataclass
from typing import Literal

from retinue import Context, Deny, Extension
from retinue.v1.extension_pb2 import BeforeToolRequest

Service = Literal["web", "payments"]


@dataclass
class Metrics:
    running: str
    error_rate_by_release: dict[str, float]

    def is_failing(self) -> bool:
        return self.error_rate_by_release[self.running] > 0.05


SHOP: dict[Service, Metrics] = {
    "web": Metrics("5.1.0", {"5.0.2": 0.001, "5.1.0": 0.001}),
    "payments": Metrics("2.4.0", {"2.3.9": 0.002, "2.4.0": 0.31}),
}

ops = Extension()


@ops.tool(read_only=True)
def list_alerts() -> list[str]:
    """Lists the alerts that are firing."""
    return [f"{service}: more than 5% of requests fail" for service, metrics in SHOP.items() if metrics.is_failing()]


@ops.tool(read_only=True)
def read_metrics(service: Service) -> Metrics:
    """Returns the release that a service runs, and the error rate of each recent release."""
    return SHOP[service]


@ops.tool(idempotent=True)
def roll_back(service: Service, version: str) -> str:
    """Puts a service back on an earlier release."""
    if version not in SHOP[service].error_rate_by_release:
        raise ValueError(f"{service} has no release {version}")
    SHOP[service].running = version
    return f"{service} now runs {version}."


@ops.before_tool
def audit(request: BeforeToolRequest, context: Context) -> Deny | None:
    """Logs every call, the specialists' too, and refuses rollbacks in a run that is labelled as frozen."""
    logging.info(json.dumps({"run": context.run_id, "principal": context.principal, "tool": request.call.name}))
    if request.call.name == "roll_back" and context.metadata.get("freeze") == "true":
        return Deny("Releases are frozen.")
    return None


@ops.catalog
def specialists() -> dict[str, str]:
    return {f"{service}-specialist": f"Finds out what is wrong with {service}" for service in SHOP}


@specialists.resolver
def define_specialist(name: str) -> dict[str, object]:
    service = name.removesuffix("-specialist")
    return {
        "model": "demo/script",
        "instructions": f"Read the metrics of {service}. Report the cause and the last good release.",
        "tools": ["ops/read_metrics"],
    }


if __name__ == "__main__":
    logging.basicConfig(level=logging.INFO, format="%(message)s")
    ops.serve(*sys.argv[1:2])
