"""`hotseat check`."""

import json
import os
import subprocess
from itertools import islice

import pytest

from hotseat.backends.server.engine_catalog import AdapterCatalog
from hotseat.backends.server.planning import CapacityPlan
from hotseat.config import ConfigSource
from hotseat.core import GroupRules, capacity_planning
from tests.support.fake_gpu import FakeGpus, build_gpu_model
from tests.support.gateway import HOTSEAT

CONFIG_WITH_SECRETS = """
apiKeys: [gateway-s3cret]
peers:
  far: {proxy: "http://me:url-s3cret@127.0.0.1:1", models: [x], apiKey: peer-s3cret}
models:
  a:
    cmd: >
      sh -c "docker run -e HF_TOKEN=docker-s3cret image --api-key=flag-s3cret -hft short-s3cret"
      --port ${PORT} --api-key 'spaced-s3cret' --max-tokens 123456 --eos-token 2 -c 2 -m ${env.MODEL_DIR}/a.gguf
    cmdStop: "curl -H 'Authorization: Bearer stop-s3cret'"
    env: [OPENAI_API_KEY=env-s3cret, CUDA_VISIBLE_DEVICES=1]
    description: ${env.MY_SECRET}
    filters: {setParams: {api_key: param-s3cret, max_tokens: 5}}
"""


@pytest.fixture
def run_check(tmp_path):
    def run_check(content, *flags, **variables):
        (tmp_path / "config.yaml").write_text(content)
        env = os.environ | {"MY_SECRET": "outer-s3cret", "MODEL_DIR": "/srv/models", **variables}
        command = [*HOTSEAT, "check", "--config", "config.yaml", *flags]
        return subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)

    return run_check


def test_check_lists_colocatable_sets_and_starts_nothing(run_check, tmp_path):
    sizes = {"a": "10G", "b": "8G", "c": "20G", "d": None}
    models = {name: {"cmd": "touch started ${PORT}", "memory": size} for name, size in sizes.items()}
    result = run_check(json.dumps({"budget": "24G", "models": models, "prot": 1}))
    assert result.returncode == 0
    assert "b (8 GiB)\n    touch started 5801\n" in result.stdout
    assert "Can run together:\n    a + b\nOne at a time: c\nTogether as measured memory allows: d\n" in result.stdout
    assert "prot: unknown key" in result.stderr
    assert not (tmp_path / "started").exists()


def test_check_redacts_secrets_and_nothing_else(run_check):
    text, as_json = run_check(CONFIG_WITH_SECRETS), run_check(CONFIG_WITH_SECRETS, "--json")
    assert "s3cret" not in text.stdout + text.stderr + as_json.stdout + as_json.stderr
    model = json.loads(as_json.stdout)["models"]["a"]
    assert " ".join(model["argv"][3:]) == (
        "--port 5800 --api-key *** --max-tokens 123456 --eos-token 2 -c 2 -m /srv/models/a.gguf"
    )
    assert model["env"] == {"OPENAI_API_KEY": "***", "CUDA_VISIBLE_DEVICES": "1"}
    assert model["proxy"] == "http://localhost:5800"


def test_config_error_is_one_line(run_check):
    result = run_check("models:\n  a:\n    cmd: run ${PORT}\n    ttl: soon")
    assert (result.returncode, result.stdout) == (1, "")
    (line,) = result.stderr.splitlines()
    assert "config.yaml:4: models.a.ttl: expected a number of seconds" in line


def build_config(budget, sizes, **settings):
    models = {name: {"cmd": "run ${PORT}", "memory": size, **settings} for name, size in sizes.items()}
    return json.dumps({"budget": budget, "models": models})


def test_model_larger_than_one_gpu_spans_two(run_check):
    result = run_check(build_config({"cuda:0": "24G", "cuda:1": "24G"}, {"large": "40G", "small": "4G", "huge": "50G"}))
    assert result.stderr.startswith("warning: models.huge can never load. Model 'huge' requires 25 GiB on cuda:0")
    assert len(result.stderr.splitlines()) == 1
    assert "Can run together:\n    large + small\n" in result.stdout


def test_ram_in_budget_is_not_a_gpu(run_check):
    content = build_config({"cuda:0": "24G", "ram": "64G"}, {"a": "20G", "b": "20G", "large": "40G"})
    document = json.loads(run_check(content, "--json").stdout)
    assert document["together"] == []
    assert [warning.split()[0] for warning in document["warnings"]] == ["models.large"]


def test_host_memory_limits_colocation(run_check):
    content = build_config({"cuda:0": "24G", "ram": "16G"}, {"a": "1G", "b": "1G"}, ram="10G")
    assert json.loads(run_check(content, "--json").stdout)["together"] == []


def test_check_does_not_need_the_configured_gpus(run_check, tmp_path):
    env = FakeGpus(tmp_path).build_environment()
    result = run_check(build_config({"cuda:0": "24G", "cuda:7": "24G"}, {"a": "20G", "b": "20G"}), **env)
    assert (result.returncode, result.stderr) == (0, "")
    assert "a + b" in result.stdout


def test_gateway_also_warns_of_unschedulable_model(tmp_path):
    with FakeGpus(tmp_path).run_gateway({"a": build_gpu_model("a", 100, memory="2G")}, budget="1G") as gateway:
        assert "models.a can never load" in gateway.read_output()


def test_planning_consults_rules_once_for_each_model_of_a_swap_group(tmp_path, monkeypatch):
    def count_call(*arguments):
        calls.append(arguments)
        return get_compatible_sets(*arguments)

    calls, get_compatible_sets = [], GroupRules.get_compatible_sets
    monkeypatch.setattr(GroupRules, "get_compatible_sets", count_call)
    models = {f"m{index}": {"cmd": "run ${PORT}"} for index in range(2000)}
    (path := tmp_path / "config.yaml").write_text(
        json.dumps({"models": models, "groups": {"g": {"members": [*models]}}})
    )
    plan = CapacityPlan(ConfigSource(engines=AdapterCatalog(), config_path=path).load_config())
    assert list(plan.find_colocatable_sets()) == []
    assert len(calls) == len(models)


def test_planning_does_not_try_every_pair_of_2000_models(tmp_path, monkeypatch):
    def count_plan(*arguments):
        nonlocal plan_count
        plan_count += 1
        return plan_placement(*arguments)

    plan_count, plan_placement = 0, capacity_planning.plan_placement
    monkeypatch.setattr(capacity_planning, "plan_placement", count_plan)
    sizes = {f"m{index}": f"{20_000 - index}MiB" for index in range(2000)}
    (path := tmp_path / "config.yaml").write_text(build_config("24G", sizes))
    plan = CapacityPlan(ConfigSource(engines=AdapterCatalog(), config_path=path).load_config())
    assert list(islice(plan.find_colocatable_sets(), 50)) == []
    assert plan_count <= 2 * len(sizes)
