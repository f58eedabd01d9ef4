"""Configuration load time, compared with libraries that only parse the same text.

Each model has macros, aliases, filters and an entry in a matrix, or twelve keys in a presets file. Each result is the
best of five runs. Run it with `python -m benchmarks.config`.
"""

import configparser
import tempfile
import timeit
from pathlib import Path

import yaml

from benchmarks.measuring import print_header, print_row
from hotseat.backends.server.engine_catalog import AdapterCatalog
from hotseat.backends.server.planning import CapacityPlan
from hotseat.config import ConfigSource

YAML_MODEL = """\
  model-{index}:
    cmd: |
      ${{server}}
      # tuned by hand
      -m ${{directory}}/${{MODEL_ID}}.gguf -c 32768 -ngl 99 --flash-attn on --temp 0.6 --top-p 0.95
      --chat-template-kwargs '{{"enable_thinking": false}}'
    aliases: [alias-{index}]
    env: [CUDA_VISIBLE_DEVICES=0]
    ttl: 300
    filters: {{stripParams: "top_k, min_p", setParams: {{temperature: 0.6}}}}
"""
INI_SECTION = """\
[model-{index}]
model = /models/{index}.gguf
c = 32768
ngl = 99
fa = on
temp = 0.6
top-p = 0.95
top-k = 20
jinja = true
mmap = false
ctk = q8_0
ctv = q8_0
alias = alias-{index}
"""


def build_llama_swap_yaml(model_count):
    choices = (" | ".join(f"model-{index}" for index in range(first, model_count, 4)) for first in range(4))
    return (
        "macros: {directory: /models, server: 'llama-server --port ${PORT}'}\n"
        f"matrix:\n  sets:\n    four: {' & '.join(f'({choice})' for choice in choices)}\n"
        "models:\n" + "".join(YAML_MODEL.format(index=index) for index in range(model_count))
    )


def measure_best_ms(function):
    return min(timeit.repeat(function, number=1, repeat=5)) * 1e3


def compare_load_time(path, text, parse_baseline, baseline_name):
    path.write_text(text)
    source = ConfigSource(engines=AdapterCatalog(), config_path=path)
    load_ms, baseline_ms = measure_best_ms(source.load_config), measure_best_ms(lambda: parse_baseline(text))
    model_count = len((config := source.load_config()).models)
    goal = "under 100 ms" if model_count == 200 else "linear"
    metric = f"load {model_count:,} models from {path.suffix[1:].upper()}"
    print_row(
        metric, f"{load_ms:.0f} ms", f"{baseline_ms:.0f} ms ({baseline_name})", f"{load_ms / baseline_ms:.2f}", goal
    )
    return config


def main():
    print_header()
    with tempfile.TemporaryDirectory() as directory:
        for model_count in (2000, 200):
            ini = "".join(INI_SECTION.format(index=index) for index in range(model_count))
            compare_load_time(
                Path(directory, "a.ini"),
                ini,
                lambda text: configparser.ConfigParser().read_string(text),
                "configparser",
            )
            config = compare_load_time(
                Path(directory, "a.yaml"),
                build_llama_swap_yaml(model_count),
                lambda text: yaml.load(text, yaml.CSafeLoader),
                "libyaml",
            )
    residents = frozenset(f"model-{index}" for index in range(4))
    query_ms = measure_best_ms(lambda: config.colocation_rules.get_compatible_sets("model-199", residents))
    print_row(f"query the compatible residents in a matrix of {50**4:,} sets", f"{query_ms * 1e3:.0f} µs", "", "", "")
    first_set_ms = measure_best_ms(lambda: next(CapacityPlan(config).find_colocatable_sets()))
    print_row("find one colocatable set in that matrix", f"{first_set_ms:.0f} ms", "", "", "")


if __name__ == "__main__":
    main()
