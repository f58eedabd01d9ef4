"""Requests that an engine would silently ignore in part are rejected before its model is loaded."""

import json

from hotseat.backends.server.adapters import find_adapter
from hotseat.formats.command_line import CommandLine
from tests.support.gateway import run_gateway


def test_transformers_rejects_a_format_and_an_image_for_a_text_model(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "llama", "revision": "main"}))
    with run_gateway(
        tmp_path, {"models": {"a": {"cmd": f"transformers serve {tmp_path} --port ${{PORT}}"}}}
    ) as gateway:
        for fields, expected_text in [
            ({"format": "json"}, "cannot constrain its output"),
            ({"format": {"type": "array"}, "raw": True}, "cannot constrain its output"),
            ({"images": ["AAAA"]}, "does not accept images"),
        ]:
            response = gateway.post("/api/generate", {"model": "a", "prompt": "hi", **fields})
            assert response.status_code == 400
            assert expected_text in response.json()["error"]
        assert gateway.get_states() == {}


def test_transformers_accepts_images_for_a_vision_model(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"thinker_config": {"vision_config": {}}}))
    command = CommandLine(["transformers", "serve", str(tmp_path)], {})
    assert not find_adapter(command).ignores_images(command)
