import json
import os

import pytest
from selenium import webdriver
from selenium.webdriver.common.by import By
from selenium.webdriver.support.select import Select

from compiler_opt.tools.report import page
from tests import helpers
from tests.shrink import projects
from tests.shrink.explain import test_explain

HOSTILE = "<img src=x onerror=alert(1)></script>"


@pytest.fixture
def browser():
    options = webdriver.ChromeOptions()
    options.binary_location = helpers.need("chromium")
    flags = "headless disable-gpu disable-quic no-first-run disable-background-networking"
    flags += " disable-component-update disable-sync" + " no-sandbox" * (os.geteuid() == 0)
    for flag in [*flags.split(), "host-resolver-rules=MAP * ~NOTFOUND"]:
        options.add_argument(f"--{flag}")
    options.set_capability("goog:loggingPrefs", {"browser": "ALL", "performance": "ALL"})
    with webdriver.Chrome(options, webdriver.ChromeService(helpers.need("chromedriver"))) as driver:
        yield driver


@pytest.mark.slow
def test_a_plans_page_sorts_and_needs_no_network(browser, project, tmp_path):
    helpers.tool(
        "tune",
        data_path=project.corpus,
        binary=project.binary,
        output_path=tmp_path / "plan",
        gin=["Tune.default_policy=''"],
    )
    result = helpers.read_json(tmp_path / "plan/result.json")
    result["modules"] += [
        {"name": f"m{n}", "default_size": n, "policy_size": n + 1} for n in range(10_000)
    ]
    result["modules"][0]["name"] = HOSTILE
    result["failures"] = [{"name": HOSTILE, "message": HOSTILE}]
    (tmp_path / "plan/result.json").write_text(json.dumps(result))
    helpers.tool("report", input=tmp_path / "plan", output_path=tmp_path / "report.html")

    browser.get((tmp_path / "report.html").as_uri())
    saved = result["default_size"] - result["policy_size"]
    assert browser.find_element(By.TAG_NAME, "h1").text.startswith(f"{saved} bytes saved")
    assert "Linked bytes, predicted" in browser.find_element(By.CLASS_NAME, "lead").text
    assert "Stage<2>::" in browser.find_element(By.ID, "rules").get_property("textContent")
    assert not browser.find_elements(By.TAG_NAME, "img")
    heading = browser.find_elements(By.CSS_SELECTOR, "#modules th button")[1]
    browser.execute_script("arguments[0].scrollIntoView({block: 'center'})", heading)
    helpers.wait_for(heading.is_displayed)
    for first in ("m9999", "m0"):
        heading.click()
        assert browser.find_element(By.CSS_SELECTOR, "#modules td").text == first
    assert browser.get_log("browser") == []
    events = [json.loads(entry["message"])["message"] for entry in browser.get_log("performance")]
    urls = [
        e["params"]["request"]["url"] for e in events if e["method"] == "Network.requestWillBeSent"
    ]
    assert [url for url in urls if not url.startswith(("data:", "chrome"))] == [
        (tmp_path / "report.html").as_uri()
    ]


@pytest.mark.slow
@projects.linux_only
@pytest.mark.parametrize("width", [1200, 360])
def test_every_table_of_shrinks_page_adds_up_and_fits(browser, shrunk, width):
    browser.execute_cdp_cmd(
        "Emulation.setDeviceMetricsOverride",
        {"width": width, "height": 800, "deviceScaleFactor": 1, "mobile": False},
    )
    browser.get((shrunk.plan / "report.html").as_uri())
    result = shrunk.result()
    saved = result["default_size"] - result["policy_size"]
    assert browser.find_element(By.TAG_NAME, "h1").text.startswith(f"{saved:,} bytes saved")
    totals = {}
    for table in browser.find_elements(By.CSS_SELECTOR, "table[id]:has(tfoot)"):
        cells = table.find_elements(By.CSS_SELECTOR, "td:last-child")
        *rows, total = (int(c.get_property("textContent").replace(",", "") or 0) for c in cells)
        assert sum(rows) == total
        totals[table.get_attribute("id")] = total
    assert {totals[name] for name in ("steps", "rules", "sections", "modules", "functions")} == {
        saved
    }
    first, *_, last = (step["text"] + step["data"] for step in result["steps"])
    assert totals["flags"] == totals["data"] + saved == first - last
    assert "mix(long long)" in browser.find_element(By.ID, "rules").get_property("textContent")

    bars = [
        bar.size["width"] for bar in browser.find_elements(By.CSS_SELECTOR, ".bar i:first-child")
    ]
    shares = [step["text"] / result["default_size"] for step in result["steps"]]
    assert [bar / bars[0] for bar in bars] == pytest.approx(shares, abs=0.01)
    assert browser.execute_script("return document.documentElement.scrollWidth") <= width
    assert browser.get_log("browser") == []


def test_an_evaluation_that_grew_says_so(tmp_path):
    row = {"default_size": 1000, "policy_size": 1010}
    (tmp_path / "e.json").write_text(json.dumps({**row, "modules": [{"name": "a", **row}]}))
    text = page.render(str(tmp_path / "e.json"))
    assert "10 bytes added" in text
    assert "Object bytes, measured" in text


@pytest.mark.parametrize("content", ["", "[]", '{"modules": 3}', '{"format_version": 1}'])
def test_another_file_is_refused_by_name(tmp_path, content):
    (tmp_path / "e.json").write_text(content)
    assert "e.json" in helpers.error_of(
        "report", input=tmp_path / "e.json", output_path=tmp_path / "r"
    )


@pytest.mark.slow
@projects.linux_only
def test_explains_treemap_zooms_and_searches_and_keeps_names_as_text(browser, tmp_path):
    codec = test_explain.SOURCES["lib/codec.c"].replace("[500]", f'[500] asm("{HOSTILE}")')
    sources = test_explain.SOURCES | {"lib/codec.c": codec}
    test_explain.build(tmp_path, f"{test_explain.CORTEX_M} -g", sources=sources)
    helpers.tool("explain", binary="app.elf", output_path="app.html", cwd=tmp_path)
    browser.get((tmp_path / "app.html").as_uri())

    def tiles():
        return browser.find_elements(By.CSS_SELECTOR, ".frame > .tile")

    frame, first = browser.find_element(By.CLASS_NAME, "frame").size, tiles()[0]
    size = int(first.get_attribute("title").split()[1].replace(",", ""))
    share = first.size["width"] * first.size["height"] / frame["width"] / frame["height"]
    assert share == pytest.approx(size / test_explain.explained(tmp_path).flash, abs=0.01)
    first.click()
    assert tiles()[0].get_attribute("title") == f"{HOSTILE}: 2,000 bytes"
    browser.find_element(By.CSS_SELECTOR, "input").send_keys("<IMG")
    assert "Matches: 1, with 2,000 bytes" in browser.find_element(By.CLASS_NAME, "found").text
    assert "faded" in tiles()[1].get_attribute("class")
    Select(browser.find_element(By.CSS_SELECTOR, ".treemap select")).select_by_value("RAM")
    assert "buffer 900" in [each.text for each in browser.find_elements(By.CLASS_NAME, "label")]
    cuts = browser.find_element(By.CLASS_NAME, "cuts").get_property("textContent")
    assert "1. reset → decode app/main.c:7" in cuts
    assert not browser.find_elements(By.TAG_NAME, "img") and browser.get_log("browser") == []
