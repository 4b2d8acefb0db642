import os

import pytest

from tests.support.browser import open_browser
from tests.support.chats import program
from tests.support.model_server import provider_env

pytestmark = pytest.mark.live


def test_the_page_streams_a_real_model_stops_it_and_keeps_what_it_said(llama, tmp_path):
    command = ["-m", "ditto_trio.cli", "chat", "--model", "fake:smol", "--web", "127.0.0.1:0"]
    with program(*command, env=os.environ | provider_env(llama)) as server, open_browser(tmp_path) as page:
        page.open(server.url)
        page.type("#text", "Write a story of two thousand words about a lighthouse.\n")
        page.until("document.querySelector('.text')?.textContent.length > 10")
        page.click("#stop")
        page.until("document.querySelector('.ending.stopped')")
        (story,) = page.each(".text")

        page.type("#text", "Never mind. What is the capital of France?\n")
        page.until("document.querySelectorAll('.text').length === 2")
        page.reload()
        page.until(
            "document.querySelectorAll('.text').length === 2 && document.getElementById('stop').disabled"
        )
        assert page.each(".text")[0] == story
