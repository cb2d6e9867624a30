"""The HTML page, in a real browser."""

import os
import shutil

import pytest
from selenium import webdriver
from selenium.webdriver.common.by import By

from rigs.planner.builders import broadcast, node, topology
from tensorway.cli.views.plan_html import render_html
from tensorway.cli.views.plan_report import build_report


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    driver = shutil.which("chromedriver")
    if not (chromium and driver):
        pytest.skip("chromium and chromedriver are not on PATH")
    options = webdriver.ChromeOptions()
    options.binary_location = chromium
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    for argument in (
        "--headless",
        "--window-size=1300,1100",
        "--disable-dev-shm-usage",
        "--disable-background-networking",
        "--disable-component-update",
        "--host-resolver-rules=MAP * ~NOTFOUND",
        f"--user-data-dir={tmp_path_factory.mktemp('profile')}",
        *(["--no-sandbox"] if os.geteuid() == 0 else []),
    ):
        options.add_argument(argument)
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as browser:
        yield browser


def show(browser, folder, cluster, problem):
    page = folder / "plan.html"
    page.write_text(render_html(build_report(cluster, problem)), "utf-8")
    browser.get(page.as_uri())
    assert browser.get_log("browser") == []


def find(browser, selector):
    return browser.find_elements(By.CSS_SELECTOR, selector)


def texts(browser, selector):
    return [element.text for element in find(browser, selector) if element.is_displayed()]


@pytest.fixture
def two_gateways(browser, tmp_path):
    cluster = topology(
        node("trainer", east=10),
        node("wide", east=3, west=3),
        node("narrow", east=1, west=1),
        node("serve", west=10),
        node("spare", west=1),
    )
    show(browser, tmp_path, cluster, broadcast(["trainer"], ["serve"], 4 << 30))
    return browser


def test_the_page_draws_nodes_flows_and_a_timeline(two_gateways):
    browser = two_gateways
    left = {name.text: name.rect["x"] for name in find(browser, ".node .name")}
    assert left["trainer"] < left["wide"] == left["narrow"] < left["serve"] < left["spare"]
    assert texts(browser, ".node.idle .name") == ["spare"]
    assert sorted(texts(browser, ".flow text")) == ["1 GiB", "1 GiB", "3 GiB", "3 GiB"]
    assert len(texts(browser, ".device b")) == 4
    assert "receive 3 GiB from wide/cpu:0" in texts(browser, ".device p")
    for row in find(browser, ".device p"):
        assert row.find_element(By.TAG_NAME, "i").rect["width"] > 0.9 * row.rect["width"]
    assert browser.execute_script("return performance.getEntriesByType('resource')") == []


def test_pointing_at_a_route_picks_out_its_flows(two_gateways):
    narrow = next(row for row in find(two_gateways, "#routes tr") if "narrow" in row.text)
    narrow.click()
    assert texts(two_gateways, ".flow.picked text") == ["1 GiB", "1 GiB"]


def test_the_filter_narrows_the_timeline(two_gateways):
    find(two_gateways, "#filter")[0].send_keys("WID")
    assert texts(two_gateways, ".device b") == ["wide/cpu:0"]


def test_names_stay_text(browser, tmp_path):
    name, network = "<img src=x>", '"><b id=z>$loads&amp;'
    cluster = topology(node(name, **{network: None}), node("b", **{network: 1}))
    show(browser, tmp_path, cluster, broadcast([name], ["b"]))
    assert find(browser, "img, #z") == []
    assert name in texts(browser, ".node .name")
    assert texts(browser, ".legend li") == [network]


def test_a_copy_of_nothing_has_a_page(browser, tmp_path):
    show(browser, tmp_path, topology(node("a"), node("b")), broadcast(["a"], ["b"], 0))
    assert texts(browser, "#summary dd")[0] == "0 B"
