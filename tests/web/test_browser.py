"""The dashboard in Chromium, with the real daemon and the real `runnerd web`."""

import contextlib

import pytest
from playwright.async_api import async_playwright, expect

from tests.harness import LOCAL_POOL, REPOSITORY
from tests.testbed import parts
from tests.testbed.gpu_tools import NvidiaSmi
from tests.web import helpers

MARKUP = '<img src=x onerror="document.title=1"> & "q"'
FORKS = {
    "labels": ["forks"],
    "allow_forks": "approved",
    "container": {"engine": "apptainer", "image": "/none.sif"},
}
PAGES = ("Overview", "Jobs", "Hardware", "Timeline", "Charts")


@pytest.fixture
async def browser():
    expect.set_options(timeout=parts.PATIENCE * 1000)
    chromium = parts.program("chromium")
    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(
            executable_path=chromium, timeout=parts.PATIENCE * 1000
        )
        yield browser
        await browser.close()


@contextlib.asynccontextmanager
async def tab(browser, url, **options):
    """Yield a page. It must raise no error, break no policy, and load nothing from elsewhere."""
    page, errors, requests = await browser.new_page(**options), [], []
    page.set_default_timeout(parts.PATIENCE * 1000)
    page.on("pageerror", errors.append)
    page.on("console", lambda line: "Content Security" in line.text and errors.append(line.text))
    page.on("request", lambda request: requests.append(request.url))
    await page.goto(url)
    yield page
    await page.close()
    assert errors == []
    assert [one for one in requests if not one.startswith(url.partition("?")[0])] == []


async def confirm(page, button, answer):
    await page.get_by_role("link", name=button).first.click()
    dialog = page.get_by_role("dialog")
    await dialog.get_by_role("button", name="Yes").click()
    await expect(dialog).to_contain_text(answer)
    await dialog.get_by_role("link", name="Close").click()


async def go_to(page, name):
    await page.get_by_role("navigation", name="Pages").get_by_role("link", name=name).click()
    await expect(page.get_by_role("heading", level=1)).to_have_text(name)


async def test_operator_watches_pauses_approves_and_cancels(runnerd, browser, gate, tmp_path):
    tool = NvidiaSmi(tmp_path / "tools", 3)
    tool.show(processes={1: 4242}, errors={2: 1})
    backend = {"type": "hosts", "hosts": ["local"], "prologue": f"PATH={tool.directory}:$PATH"}
    pools = {"box": LOCAL_POOL | {"gpus": 1}, "forks": FORKS}
    await runnerd.start(backends={"local": backend}, pools=pools)
    await runnerd.command("pause", "forks")
    async with (
        helpers.command(runnerd, "web", "-c", runnerd.config) as (_, url),
        tab(browser, url) as page,
    ):
        await expect(page.locator("#attention")).to_contain_text("GPU 2 of local is quarantined")
        await expect(page.locator("#machines")).to_contain_text("process 4242 is using it")
        assert "token" not in page.url

        # By keyboard alone. Escape gives no order.
        await page.get_by_role("link", name="Pause pool box").focus()
        for keys in (["Enter", "Escape"], ["Enter"]):
            await page.keyboard.press(keys[0])
            await expect(page.get_by_label("Why")).to_be_focused()
            for key in keys[1:]:
                await page.keyboard.press(key)
        assert runnerd.status("pools")[0]["state"] == "ready"
        await page.keyboard.type("new driver\n")
        await expect(page.get_by_role("link", name="Close")).to_be_focused()
        await page.keyboard.press("Enter")
        await expect(page.locator("#pauses")).to_contain_text("new driver")

        job = runnerd.queue(gate.step, name=MARKUP)
        await expect(page.locator("#waiting")).to_contain_text("pool box is paused")
        await confirm(page, "Resume pool box", "Resumed")
        await expect(page.locator("#running").get_by_role("link").first).to_have_text(MARKUP)
        await expect(page.locator("#machines .busy")).to_contain_text(MARKUP)

        fork = runnerd.world.push(runnerd.world.open_pull_request(REPOSITORY))
        runnerd.world.queue(fork, "from a fork", ["forks"])
        await confirm(page, "Approve the run of job from a fork", fork.commit)
        await expect(page.locator("#waiting")).to_contain_text("pool forks is paused")

        await page.locator("#running").get_by_role("link").first.click()
        github = f"{runnerd.github.url}/{REPOSITORY}/actions/runs/{job.run.id}/job/{job.id}"
        await expect(page.get_by_role("link", name="GitHub")).to_have_attribute("href", github)
        await runnerd.until(gate.reached)
        await confirm(page, "Cancel job", "Done")
        await runnerd.nothing_left()
        assert job.conclusion != "success"
        await expect(page.locator("#history")).to_contain_text("The hardware was given back")
        await expect(page.locator(".heading .badge")).to_have_text("cancelled")
        assert await page.locator("img").count() == 0

        await go_to(page, "Timeline")
        await expect(page.locator("#timeline rect.busy")).to_have_count(1)
        await runnerd.stop()
        await expect(page.locator("#snapshot")).to_contain_text("This is the last snapshot")
        await go_to(page, "Overview")
        await expect(page.locator("#waiting")).to_contain_text("from a fork")
        assert await page.locator("[data-order]").count() == 0


async def test_demo_updates_in_place_and_fits_a_phone_in_the_dark(runnerd, browser):
    phone = {"viewport": {"width": 360, "height": 640}, "color_scheme": "dark"}
    async with (
        helpers.command(runnerd, "demo", "--web") as (demo, url),
        tab(browser, url, **phone) as page,
    ):
        await expect(page.locator("#running .badge").first).to_have_text("running")
        background = await page.evaluate("getComputedStyle(document.body).backgroundColor")
        assert background == "rgb(16, 19, 24)"
        for name in PAGES:
            await go_to(page, name)
            assert await page.evaluate("document.documentElement.scrollWidth") <= 360, name

        async def next_update():
            seen = await page.locator("#page").get_attribute("data-view")
            await expect(page.locator("#page")).not_to_have_attribute("data-view", seen)

        await page.get_by_text("Show the figures").first.click()
        await next_update()
        await expect(page.locator("details").first).to_have_attribute("open", "")

        await go_to(page, "Jobs")
        await page.get_by_label("Search").fill("BF16 monalisa")
        await next_update()
        await expect(page.get_by_label("Search")).to_be_focused()
        await page.keyboard.press("Enter")
        await page.wait_for_url("**/jobs?q=BF16*")
        rows = await page.locator("#jobs tbody th").all_inner_texts()
        assert rows and all("bf16" in row and "monalisa" in row for row in rows)

        link = page.locator("#jobs tbody th a").nth(30)
        row = page.locator(f"a[href='{await link.get_attribute('href')}']")
        await row.focus()
        place = await row.bounding_box()
        await next_update()
        await expect(row).to_be_focused()
        assert await row.bounding_box() == pytest.approx(place, abs=1)

        demo.terminate()
        await expect(page.get_by_role("alert")).to_contain_text("no longer updates")
        await demo.wait()
