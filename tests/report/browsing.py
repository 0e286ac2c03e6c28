"""Marks and helpers for the tests that read a page in a browser."""

import shutil

import numpy as np
import pytest

IN_A_BROWSER = [
    pytest.mark.slow,
    pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on the PATH"),
]
on_both_screens = pytest.mark.parametrize("screen", ["wide", "phone"])
MARKUP = "</script><img src=x.png onerror=alert(1)><!--"
QUICK = {"updates": 4, "episodes": 16, "group_size": 4, "evaluate.every": 2}
BLUE, ORANGE, GREY = "blue", "orange", "grey"


def texts(page, selector):
    return [" ".join(text.split()) for text in page.locator(selector).all_text_contents()]


def facts(page):
    return dict(zip(texts(page, ".facts dt"), texts(page, ".facts dd"), strict=True))


def centres(page, selector):
    """On the screen, where y runs downwards."""
    script = "all => all.map(one => one.getBoundingClientRect()).map(b => [b.x + b.width / 2, b.y + b.height / 2])"
    return np.array(page.locator(selector).evaluate_all(script))


def colours(page, selector):
    """As painted, by which of red and blue is the stronger."""
    script = """all => all.map(one => {
        const pixel = new OffscreenCanvas(1, 1).getContext("2d");
        pixel.fillStyle = getComputedStyle(one).backgroundColor;
        pixel.fillRect(0, 0, 1, 1);
        const [red, , blue] = pixel.getImageData(0, 0, 1, 1).data;
        return blue - red;
    })"""
    return [BLUE if x > 12 else ORANGE if x < -12 else GREY for x in page.locator(selector).evaluate_all(script)]


def assert_to_scale(places, values):
    """Larger values lie further on, in proportion."""
    slope, offset = np.polyfit(values, places, 1)
    assert slope > 0
    assert places == pytest.approx(slope * np.array(values) + offset, abs=1)
