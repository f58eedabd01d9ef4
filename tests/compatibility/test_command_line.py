"""Commands, options and environment variables."""

import json
import re
import sys
from importlib.metadata import entry_points

from tests.compatibility.harness import Gateway, get_error, get_stdout, run_batch, run_hotseat

CONFIG_OPTIONS = "--config --config-dir --models-dir --models-preset --models-max --budget"
COMMAND_OPTIONS = {
    "serve": (
        f"{CONFIG_OPTIONS} --watch-config --listen --host --port --api-key --api-key-file --tls-cert-file "
        "--tls-key-file --ssl-cert-file --ssl-key-file --models-autoload --no-models-autoload "
        "--api-prefix --record --ray"
    ),
    "check": f"{CONFIG_OPTIONS} --json",
    "ps": "--url --json --watch -w",
    "why": "--url",
    "load": "--url",
    "unload": "--url",
    "logs": "--url --follow -f",
    "run": "--url --memory --exclusive --priority --label",
    "simulate": "--budget --patience --json",
}


def parse_options(help_text):
    """The options in the first column of the help text, without those that a description mentions."""
    first_columns = re.findall(r"^ {1,6}(-\S+(?: \S+)*)", help_text, re.MULTILINE)
    return set(re.findall(r"(?<![\w-])--?[a-z][a-z-]*", " ".join(first_columns)))


def test_console_script():
    assert entry_points(group="console_scripts", name="hotseat")


def test_commands_and_options():
    command_lines = [["--version"], ["-listen", "127.0.0.1:0", "-h"], *([name, "--help"] for name in COMMAND_OPTIONS)]
    version, implicit_serve_help, *help_texts = run_batch(command_lines)
    assert version.startswith("hotseat ")
    assert implicit_serve_help == help_texts[0]
    for (name, options), help_text in zip(COMMAND_OPTIONS.items(), help_texts, strict=True):
        assert set(options.split()) <= parse_options(help_text), name


def test_client_commands_use_hotseat_url(gateway):
    command_lines = [["unload"], ["load", "chat"], ["ps", "--json"], ["why", "chat"], ["unload", "chat"], ["ps"]]
    _, _, status, explanation, _, table = run_batch(command_lines, HOTSEAT_URL=gateway.url)
    assert json.loads(status)["models"]["chat"]["state"] == "ready"
    assert "chat" in explanation and "chat" in table
    assert gateway.get_status()["models"]["chat"]["state"] == "unloaded"
    assert "fake backend started" in get_stdout("logs", "chat", HOTSEAT_URL=gateway.url)


def test_run_sets_variables_and_returns_the_exit_code(gateway):
    script = "import json, os; print(json.dumps(dict(os.environ))); raise SystemExit(7)"
    options = ["--url", gateway.url, "--memory", "8MiB", "--exclusive", "--priority", "1", "--label", "Training"]
    result = run_hotseat("run", *options, "--", sys.executable, "-ISc", script)
    assert result.returncode == 7, result.stderr
    variables = json.loads(result.stdout)
    assert (variables["HOTSEAT_URL"], variables["CUDA_VISIBLE_DEVICES"]) == (gateway.url, "0")
    assert variables["HOTSEAT_RESERVATION"]


def test_api_key_sources_and_headers(tmp_path):
    (tmp_path / "keys").write_text("file-key\n")
    options = ["--api-key", "option-key", "--api-key-file", tmp_path / "keys"]
    options += ["--cors-origins", "https://allowed.example.org"]
    with Gateway(tmp_path, {"apiKeys": ["config-key"]}, *options, LLAMA_API_KEY="variable-key") as gateway:
        client = gateway.client
        assert get_error(client.get("/v1/models")) == (401, "invalid_api_key")
        assert client.get("/health").status_code == 200
        for key in ("option-key", "file-key", "variable-key", "config-key"):
            assert client.get("/v1/models", headers={"Authorization": f"Bearer {key}"}).status_code == 200
        assert client.get("/v1/models", auth=("user", "file-key")).status_code == 200
        response = client.get("/v1/models", headers={"x-api-key": "file-key", "Origin": "https://allowed.example.org"})
        assert response.status_code == 200
        assert response.headers["Access-Control-Allow-Origin"] == "https://allowed.example.org"
        assert run_hotseat("ps", HOTSEAT_URL=gateway.url).returncode == 1
        assert run_hotseat("ps", HOTSEAT_URL=gateway.url, HOTSEAT_API_KEY="file-key").returncode == 0
