import json
from contextlib import suppress

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from hotseat.backends.server.engine_catalog import AdapterCatalog
from hotseat.backends.server.planning import CapacityPlan
from hotseat.config import (
    BusyProbeConfig,
    ConfigError,
    ConfigSource,
    GatewayLimits,
    HttpCall,
    PeerModel,
    RequestFilters,
    ServerConfig,
    UpstreamTimeouts,
)

GIB = 1 << 30


def build_yaml(top_level=None, **settings):
    """Return a configuration with the one model `a`, which has `settings`."""
    return json.dumps({"models": {"a": {"cmd": "run ${PORT}", **settings}}, **(top_level or {})})


def test_defaults(load_config):
    config = load_config(build_yaml())
    model = config.models["a"]
    assert model.server == ServerConfig(("run", "${PORT}"), proxy_url="http://localhost:${PORT}")
    assert (model.port, model.ttl_s, model.slots, model.concurrency_limit) == (5800, None, None, None)
    assert (config.budget, config.warnings, config.limits) == (None, (), GatewayLimits())


def test_ports_are_assigned_in_sorted_order_to_models_that_use_one(load_config):
    config = load_config("""
        startPort: 9000
        models:
          z: {cmd: "run ${PORT}", env: ["P=${PORT}"], cmdStop: "stop ${PORT} ${PID}", metadata: {port: "${PORT}"}}
          m: {cmd: run 7000, proxy: "http://127.0.0.1:7000"}
          B: {cmd: "run ${PORT}"}
    """)
    assert {name: model.port for name, model in config.models.items()} == {"B": 9000, "m": None, "z": 9001}
    server = config.models["z"].bound_server
    assert (server.argv, server.env, server.stop_argv) == (("run", "9001"), {"P": "9001"}, ("stop", "9001", "${PID}"))
    assert config.models["z"].listing.metadata == {"port": 9001}


def test_server_config_is_independent_of_port_and_listing(load_config):
    before = load_config("models: {m: {cmd: 'run ${PORT}'}}").models["m"]
    after = load_config("models: {a: {cmd: 'run ${PORT}'}, m: {cmd: 'run  ${PORT}', ttl: 5, name: M}}").models["m"]
    assert before.port != after.port
    assert before.server == after.server
    assert before.server != load_config("models: {m: {cmd: 'run ${PORT}', env: [A=1]}}").models["m"].server


def test_inherited_settings(load_config):
    top_level = {"globalTTL": 60, "unloadTimeout": 3, "healthCheckTimeout": 1, "sendLoadingState": True}
    model = load_config(build_yaml(top_level, ttl=-1, unloadTimeout=0)).models["a"]
    assert (model.ttl_s, model.server.unload_timeout_s, model.server.health_timeout_s) == (60, 3, 15)
    assert model.sends_loading_state
    model = load_config(
        build_yaml(top_level, ttl=0, unloadTimeout=7, sendLoadingState=False, checkEndpoint="none")
    ).models["a"]
    assert (model.ttl_s, model.server.unload_timeout_s, model.server.health_endpoint) == (None, 7, None)
    assert not model.sends_loading_state


def test_macros(load_config, monkeypatch):
    monkeypatch.setenv("MODELS", "/srv/models")
    config = load_config("""
        # ${env.NOT_SET} is harmless here
        macros:
          ctx: 4096
          version: 3.10
          hot: true
          flags: |
            -c ${ctx}
            # a comment in a macro
            --port ${PORT}
          file: ${env.MODELS}/${MODEL_ID}.gguf
        models:
          a:
            macros: {ctx: 512}
            cmd: |
              python${version} ${flags}
              # ${flags} ${undefined}
              -m ${file} $HOME ${X:-y}
            ttl: ${ctx}
            metadata: {ctx: "${ctx}", hot: "${hot}", text: "is ${hot}"}
    """)
    model = config.models["a"]
    assert " ".join(model.bound_server.argv) == "python3.10 -c 512 --port 5800 -m /srv/models/a.gguf $HOME ${X:-y}"
    assert (model.ttl_s, model.listing.metadata) == (512, {"ctx": 512, "hot": True, "text": "is true"})


def test_environment_variable_keeps_quotes_and_backslashes(load_config, monkeypatch):
    monkeypatch.setenv("VALUE", 'a"b\\c')
    config = load_config('apiKeys: ["${env.VALUE}"]\nmodels:\n  a:\n    cmd: run ${PORT} ${env.VALUE}')
    assert config.api_keys == config.models["a"].server.argv[2:] == ('a"b\\c',)


def test_empty_environment_variable_does_not_disable_authentication(get_config_error, monkeypatch):
    monkeypatch.setenv("KEY", "")
    for keys in ("\n  - ${env.KEY}", " [${env.KEY}]", " ${env.KEY}", ' ["${env.KEY}"]'):
        assert "apiKeys: a key is empty" in get_config_error("apiKeys:" + keys)


def test_filters(load_config):
    model = load_config("""
        models:
          a:
            cmd: run ${PORT}
            aliases: [b]
            filters:
              strip_params: "top_k, model,, a.b"
              setParams: {model: x, temperature: 0.5, n: 1, stop: [no, "1"], think: false, seed: null, at: 12:30}
              setParamsByID:
                ${MODEL_ID}: {}
                ${MODEL_ID}:hot: {temperature: 1e0}
    """).models["a"]
    overrides = {"temperature": 0.5, "n": 1, "stop": ["no", "1"], "think": False, "seed": None, "at": "12:30"}
    assert model.filters == RequestFilters(("top_k", "a.b"), overrides, {"a": {}, "a:hot": {"temperature": 1.0}})
    assert model.aliases == ("b", "a:hot")


def test_names_resolve_to_models_peers_and_selectors(load_config):
    config = load_config("""
        models:
          a: {cmd: "run ${PORT}", aliases: [first]}
        peers:
          p: {proxy: "http://127.0.0.1:1", models: [a, only, both], apiKey: k, timeouts: {connect: 0}}
          q: {proxy: "http://127.0.0.1:2/api", models: [both]}
        selectors:
          any: {strategy: spillover, targets: [first, p/a], settings: {spillover: 3}}
        profiles:
          work: {pins: {gpt: any, a: null}}
        hooks: {on_startup: {preload: [first, a]}}
        routing: {scheduler: {settings: {fifo: {priority: {first: -2}}}}}
    """)
    assert config.name_index.keys() == {"a", "first", "only", "p/a", "p/only", "p/both", "q/both", "any"}
    assert config.name_index["a"] is config.name_index["first"] is config.models["a"]
    assert config.name_index["only"] == PeerModel(config.peers["p"], "only")
    assert config.peers["p"].timeouts == UpstreamTimeouts(None, 60)
    assert (config.selectors["any"].spillover_threshold, config.profiles["work"].pins) == (3, {"gpt": "any", "a": None})
    assert (config.preload, config.models["a"].priority) == (("a",), -2)


def test_hotseat_extension_keys(load_config):
    config = load_config("""
        budget: {cuda:0: 24 GB, 1: 12g}
        ram: 64GiB
        patience: 0.5
        limits: {body: 1MiB, queue: 5, stall: 2, silence: 9}
        security: {allowedHosts: [box.lan], cors: {allowedOrigins: ["https://chat.lan"], maxAge: 60}}
        models:
          a:
            cmd: run ${PORT}
            memory: 1.5GiB
            slots: 4
            priority: -1
            devices: [0, "cuda:1"]
            span: 2
            sleep: POST /sleep?level=2
            wake: [/wake, {request: PUT /rpc, body: {method: reload}}]
            busy: {path: /queue, fields: [running]}
            suspend: no
            saveSlots: yes
    """)
    assert (config.budget, config.ram_budget_bytes) == ({"cuda:0": 24 * GIB, "cuda:1": 12 * GIB}, 64 * GIB)
    assert (config.starvation_timeout_s, config.limits) == (
        0.5,
        GatewayLimits(1 << 20, max_queue_length=5, stall_timeout_s=2, silence_timeout_s=9),
    )
    assert (config.allowed_hosts, config.cors.allowed_origins) == (("box.lan",), ("https://chat.lan",))
    model, server = config.models["a"], config.models["a"].server
    assert (model.memory_bytes, model.slots, model.priority) == (1.5 * GIB, 4, -1)
    assert (model.devices, model.device_count) == (("cuda:0", "cuda:1"), 2)
    assert server.sleep == (HttpCall("/sleep?level=2"),)
    assert server.wake_calls == (HttpCall("/wake"), HttpCall("/rpc", "PUT", {"method": "reload"}))
    assert (server.busy_probe, server.uses_cuda_checkpoint, server.saves_slots) == (
        BusyProbeConfig("/queue", ("running",)),
        False,
        True,
    )
    assert config.warnings == ()


@pytest.mark.parametrize(
    ("settings", "expected_preset"),
    [
        ({"cmd": "python /opt/ComfyUI/main.py --port ${PORT}"}, "comfyui"),
        ({"sleep": "comfyui"}, "comfyui"),
        ({"cmd": "python /opt/ComfyUI/main.py --port ${PORT}", "busy": False}, None),
        ({"cmd": "sd-server -m /opt/ComfyUI/models/flux.gguf --port ${PORT}"}, None),
    ],
)
def test_comfyui_is_probed_by_default(load_config, settings, expected_preset):
    assert load_config(build_yaml(**settings)).models["a"].server.busy_probe == expected_preset


def test_unknown_key_warns_once_and_suggests_closest_key(load_config):
    config = load_config("""
        helthCheckTimeout: ${undefined}
        captureBuffer: 5
        hooks: {on_startup: }
        groups: {g: {models: [a], simultaneous: true}}
        models:
          a: {cmd: "run ${PORT}", alias: x}
          b: {cmd: "run ${PORT}", alias: y}
    """)
    warnings = "\n".join(config.warnings)
    assert len(config.warnings) == 5
    assert "config.yaml:2: helthCheckTimeout: unknown key, ignored. Did you mean 'healthCheckTimeout'?" in warnings
    assert "config.yaml:3: captureBuffer: has no effect" in warnings
    assert "models.a.alias: unknown key, ignored. Did you mean 'aliases'?" in warnings


@pytest.mark.parametrize(
    ("content", "expected_message"),
    [
        (build_yaml(memory="9G"), "no effect without a budget"),
        (build_yaml({"hooks": {"on_startup": {"preload": ["aa"]}}}), "no model is named 'aa'"),
        (build_yaml(cmd=r"C:\llama\server.exe ${PORT}"), "loses its backslashes"),
        (build_yaml(cmd="run\u00a0${PORT}"), "no-break space"),
        ("# nothing yet", "no models"),
    ],
)
def test_probably_unintended_setting_produces_warning(load_config, content, expected_message):
    (warning,) = load_config(content).warnings
    assert expected_message in warning


def test_core_decides_whether_a_model_can_ever_fit(load_config):
    config = load_config(build_yaml({"budget": "8G"}, memory="9G"))
    assert config.warnings == ()
    (warning,) = CapacityPlan(config).list_warnings()
    assert "9 GiB" in warning and "8 GiB" in warning


@pytest.mark.parametrize(
    ("content", "expected_message"),
    [
        ("models:\n  a:\n    command: run", "config.yaml:2: models.a.cmd: is missing"),
        (build_yaml(cmd="run 8000"), "models.a.proxy: cmd does not use ${PORT}"),
        (build_yaml(cmd=["run"]), "models.a.cmd: expected one value"),
        (build_yaml(proxy="localhost:${PORT}"), "models.a.proxy: expected the server's address"),
        (build_yaml(ttl="5m"), "models.a.ttl: expected a number of seconds"),
        (build_yaml(ttl=-2), "must be at least -1"),
        (build_yaml(slots=1.5), "models.a.slots: expected a whole number"),
        (build_yaml(memory="lots"), "models.a.memory: 'lots' is not a size"),
        (build_yaml({"budget": 24}), "budget: 24 has no unit"),
        (build_yaml(unlisted="maybe"), "expected true or false"),
        (build_yaml(sleep="vlm"), "expected one of vllm, sglang, comfyui"),
        (build_yaml(env={"A": "1"}), "models.a.env: expected a list"),
        (build_yaml({"macros": {"size": 1}}, cmd="run ${PORT} ${sise}"), "Did you mean 'size'?"),
        (build_yaml({"macros": {"x": "${y}", "y": "1"}}, cmd="run ${PORT} ${x}"), "uses ${y} before it is defined"),
        (build_yaml({"macros": {"PORT": 1}}), "macros.PORT"),
        (build_yaml(cmd="run ${PORT} ${PID}"), "only in cmdStop"),
        (build_yaml(cmd="run ${env.NOT_SET}"), "variable NOT_SET is not set"),
        ("apiKeys: [${env.NOT_SET}]", "variable NOT_SET is not set"),
        (build_yaml({"startPort": 70000}), "startPort"),
        (build_yaml({"upstream": {"ignorePaths": ["("]}}), "not a regular expression"),
        (build_yaml({"profiles": {"p": ["a"]}}), "old form"),
        (build_yaml({"profiles": {"p": {"pins": {"x": "b"}}}}), "profiles.p.pins.x: no model is named 'b'"),
        (build_yaml({"selectors": {"a": {"strategy": "pin", "targets": ["a"]}}}), "already has this name"),
        (build_yaml({"peers": {"p": {"models": ["x"]}}}), "peers.p.proxy"),
        ("models: {a: &a {cmd: 'r ${PORT}', aliases: [x]}, b: *a}", "duplicate alias 'x'"),
        (
            "models: {a: &a {cmd: 'r ${PORT}'}, b: *a}\nselectors: {s: {strategy: spillover, targets: [a, b]}}",
            "together",
        ),
    ],
)
def test_error_names_file_and_key(get_config_error, content, expected_message):
    message = get_config_error(content)
    assert "config.yaml:" in message
    assert expected_message in message


def test_exponential_macro_expansion_is_rejected(get_config_error):
    macros = {"m0": "x"} | {f"m{level}": f"${{m{level - 1}}}" * 2 for level in range(1, 60)}
    assert "Nest fewer" in get_config_error(build_yaml({"macros": macros}, cmd="run ${PORT} ${m59}"))


def test_config_directory_is_merged_after_file_in_name_order(tmp_path, load_config, get_config_error):
    config_directory = tmp_path / "conf.d"
    config_directory.mkdir()
    (config_directory / "2.yml").write_text("apiKeys: [two]\nglobalTTL: 5\nmodels: {c: {cmd: '${run}', bad: 1}}")
    (config_directory / "1.yaml").write_text("apiKeys: [one]\nmodels: {b: {cmd: '${run}'}}")
    (config_directory / "1.yaml.bak").write_text("[")
    config = load_config("macros: {run: 'run ${PORT}'}\nglobalTTL: 5", config_directory=config_directory)
    assert (list(config.models), config.api_keys) == (["b", "c"], ("one", "two"))
    assert config.warnings[0].startswith(f"{config_directory / '2.yml'}:3: models.c.bad")
    assert "2.yml:2: globalTTL differs from" in get_config_error("globalTTL: 6", config_directory=config_directory)
    assert "1.yaml:2: duplicate 'models.b'" in get_config_error(
        "models: {b: {ttl: 1}}", config_directory=config_directory
    )


def build_mapping_strategy(value_strategy):
    return st.dictionaries(st.sampled_from(KEYS.split()), value_strategy, max_size=3)


KEYS = """models a cmd proxy env ttl aliases filters setParams setParamsByID macros m groups members matrix sets vars
evict_costs routing router settings use peers selectors targets strategy profiles pins budget memory sleep wake busy
devices span limits body apiKeys metadata capabilities in hooks on_startup preload upstream ignorePaths <<"""
scalars = st.sampled_from([None, True, -1, 0, 1.5, 10**40, "", "a", "${m}", "${PORT}", "a & a", "1G", "/x", "http://["])
values = st.recursive(
    scalars | st.text(max_size=4),
    lambda children: st.lists(children, max_size=2) | build_mapping_strategy(children),
    max_leaves=6,
)


@settings(suppress_health_check=list(HealthCheck), deadline=None, max_examples=150)
@given(
    st.builds(
        lambda top_level, model: build_yaml(top_level, **model),
        build_mapping_strategy(values),
        build_mapping_strategy(values),
    )
    | st.text("ab:-&*[]{}<!|#'\n ")
)
def test_any_file_loads_or_raises_config_error(load_config, content):
    with suppress(ConfigError):
        config = load_config(content)
        assert all(model.server.argv and config.name_index[name] is model for name, model in config.models.items())


@settings(suppress_health_check=list(HealthCheck), deadline=None)
@given(
    st.lists(st.lists(st.sampled_from(["x", "-", "${0}", "${1}", "${2}", "${3}"]), max_size=3), min_size=4, max_size=4)
)
def test_macro_may_reference_only_earlier_macros(load_config, bodies):
    expected = {}
    for name, body in enumerate(bodies):
        parts = [expected.get(part) if "$" in part else part for part in body]
        expected[f"${{{name}}}"] = None if None in parts else "".join(parts)
    content = build_yaml({"macros": {str(name): "".join(body) for name, body in enumerate(bodies)}}, name="${3}")
    if expected["${3}"] is None:
        with pytest.raises(ConfigError, match="before it is defined"):
            load_config(content)
    else:
        assert load_config(content).models["a"].listing.name == expected["${3}"]


def test_empty_source_has_auto_budget_for_reservations():
    config = ConfigSource(engines=AdapterCatalog()).load_config()
    assert (config.models, config.budget) == ({}, "auto")
    assert "--config" in config.warnings[0]


def test_inaccessible_file_in_config_directory_is_an_error(tmp_path, load_config, get_config_error):
    config_directory = tmp_path / "conf.d"
    config_directory.mkdir()
    (config_directory / ".#editor-lock.yaml").symlink_to("missing")
    assert load_config("models: {}", config_directory=config_directory).models == {}
    (config_directory / "keys.yaml").symlink_to("keys.yaml")  # `stat` fails on a loop, even for root
    assert "keys.yaml cannot be read" in get_config_error("models: {}", config_directory=config_directory)
