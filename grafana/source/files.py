"""Turns the dashboards into the JSON that is committed."""

import json
from pathlib import Path

from grafana_foundation_sdk.builders.dashboard import Dashboard
from grafana_foundation_sdk.cog.encoder import JSONEncoder

from grafana.source import fleet, job, rank

FOLDER = Path(__file__).parents[1] / "dashboards"


def _without_placement(fields: dict[str, object]) -> dict[str, object]:
    """The SDK would hide every link in a menu."""
    return {key: value for key, value in fields.items() if (key, value) != ("placement", "inControlsMenu")}


def _as_json(dashboard: Dashboard) -> str:
    model = json.loads(JSONEncoder().encode(dashboard.build()), object_hook=_without_placement)
    # The SDK sets no panel ids, and emits keys that Grafana's own schema rejects.
    for number, panel in enumerate(model["panels"], 1):
        panel["id"] = number
        panel.get("options", {}).pop("footer", None)
    for variable in model["templating"]["list"]:
        for key in ("auto", "auto_min", "auto_count"):
            variable.pop(key, None)
    return json.dumps(model, indent=2, sort_keys=True) + "\n"


def generate() -> dict[str, str]:
    dashboards = {"fleet": fleet.build(), "job": job.build(), "rank": rank.build()}
    return {f"{name}.json": _as_json(dashboard) for name, dashboard in dashboards.items()}
