"""The report, in a real browser."""

import re

import numpy as np
import pytest
from support.checkpoints import MODELS, floats
from support.runs import explode, train

import bundle


@pytest.fixture
def page(browser, tmp_path, cli):
    """Opens the report of a path, and gives the function that finds elements in it."""

    def page(path):
        cli("report", path, "-o", tmp_path / "report.html")
        browser.get((tmp_path / "report.html").as_uri())
        return lambda selector: browser.find_elements("css selector", selector)

    yield page
    # A script's error, or an attempt to fetch anything, would be in the log.
    assert browser.get_log("browser") == []


def names(find, count=5):
    return [cell.text for cell in find("#tensors td.name")[:count]]


def test_a_model(page):
    find = page(MODELS / "saved_model")
    assert find("#verdict")[0].text.startswith("Intact.")
    assert "float32 [?, 4]" in find("#graphs")[0].text
    assert "BatchNormalization" in find("#layers")[0].text
    assert find("#tensors svg")[0].size["width"] > 50
    assert not find("[src], [href]")


def test_searching_and_sorting_ten_thousand_tensors(page, prefix):
    tensors = {f"block{n // 100}/w{n % 100}": floats(20 + (n == 7777)) for n in range(10_000)}
    bundle.save(prefix, tensors | {"block93/w5": np.float32([np.nan, 1])})
    find = page(prefix)
    assert names(find, 3) == ["block0/w0", "block0/w1", "block0/w2"]
    assert len(find("tbody tr")) == 200
    find("#more")[0].click()
    assert len(find("tbody tr")) == 600
    heads = {button.text: button for button in find("th button")}
    for head, first in (
        ("Size", "block77/w77"),
        ("Size", "block93/w5"),
        ("Name", "block0/w0"),
        ("NaN", "block93/w5"),
    ):
        heads[head].click()
        assert names(find, 1) == [first]
    find("input")[0].send_keys("BLOCK42/ w99")
    assert (names(find), find("output")[0].text) == (["block42/w99"], "1 of 10,000")


def test_the_treemap_follows_the_bytes_and_leads_to_the_table(page, prefix):
    bundle.save(prefix, {"a/w": floats(600), "b/w": floats(300), "c/w": floats(100)})
    find = page(prefix)
    areas = [tile.rect["width"] * tile.rect["height"] for tile in find("#treemap rect")]
    assert np.divide(areas, sum(areas)) == pytest.approx([0.6, 0.3, 0.1], abs=0.01)
    find("#treemap g")[1].click()
    assert names(find) == ["b/w"]


def test_names_stay_text(page, prefix, browser):
    hostile = [
        "</script><script>alert(1)</script>",
        '"><img src=x onerror=alert(1)>',
        "{{ 6 * 7 }}",
    ]
    for step in (1, 2):
        bundle.save(prefix / f"c-{step}", dict.fromkeys([*hostile, b"\xff\x00"], floats(9)))
    find = page(prefix)
    assert sorted(names(find)) == sorted([*hostile, "\\xff\\x00"])
    assert (len(find("script")), find("img")) == (1, [])


def test_a_run(page, tmp_path):
    find = page(train(tmp_path / "run", harm=explode))
    assert "step 1300: out/kernel jumps" in find("#history li")[0].text
    assert find("figcaption")[0].text == "out/kernel"
    assert (len(find("figure .jump")), len(find("figure:first-child .break"))) == (1, 2)


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_text_has_contrast(page, browser, scheme):
    def luminance(selector, property):
        colour = find(selector)[0].value_of_css_property(property)
        channels = np.array(re.findall(r"[\d.]+", colour)[:3], float) / 255
        return channels**2.2 @ [0.2126, 0.7152, 0.0722] + 0.05

    features = [{"name": "prefers-color-scheme", "value": scheme}]
    browser.execute_cdp_cmd("Emulation.setEmulatedMedia", {"features": features})
    find = page(MODELS / "saved_model")
    assert (luminance("body", "background-color") > 0.5) == (scheme == "light")
    for pair in (
        (luminance("td.name", "color"), luminance("body", "background-color")),
        (luminance("td small", "color"), luminance("body", "background-color")),
        (luminance("#treemap text", "fill"), luminance("#treemap rect", "fill")),
    ):
        assert max(pair) / min(pair) > 4.5
