import html
import json
import os
import re
import shutil
import subprocess

import pytest

# The pages allow no script, so a page of the test's own loads them in frames and reads them from outside.
HARNESS = """<!doctype html><meta charset="utf-8"><body>%s<pre id="seen"></pre><script>
onload = () => document.getElementById("seen").textContent = JSON.stringify(
  [...document.querySelectorAll("iframe")].map(frame => {
    const page = frame.contentDocument, all = selector => [...page.querySelectorAll(selector)];
    const outside = text => {
      const own = text.getBoundingClientRect(), box = text.ownerSVGElement.getBoundingClientRect();
      return own.left < box.left - 2 || own.right > box.right + 2 || own.bottom > box.bottom + 2;
    };
    const verdict = page.querySelector(".verdict");
    return {
      verdict: verdict.textContent,
      verdictBottom: verdict.getBoundingClientRect().bottom,
      tags: [...new Set(all("*").map(element => element.localName))],
      attributes: [...new Set(all("*").flatMap(element => element.getAttributeNames()))],
      headings: all("h2").map(element => element.textContent),
      cells: all("td, th").map(element => element.textContent),
      labels: all("svg text").map(element => element.textContent.trim()),
      cutOff: all("svg text").filter(outside).map(element => element.textContent),
      figures: all("figure svg").map(element => element.getBoundingClientRect().height),
      overflow: page.documentElement.scrollWidth - page.documentElement.clientWidth,
      height: page.documentElement.scrollHeight,
      fetched: frame.contentWindow.performance.getEntriesByType("resource").map(entry => entry.name),
    };
  }));
</script>"""
FLAGS = (
    "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking "
    "--disable-component-update --disable-sync --allow-file-access-from-files --dump-dom"
)


@pytest.fixture(scope="session")
def browse(tmp_path_factory):
    """What headless Chromium makes of each (path, width)."""
    chromium = next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None)
    if chromium is None:
        pytest.skip("Chromium is not installed")

    def browse(pages):
        folder = tmp_path_factory.mktemp("browser")
        frames = "".join(
            f'<iframe src="{path.as_uri()}" width="{width}" height="800"></iframe>' for path, width in pages
        )
        (folder / "harness.html").write_text(HARNESS % frames, encoding="utf-8")
        flags = [
            *FLAGS.split(),
            f"--user-data-dir={folder / 'profile'}",
            "--host-resolver-rules=MAP * ~NOTFOUND",
        ]
        flags += ["--no-sandbox"] * (hasattr(os, "geteuid") and os.geteuid() == 0)
        command = [chromium, *flags, (folder / "harness.html").as_uri()]
        shown = subprocess.run(command, capture_output=True, encoding="utf-8", timeout=180, check=True).stdout
        return json.loads(html.unescape(re.search('<pre id="seen">(.*?)</pre>', shown, re.S)[1]))

    return browse
