"""The kinds of panel that the dashboards use. Queries are given as {legend: PromQL}."""

from collections.abc import Mapping, Sequence
from string import ascii_uppercase
from typing import Any, NamedTuple

from grafana_foundation_sdk.builders import common, dashboard, prometheus, stat, statetimeline, table, timeseries
from grafana_foundation_sdk.models import common as style
from grafana_foundation_sdk.models import dashboard as model
from grafana_foundation_sdk.models.prometheus import PromQueryFormat

from grafana.source.frame import DATASOURCE

NOT_COMPACT = "Not in compact mode."


class State(NamedTuple):
    """Shown wherever `condition` has a series, unless a state listed before it does too."""

    name: str
    color: str
    condition: str


class Column(NamedTuple):
    title: str
    unit: str
    query: str
    states: Sequence[State] = ()


def first_state(states: Sequence[State], by: str) -> str:
    """The number of the state that holds, higher for earlier ones."""
    return "\nor ".join(
        f"{len(states) - index} * group by ({by}) ({state.condition})" for index, state in enumerate(states)
    )


def _names(states: Sequence[State]) -> list[Any]:
    results = {
        str(len(states) - index): model.ValueMappingResult(text=state.name, color=state.color, index=index)
        for index, state in enumerate(states)
    }
    return [model.ValueMap(results)]


def _fixed(color: str) -> dashboard.FieldColor:
    return dashboard.FieldColor().mode(model.FieldColorModeId.FIXED).fixed_color(color)


def _query(index: int, expression: str) -> prometheus.Dataquery:
    return prometheus.Dataquery().ref_id(ascii_uppercase[index]).datasource(DATASOURCE).expr(expression)


def _over_time(queries: Mapping[str, str]) -> list[Any]:
    return [_query(index, queries[legend]).legend_format(legend).range() for index, legend in enumerate(queries)]


def _legend() -> common.VizLegendOptions:
    listed = common.VizLegendOptions().show_legend(True).display_mode(style.LegendDisplayMode.LIST)
    return listed.placement(style.LegendPlacement.BOTTOM)


def graph(
    title: str, description: str, unit: str, queries: Mapping[str, str], signed: bool = False
) -> timeseries.Panel:
    """Its axis begins at 0, unless the values are `signed`."""
    tooltip = common.VizTooltipOptions().mode(style.TooltipDisplayMode.MULTI).sort(style.SortOrder.DESCENDING)
    panel = timeseries.Panel().title(title).description(description).datasource(DATASOURCE).span(8).height(8)
    panel.unit(unit).legend(_legend()).tooltip(tooltip).targets(_over_time(queries))
    if not signed:
        panel.min(0)
    return panel.no_value("No data. " + NOT_COMPACT) if NOT_COMPACT in description else panel


def stacked(
    title: str, description: str, unit: str, queries: Mapping[str, str], colors: Mapping[str, str]
) -> timeseries.Panel:
    panel = graph(title, description, unit, queries).fill_opacity(70).line_width(0)
    for name, color in colors.items():
        panel.override_by_name(name, [model.DynamicConfigValue("color", _fixed(color).build())])
    return panel.stacking(common.StackingConfig().mode(style.StackingMode.NORMAL))


def number(title: str, description: str, unit: str, query: str) -> stat.Panel:
    return (
        stat.Panel()
        .title(title)
        .description(description)
        .datasource(DATASOURCE)
        .span(4)
        .height(4)
        .unit(unit)
        .no_value("Unknown")
        .color_scheme(_fixed("text"))
        .graph_mode(style.BigValueGraphMode.NONE)
        .reduce_options(common.ReduceDataOptions().calcs(["lastNotNull"]))
        .with_target(_query(0, query).instant())
    )


def state_now(title: str, description: str, states: Sequence[State], query: str) -> stat.Panel:
    panel = number(title, description, "none", query).mappings(_names(states)).color_scheme(_fixed("gray"))
    return panel.color_mode(style.BigValueColorMode.BACKGROUND)


def timeline(title: str, description: str, states: Sequence[State], queries: Mapping[str, str]) -> statetimeline.Panel:
    return (
        statetimeline.Panel()
        .title(title)
        .description(description)
        .datasource(DATASOURCE)
        .span(24)
        .height(11)
        .unit("none")
        .mappings(_names(states))
        .color_scheme(_fixed("gray"))
        .merge_values(True)
        .show_value(style.VisibilityMode.AUTO)
        .fill_opacity(80)
        .per_page(20)
        .legend(_legend())
        .tooltip(common.VizTooltipOptions().mode(style.TooltipDisplayMode.SINGLE))
        .targets(_over_time(queries))
    )


def listing(
    title: str,
    description: str,
    labels: Sequence[str],
    columns: Sequence[Column],
    links: Mapping[str, dashboard.DashboardLink] | None = None,
) -> table.Panel:
    """A row for each set of `labels`, sorted by the first column. A column without a title is hidden."""
    panel = table.Panel().title(title).description(description).datasource(DATASOURCE).span(24).height(6)
    panel.unit("none").filterable(True)
    fields = ["Value"] if len(columns) == 1 else [f"Value #{letter}" for letter in ascii_uppercase[: len(columns)]]
    hidden = ["Time"]
    for index, (field, column) in enumerate(zip(fields, columns, strict=True)):
        panel.with_target(_query(index, column.query).instant().format(PromQueryFormat.TABLE))
        properties: dict[str, object] = {"displayName": column.title, "unit": column.unit}
        if column.states:
            properties |= {"mappings": _names(column.states), "custom.cellOptions": {"type": "color-background"}}
        if column.title:
            panel.override_by_name(field, [model.DynamicConfigValue(*each) for each in properties.items()])
        else:
            hidden.append(field)
    for label, link in (links or {}).items():
        panel.override_by_name(label, [model.DynamicConfigValue("links", [link.build()])])
    order = {name: index for index, name in enumerate([*labels, *fields])}
    organize = {"excludeByName": dict.fromkeys(hidden, True), "indexByName": order}
    panel.with_transformation(model.DataTransformerConfig("merge", options={}))
    panel.with_transformation(model.DataTransformerConfig("organize", options=organize))
    if columns[0].title:
        panel.sort_by([common.TableSortByFieldState().display_name(columns[0].title).desc(True)])
    return panel
