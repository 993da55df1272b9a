"""Retakes the README's picture of the report: python docs/images/retake_report.py RESULTS"""

import argparse
import shutil
from pathlib import Path

from playwright.sync_api import sync_playwright


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path, help="a results folder that holds report.html")
    parser.add_argument("--out", type=Path, default=Path(__file__).with_name("report.png"))
    parser.add_argument("--width", type=int, default=1040)
    parser.add_argument("--until", default="#accuracy .chart >> nth=0", help="the picture ends below this")
    parser.add_argument("--dark", action="store_true")
    options = parser.parse_args()
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(
            viewport={"width": options.width, "height": 600},
            device_scale_factor=1.25,
            color_scheme="dark" if options.dark else "light",
        )
        page.goto((options.results / "report.html").resolve().as_uri())
        last = page.locator(options.until).bounding_box()
        clip = {"x": 0, "y": 0, "width": options.width, "height": last["y"] + last["height"] + 30}
        page.screenshot(path=options.out, full_page=True, clip=clip)


if __name__ == "__main__":
    main()
