"""The page in a real Chromium."""

import os
import re
import shutil
from dataclasses import replace

import pytest
from selenium import webdriver
from selenium.webdriver.common.by import By

from tests.support import evidence, samples
from tests.support.waiting import wait_for
from train_exporter.model.incident import Incident
from train_exporter.model.snapshot import Failure, Frame, Interval, Thread
from train_exporter.outputs.report.page.document import incident_page

FLAGS = "headless disable-gpu disable-quic no-first-run disable-background-networking disable-component-update"


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    chromium, driver = shutil.which("chromium") or shutil.which("chromium-browser"), shutil.which("chromedriver")
    assert chromium, "Chromium is not installed; on Debian: apt-get install chromium chromium-driver"
    assert driver, "chromedriver is not installed; on Debian: apt-get install chromium-driver"
    options = webdriver.ChromeOptions()
    options.binary_location = chromium
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    flags = [*FLAGS.split(), "disable-sync", "disable-dev-shm-usage", "window-size=1200,900"]
    for flag in [*flags, f"user-data-dir={tmp_path_factory.mktemp('chromium')}", *["no-sandbox"] * (os.geteuid() == 0)]:
        options.add_argument(f"--{flag}")
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as browser:
        yield browser


@pytest.fixture
def show(browser, tmp_path):
    def show(incident):
        (tmp_path / "report.html").write_bytes(incident_page(incident))
        browser.get("about:blank")
        browser.get_log("browser")
        browser.get((tmp_path / "report.html").as_uri())

    return show


def texts(browser, selector):
    """Of what is visible, read in one go since a refresh may replace it."""
    script = (
        "return [...document.querySelectorAll(arguments[0])].filter(e => e.checkVisibility()).map(e => e.innerText)"
    )
    return browser.execute_script(script, selector)


def test_a_report_leads_with_the_culprit_and_loads_nothing(browser, show):
    show(evidence.incident(seconds=48))
    assert "rank 1 on gpu-7" in texts(browser, "h1")[0]
    assert texts(browser, "#ranks tbody tr")[0].split("\t")[::10] == ["1", "read_sample (data.py:41)"]
    assert texts(browser, "#stacks summary")[0] == "Worker 2 of rank 1: blocked on a lock or queue"
    assert browser.execute_script("return performance.getEntriesByType('resource').length") == 0
    assert browser.get_log("browser") == []


def test_the_timeline_shows_each_rank_in_the_phase_that_it_stopped_in(browser, show):
    show(evidence.incident(seconds=48, world_size=2))
    script = """return [...document.querySelectorAll('.strip')].map(strip => {
        strip.scrollIntoView();
        const box = strip.getBoundingClientRect();
        return [0.75, 0.85].map(x => document.elementFromPoint(box.x + x * box.width, box.y + 11).classList[0]);
    })"""
    assert browser.execute_script(script) == [["compute", "peers"], ["compute", "input"]]
    assert "Typically 500 ms. No rank has taken a step for 48 s (shaded)." in texts(browser, ".note")


def test_a_thousand_ranks_take_a_few_screens(browser, show):
    show(evidence.incident(world_size=1024))
    assert texts(browser, ".label.culprit") == ["rank 1"]
    assert browser.execute_script("return document.documentElement.scrollHeight") < 3000
    browser.find_element(By.CSS_SELECTOR, "#ranks summary").click()
    assert len(texts(browser, "#ranks tbody tr")) == 1024


def luminance(colour):
    channels = [((int(channel) / 255 + 0.055) / 1.055) ** 2.4 for channel in re.findall(r"\d+", colour)]
    return 0.2126 * channels[0] + 0.7152 * channels[1] + 0.0722 * channels[2]


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_all_text_has_enough_contrast(browser, show, scheme):
    features = [{"name": "prefers-color-scheme", "value": scheme}]
    browser.execute_cdp_cmd("Emulation.setEmulatedMedia", {"features": features})
    show(evidence.incident())
    script = """return [...document.querySelectorAll('main *')].filter(e => e.innerText).map(element => {
        let behind = element;
        while (getComputedStyle(behind).backgroundColor.startsWith('rgba')) behind = behind.parentElement;
        return [getComputedStyle(element).color, getComputedStyle(behind).backgroundColor];
    })"""
    pairs = [tuple(map(luminance, pair)) for pair in browser.execute_script(script)]
    assert (pairs[0][1] < 0.1) == (scheme == "dark")
    assert min((max(pair) + 0.05) / (min(pair) + 0.05) for pair in pairs) >= 4.5


def test_users_text_stays_text(browser, show):
    hostile = f"</title></style>{evidence.HOSTILE}\udcff"
    frames = (Frame(hostile, hostile, 1),)
    rank = samples.rank(
        0, hostile, phase=hostile, failure=Failure(hostile, hostile, frames), gpu=samples.gpu(name=hostile)
    )
    process = replace(rank.process, threads=(Thread(hostile, frames),), stacks_missing=hostile)
    snapshot = samples.snapshot(
        [replace(rank, process=process, timeline=(Interval(0, 1, 1, 1, {hostile: 1}),))], job=hostile
    )
    show(Incident(1.0, samples.verdict(snapshot, "dead", "exited_early", [0], frames[0], advice=hostile), snapshot))
    assert browser.find_elements(By.TAG_NAME, "img") == []
    assert browser.title.startswith("Rank lost: </title></style><img src=x")
    assert '<img src=x onerror="document.title=1">[bold]\\x1b[2J\\u202e' in texts(browser, "pre")[0]


def test_the_live_page_refreshes_in_place_and_says_when_the_job_has_gone(browser):
    with evidence.serving(samples.healthy(world_size=32)) as served:
        browser.get(f"http://{served.address}/")
        assert texts(browser, ".badge") == ["Healthy"]
        browser.find_element(By.CSS_SELECTOR, "#ranks summary").click()
        served.observation = evidence.stalled(world_size=32)
        wait_for(lambda: browser.title == "Stalled: llama-ft")
        assert len(texts(browser, "#ranks tbody tr")) == 32
        assert texts(browser, "#stale") == []
    wait_for(lambda: texts(browser, "#stale"))
    assert texts(browser, ".badge") == ["Stalled"]
