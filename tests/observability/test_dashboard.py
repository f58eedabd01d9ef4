"""The dashboard, in a real Chromium."""

import asyncio
import contextlib
import re
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import aiohttp
import pytest
from aiohttp import web

from tests.support.dashboard import locate_lane, sign_in
from tests.support.gateway import HOTSEAT, RunningGateway, build_fake_model, find_free_port, run_gateway, wait_until

expect = pytest.importorskip("playwright.sync_api").expect

# The two models do not fit together.
SWAPPING_CONFIG = {
    "budget": "24GiB",
    "models": {
        "chat": build_fake_model("chat", memory="10GiB"),
        "coder": build_fake_model("coder", "--load-s", 0.5, memory="18GiB"),
    },
}


def test_swap_is_shown_with_its_reasons(page, tmp_path):
    with run_gateway(tmp_path, SWAPPING_CONFIG) as gateway, ThreadPoolExecutor() as executor:
        page.goto(gateway.url)
        expect(locate_lane(page, "chat").locator(".state")).to_have_text("unloaded")
        long_request = {"model": "chat", "stream": True, "work_s": 600, "chunks": 6000}
        with gateway.client.stream("POST", "/v1/chat/completions", json=long_request):
            expect(locate_lane(page, "chat").locator(".state")).to_have_text("busy")
            expect(page.locator(".device")).to_contain_text("10 GiB of 24 GiB")
            queued_response = executor.submit(gateway.chat, "coder")
            expect(page.locator("#queue li")).to_contain_text(re.compile("coder.*18 GiB.*chat", re.DOTALL))
        assert queued_response.result().status_code == 200
        expect(locate_lane(page, "coder").locator(".state")).to_have_text("idle")
        expect(page.locator(".allocations li")).to_have_text(["coder18 GiB", "free6 GiB"])
        expect(page.locator("#queue li")).to_have_count(0)
        expect(page.locator("#decisions [data-kind=unload]")).to_contain_text(re.compile("chat.*coder", re.DOTALL))

        page.reload()  # the gateway stores the history, so it survives a reload
        canvas = locate_lane(page, "chat").locator("canvas")
        canvas.press("ArrowLeft")
        expect(page.locator("#tooltip")).to_contain_text(re.compile("^freeing for .*coder", re.DOTALL))
        page.wait_for_function(
            """(canvas) => canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height).data
                .some((red, index, bytes) => index % 4 == 0 && bytes[index + 2] - red > 80)""",
            arg=canvas.element_handle(),
        )


def test_thrashing_advice_is_shown_until_dismissed(page, tmp_path):
    with run_gateway(tmp_path, SWAPPING_CONFIG) as gateway:
        wait_until(lambda: gateway.chat("chat") and gateway.chat("coder") and "28 GiB" in gateway.read_output())
        page.goto(gateway.url)
        expect(page.locator("#advice")).to_contain_text(re.compile("(chat, coder|coder, chat).*28 GiB"))
        page.locator("#advice button").click()
        expect(page.locator("#advice")).to_be_hidden()


def test_model_is_loaded_and_unloaded_by_keyboard(page, tmp_path):
    with run_gateway(tmp_path, SWAPPING_CONFIG) as gateway:
        page.goto(f"{gateway.url}/ui")
        expect(page.locator(".lane")).to_have_count(2)
        for _ in ("overview link", "playground link", "time window", "chat's timeline", "chat's button"):
            page.keyboard.press("Tab")
        page.keyboard.press("Enter")
        expect(page.get_by_role("button", name="Unload chat", exact=True)).to_be_focused()
        expect(page.locator("#log")).to_contain_text("chat is listening")
        page.keyboard.press("Enter")
        expect(page.get_by_role("button", name="Load chat", exact=True)).to_be_focused()
        assert gateway.list_event_models("start") == gateway.list_event_models("exit") == ["chat"]


def test_markup_in_names_labels_and_log_lines_is_rendered_as_text(page, tmp_path):
    markup = """<img src=x onerror=alert(1)>"'</pre><script>alert(2)</script>"""
    names = [f"{markup} ../?#&%", "__proto__"]
    models = {
        names[0]: build_fake_model(markup, memory="1GiB"),
        names[1]: build_fake_model("b", "--fail", markup, memory="1GiB"),
    }
    with run_gateway(tmp_path, {"budget": "4GiB", "models": models}) as gateway:
        page.goto(gateway.url)
        expect(page.locator(".lane .name")).to_have_text(names)
        for name in names:
            locate_lane(page, name).locator(".load-toggle").click()
        expect(locate_lane(page, names[1]).locator(".state")).to_have_text("failed")
        expect(locate_lane(page, names[1]).locator(".failure")).to_contain_text(markup)
        expect(page.locator("#requests .name")).to_have_text(names[::-1])
        expect(locate_lane(page, names[0]).locator(".state")).to_have_text("idle")
        locate_lane(page, names[0]).locator(".log-button").click()
        expect(page.locator("#log")).to_have_text(f"{markup} is listening")
        upstream_url = locate_lane(page, names[0]).locator(".upstream-link").get_attribute("href")
        assert gateway.get(upstream_url).json()["received"]["path"] == "/"

        command = [*HOTSEAT, "run", "--url", gateway.url, "--memory", "2GiB", "--label", markup]
        with subprocess.Popen([*command, "--", sys.executable, "-c", "input()"], stdin=subprocess.PIPE) as job:
            expect(page.locator("#reservations .name")).to_have_text(markup)
            expect(page.locator(".allocations")).to_contain_text("reserved2 GiB")
            job.communicate(b"\n")
        expect(page.locator("#reservations li")).to_have_count(0)
        assert page.locator("main img, body script").count() == 0


def test_200_models_fit_a_phone_viewport_keep_their_order_and_can_be_filtered(page, tmp_path):
    models = {f"org/a-model-with-a-long-name-{index}-Q4_K_M": build_fake_model("m") for index in range(200)}
    with run_gateway(tmp_path, {"models": models}) as gateway:
        gateway.chat("org/a-model-with-a-long-name-150-Q4_K_M")
        page.set_viewport_size({"width": 360, "height": 740})
        page.goto(gateway.url)
        expect(page.locator(".lane")).to_have_count(8)
        expect(page.locator(".lane").first).to_contain_text("name-150")
        assert page.locator(".lane .name").first.evaluate("(name) => name.scrollWidth <= name.clientWidth")
        expect(page.locator(".usage-bar i")).to_be_visible()
        expect(page.locator(".usage")).to_contain_text(re.compile("of .*iB · no budget"))
        page.get_by_text("Show all 200 models").click()
        expect(page.locator(".lane")).to_have_count(200)

        names = page.locator(".lane .name").all_text_contents()
        lane = locate_lane(page, names[30])
        lane.locator(".load-toggle").hover()
        bounds = lane.bounding_box()
        lane.locator(".load-toggle").dblclick()
        expect(lane.locator(".state")).to_have_text("idle")
        assert page.locator(".lane .name").all_text_contents() == names
        assert lane.bounding_box() == pytest.approx(bounds, abs=1)
        assert gateway.get_states() == {names[30]: "ready"}

        assert page.evaluate("document.documentElement.scrollWidth") == 360
        page.keyboard.type("/q4 -77-")
        expect(page.locator(".lane .name")).to_have_text(["org/a-model-with-a-long-name-77-Q4_K_M"])


@contextlib.contextmanager
def run_reverse_proxy(prefix, target_url):
    """Run a reverse proxy to `target_url` that strips `prefix` and serves no other path. Yield its URL."""

    async def forward_request(request):
        url = target_url + request.raw_path.removeprefix(prefix)
        with contextlib.suppress(aiohttp.ClientError):
            async with aiohttp.request(request.method, url, headers=request.headers, allow_redirects=False) as upstream:
                response = web.StreamResponse(status=upstream.status, headers=upstream.headers)
                await response.prepare(request)
                async for data in upstream.content.iter_any():
                    await response.write(data)
                return response
        request.transport.close()
        return web.Response(status=502)

    app, port, loop = web.Application(), find_free_port(), asyncio.new_event_loop()
    app.router.add_route("*", prefix + "/{rest:.*}", forward_request)
    runner = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=0.1)
    thread = threading.Thread(target=loop.run_forever)
    thread.start()
    try:
        asyncio.run_coroutine_threadsafe(runner.setup(), loop).result()
        asyncio.run_coroutine_threadsafe(web.TCPSite(runner, "127.0.0.1", port).start(), loop).result()
        yield f"http://127.0.0.1:{port}{prefix}"
    finally:
        asyncio.run_coroutine_threadsafe(runner.cleanup(), loop).result()
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()


def test_dashboard_works_with_api_key_behind_path_prefix_and_reconnects(page, tmp_path):
    old_gateway, new_gateway = RunningGateway(tmp_path), RunningGateway(tmp_path)
    new_gateway.port = old_gateway.port
    serve_arguments = ("serve", "--listen", f"127.0.0.1:{old_gateway.port}", "--config", old_gateway.config_path)
    with run_reverse_proxy("/llm", old_gateway.url) as url:
        old_gateway.write_config({**SWAPPING_CONFIG, "apiKeys": ["sk-page"]})
        with old_gateway.run_process(*serve_arguments):
            page.goto(f"{url}/ui")
            sign_in(page, "sk-wrong")
            expect(page.get_by_role("alert")).to_contain_text("does not accept this key")
            sign_in(page, "sk-page")
            page.get_by_role("button", name="Load chat").click()
            expect(locate_lane(page, "chat").locator(".state")).to_have_text("idle")
            expect(page.locator("#log")).to_contain_text("chat is listening")
        expect(page.locator("#connection")).to_have_text("Reconnecting")
        page.locator(".load-toggle").first.click()
        expect(page.get_by_role("alert")).to_contain_text("The gateway is unreachable")

        new_gateway.write_config({"models": {"fresh": build_fake_model("fresh")}, "apiKeys": ["sk-page"]})
        with new_gateway.run_process(*serve_arguments):
            expect(page.locator("#connection")).to_have_text("Live")
            expect(page.locator(".lane .name")).to_have_text(["fresh"])
            page.get_by_role("button", name="Load fresh").click()
            expect(page.locator("#log")).to_contain_text("fresh is listening")
            expect(page.locator("#log")).not_to_contain_text("chat is listening")
            expect(page.locator("#log-notice")).to_contain_text("The gateway restarted")

            new_gateway.write_config({"models": {"fresh": build_fake_model("fresh")}, "apiKeys": ["sk-new"]})
            new_gateway.process.send_signal(signal.SIGHUP)
            expect(page.get_by_role("alert")).to_contain_text("no longer accepts your key")
            expect(page.locator(".lane")).to_be_hidden()
