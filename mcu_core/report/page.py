"""Renders a report as HTML, with no scripts and nothing to fetch."""

from pathlib import Path

import jinja2

from mcu_core.base.errors import McuError
from mcu_core.codegen.layout import BundleLayout
from mcu_core.report.contents import Report
from mcu_core.storage import atomic

_MARK = '<meta name="generator" content="mcuflow">'


def _figure(value: object) -> str:
    if value is None or isinstance(value, jinja2.Undefined):
        return ""
    if isinstance(value, float):
        return f"{value:.4g}"
    return f"{value:,}" if isinstance(value, int) else str(value)


def render(report: Report) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("mcu_core.report"),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["figure"] = _figure
    bundle = report.build.artifact("c")
    layout = BundleLayout.of(bundle) if bundle and report.profile.artifact == "c" else None
    return environment.get_template("report.html.j2").render(
        report=report, build=report.build, profile=report.profile, layout=layout
    )


def write_page(report: Report, path: Path) -> None:
    """Replaces only an earlier report."""
    with atomic.writing(path):
        present = path.read_bytes() if path.is_file() else b""
    if present and _MARK.encode() not in present[:1000]:
        raise McuError(f"{path} exists and is not a report. Choose another name.")
    atomic.write_text(path, render(report))
