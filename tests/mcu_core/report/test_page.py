import csv
from html.parser import HTMLParser

import torch
from torch import nn

import mcu_core as mcu
from mcu_core.report import gather
from mcu_core.report.page import render
from tests.support import small

NAME = "=<script>alert(1)</script>*/"


class OddNames(nn.Module):
    def __init__(self):
        super().__init__()
        self.add_module(NAME, nn.Linear(4, 3))

    def forward(self, x):
        return {NAME: torch.relu(getattr(self, NAME)(x))}


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.attributes, self.text = [], set(), ""
        self.feed(html)

    def handle_starttag(self, tag, attrs):
        self.tags.append(tag)
        self.attributes |= {name for name, _ in attrs}

    def handle_data(self, data):
        self.text += data


def test_the_page_has_every_section_and_fetches_nothing(qemu):
    build = small.classifier()
    data = mcu.Dataset.open({"x": small.images(6), "labels": range(6)}, build.inputs)
    report = gather(build, data, options={"kl_divergence": None})
    page = Page(render(report))
    for text in (
        "PASS",
        "Accuracy",
        "Error by layer",
        "Cost by layer",
        "Arena over time",
        "Fallbacks",
    ):
        assert text in page.text
    assert f"{build.profile().instructions:,}" in page.text
    assert page.tags.count("rect") > 3
    assert not page.attributes & {"src", "href"}


def test_the_verdict_fails_or_abstains():
    assert gather(small.classifier(), None).verdict == "NOT CHECKED"
    assert "FAIL" in Page(render(gather(small.classifier(), None, options={"ram": 1}))).text


def test_names_stay_text_in_html_csv_and_c(tmp_path):
    build = small.compiled(OddNames, small.normal(128, 4))
    report = gather(build, mcu.Dataset.open(small.normal(4, 4), build.inputs), "host")
    page = Page(render(report))
    assert NAME in page.text
    assert "script" not in page.tags
    rows = list(csv.reader((report.layers.save(tmp_path) / "layers.csv").open()))
    assert any("alert" in cell for cell in rows[1])
    assert not any(cell.startswith("=") for row in rows for cell in row)


def nested():
    return nn.Sequential(nn.Sequential(nn.ReLU(), nn.Conv2d(3, 4, 3)), nn.MaxPool2d(2))


def test_the_page_shows_precision_cycles_memories_and_each_layers_type(qemu):
    options = {"activations": "int16"}
    build = small.compiled(nested, small.images(64), target="stm32f405", options=options)
    text = Page(render(gather(build, mcu.Dataset.open(small.images(2), build.inputs)))).text
    profile = build.profile()
    assert "Widened to int16" in text
    assert f"{max(layer.estimated_cycles for layer in profile.layers):,}" in text
    assert f"{profile.ram_bytes:,}131,072" in text
    assert "0.1.conv2dConv2d 1x4x6x8" in text
    assert "MaxPool2d 1x4x3x4" in text


def test_a_streaming_build_is_judged_on_a_recording():
    windows = small.normal(64, 2, 12)
    build = small.compiled(lambda: nn.Conv1d(2, 3, 12), windows, stream=mcu.Stream(2, 2))
    hops = mcu.Dataset.open(small.normal(20, 2, 2), build.inputs)
    report = gather(build, hops, "reference", {"kl_divergence": None})
    assert report.verdict == "PASS"
    assert "Accuracy" in Page(render(report)).text


def test_the_bands_of_a_layer_are_added_up():
    bands = [mcu.LayerProfile(f"a[{n}:{n + 1}]", "conv2d", macs=n, arena_bytes=n) for n in (1, 2)]
    other = mcu.LayerProfile("b", "linear")
    profile = mcu.Profile("qemu", "c", layers=(bands[0], other, bands[1], other))
    whole = mcu.LayerProfile("a (2 bands)", "conv2d", macs=3, arena_bytes=2)
    assert profile.whole_layers == [whole, other, other]
