"""Each view of the labelling page in real Chromium, by the keyboard alone."""

import os
import shutil
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from helpers import RIGHTLY_LABELLED, blobs, texts_and_labels
from pages import Page
from PIL import Image

import sumfit

playwright = pytest.importorskip("playwright.sync_api", reason="Playwright is not installed")
expect = playwright.expect
expect.set_options(timeout=20_000)
MARKUP = '<img src=x onerror="document.title=1"><b>😀 where is my parcel</b>'
read_workbook = partial(pd.read_excel, engine="openpyxl")
pytestmark = pytest.mark.usefixtures("cli")  # for a folder to work in


@pytest.fixture(scope="module")
def browser():
    program = shutil.which("chromium") or shutil.which("google-chrome")
    if not program:
        pytest.skip("no Chromium is on the PATH")
    flags = ["--disable-background-networking"]
    is_root = hasattr(os, "geteuid") and os.geteuid() == 0  # whom the sandbox refuses
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(
            executable_path=program, args=flags, chromium_sandbox=not is_root
        )


class Tab:
    def __init__(self, browser, url):
        self.page, self.complaints = browser.new_page(), []
        self.page.on("pageerror", lambda error: self.complaints.append(error))
        self.page.on("console", lambda line: "Policy" in line.text and self.complaints.append(line))
        self.page.on("request", lambda r: url[:-1] in r.url or self.complaints.append(r))
        self.page.goto(url)

    def __getitem__(self, selector):
        return self.page.locator(selector)

    def press(self, *keys):
        """Press keys as a person would, each once the page has answered the last."""
        for key in keys:
            self.settle()
            self.page.keyboard.press(key)
        self.settle()

    def settle(self):
        expect(self["main:not([inert]) > :not(.busy)"].first).to_be_attached()

    def pick(self, words):
        expect(self["dialog input"]).to_be_focused()
        self.page.keyboard.type(words)
        self.press("Enter")

    def has_labelled(self, count):
        expect(self["#progress"]).to_contain_text(f"{count} of")

    def is_tidy(self):
        """Every control has a name, and nothing is wider than a phone, light or dark."""
        self.page.set_viewport_size({"width": 360, "height": 700})
        assert self.page.evaluate("document.documentElement.scrollWidth") <= 360
        for role in ("button", "textbox", "searchbox", "checkbox", "combobox", "img"):
            assert f"- {role}\n" not in self["body"].aria_snapshot().replace(":\n", "\n") + "\n"
        colours = set()
        for scheme in ("dark", "light"):
            self.page.emulate_media(color_scheme=scheme)
            colours.add(self["body"].evaluate("body => getComputedStyle(body).backgroundColor"))
        assert len(colours) == 2


@contextmanager
def opened(browser, data, *flags):
    with Page("m", Path(data), *flags) as server:
        server.wait_until_read()
        tab = Tab(browser, server.url)
        yield tab, server
        assert not tab.complaints
        tab.page.close()


def test_a_row_that_was_shown_before_there_were_labels_gets_them_when_they_come(browser):
    pd.DataFrame({"x": [0.5, 1.5, 2.5]}).to_csv("t.csv", index=False)
    with opened(browser, "t.csv") as (tab, server):
        tab["#views button"].nth(1).click()
        expect(tab[".choices"]).to_be_attached()
        server("add_labels", labels=[["low", ""], ["high", ""]])
        expect(tab[".choices button"]).to_have_count(2)


def test_starting_from_names_and_labelling_one_row_at_a_time(browser):
    pd.DataFrame({"text": [MARKUP, "I was charged twice", "my order is late"]}).to_csv("t.csv")
    with opened(browser, "t.csv") as (tab, _):
        tab.press("Control+Enter")
        expect(tab["#message"]).to_contain_text("at least one label")
        tab.is_tidy()
        tab.page.keyboard.type("delivery: where a parcel is\n<i>billing</i>: charges")
        tab.press("Control+Enter")
        expect(tab[".choices button"]).to_contain_text(["where a parcel is", "<i>billing</i>"])
        while "parcel" not in tab[".text"].inner_text():
            tab.press("s")
        expect(tab[".text mark"].first).to_be_visible()
        assert "parcel" in tab[".text mark"].all_inner_texts()
        assert tab[".text"].inner_text() == MARKUP and not tab["main :is(img, b, i)"].count()
        tab.is_tidy()
        tab.press("1")
        tab.has_labelled(1)
        tab.press("z")
        tab.has_labelled(0)
        expect(tab[".text"]).to_have_text(MARKUP)
        tab.press("Enter")
        while not tab[".empty"].count():
            tab.press("s")
        expect(tab[".empty"]).to_contain_text("You skipped 2 rows")
        tab.press("g", "/")
        tab.pick("something new")
        tab.press("/")
        tab.pick("charges")  # by its description
        expect(tab[".empty"]).to_contain_text("Every row has a label")
        tab.press("Enter")
        expect(tab[".figure"]).to_have_text("Too early to tell")
    assert sumfit.load("m").model_.counts == dict.fromkeys(
        ["<i>billing</i>", "delivery", "something new"], 1
    )


def test_starting_from_groups_and_confirming_pages_of_rows(browser):
    X, y = blobs(300, 12, classes=3, noise=0.1)
    pd.DataFrame(X).add_prefix("x").assign(shop=y).to_csv("t.csv", index=False)
    with opened(browser, "t.csv", "--ignore", "shop") as (tab, server):
        tab.press("Escape", "g")
        expect(tab["h2"]).to_contain_text("Group 1 of")
        tab.is_tidy()
        for count in (11, 22, 33):
            name = tab[".ticks label"].first.locator("dd").last.inner_text()
            tab.press("ArrowDown", "Space", "Enter")
            tab.pick(name)
            tab.has_labelled(count)
        tab.press("c", "t")
        expect(tab[".ticks input"]).to_have_count(20)
        tab.is_tidy()
        unticked = tab[".ticks dd"].first.inner_text()
        tab.press("ArrowDown", "Space")
        expect(tab[".primary"]).to_contain_text("Label 19 rows")
        tab.press("Enter")
        tab.has_labelled(52)
        tab.press("l")
        expect(tab[".question dd"].first).to_have_text(unticked)
        tab.press("c", "f")
        tab.page.keyboard.type("C1")
        tab.press("Enter")
        expect(tab["h2"]).to_contain_text("100 rows found")
        tab.press("Enter")
        tab.pick("c1")
        tab.has_labelled(72)
        Path("out.csv").write_bytes(server("export", form="csv"))
    table = pd.read_csv("out.csv")
    assert table["label"].fillna(table["predicted"]).tolist() == y.tolist()


def test_reviewing_labels_and_exporting_the_results(browser):
    texts, labels = texts_and_labels(*RIGHTLY_LABELLED)
    texts, labels = [*texts, *(f"Hello, {text}" for text in texts)], labels * 2
    wrong, right = labels.index("billing"), list(labels)
    labels[wrong] = "login"
    pd.DataFrame({"text": texts, "label": labels}).to_csv("t.csv", index=False)
    with opened(browser, "t.csv") as (tab, _):
        tab.press("r")
        expect(tab[".doubt .text"]).to_have_text(texts[wrong])
        tab.is_tidy()
        tab.press("t", "e")
        tab.pick("billing")
        tab.pick("money")
        expect(tab["#undo"]).to_contain_text("Renamed")
        tab.press("m")
        tab.pick("login")
        tab.pick("app")
        expect(tab["#undo"]).to_contain_text("Merged")
        tab.press("x")
        tab.pick("money")
        tab.has_labelled(len(texts) - right.count("billing"))
        tab.press("z", "z", "a")
        expect(tab[".figure"].first).to_contain_text("very likely between")
        tab.press("1")
        expect(tab["[aria-pressed=true]"]).to_contain_text("80%")
        tab.is_tidy()
        for key, name, read in [("x", "xlsx", read_workbook), ("v", "csv", pd.read_csv)]:
            with tab.page.expect_download() as download:
                tab.press(key)
            assert download.value.suggested_filename == f"t-labelled.{name}"
            found = read(download.value.path())["label"].tolist()
            assert found == [label.replace("billing", "money") for label in right]


def test_images_with_several_labels_two_tabs_and_a_restart(browser):
    Path("photos").mkdir()
    for n in range(6):
        pixels = np.random.default_rng(n).integers(256, size=(40, 40, 3), dtype=np.uint8)
        Image.fromarray(pixels).save(f"photos/{n}.png")
    with opened(browser, "photos") as (tab, server):
        tab.settle()
        tab.page.keyboard.type("red\nround")
        tab.press("Tab", "Space", "Control+Enter")
        expect(tab[".question img"]).to_have_js_property("naturalWidth", 40)
        other = Tab(browser, server.url)
        other.settle()
        tab.press("1", "2", "Enter")
        tab.has_labelled(1)
        other.press("1", "Enter")
        expect(other["#message"]).to_contain_text("another tab")
        other.page.close()

        server.process.kill()
        expect(tab["#alerts"]).to_contain_text("has stopped")
        tab.press("Enter")
        expect(tab["#message"]).to_contain_text("did not reach")
        with Page("m", Path("photos"), port=server.http.base_url.port):
            expect(tab["#alerts"]).to_be_empty()
            tab.press("Enter")
            tab.has_labelled(2)
    model = sumfit.load("m").model_
    assert model.multilabel and model.rows == 2 and min(model.counts.values()) > 0
