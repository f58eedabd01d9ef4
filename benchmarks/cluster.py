"""hotseat versus Ray Serve's model multiplexing, on one Ray cluster of two worker nodes.

Each node has 24 GiB for models. Fourteen models of 2 to 12 GiB, 104 GiB in all, take 1 to 3 s to load and 0.3 s to
respond. Forty-eight users each hold one short conversation with a model, and a few models are far more popular than the
rest. Loads and requests are sleeps, about a tenth of real durations, so all systems can run at once, on the same
requests. hotseat starts a process for each load; Ray Serve only sleeps inside its replica, of which each node has one.

Ray Serve counts models, not bytes. Two to a replica is the most that always fits, and the goal is set against that.
Three is what fits on average, and can overrun the memory.

    python -m benchmarks.cluster [SEED]
"""

import asyncio
import statistics
import sys
import tempfile
import time
from random import Random

import aiohttp

from benchmarks.measuring import print_header, print_row
from tests.support.gateway import build_fake_model, find_free_port, run_gateway
from tests.support.ray_cluster import LocalRayCluster, get_isolation_error, is_isolated, run_isolated

NODE_COUNT, NODE_GIB, USER_COUNT, ARRIVAL_PERIOD_S = 2, 24, 48, 35
# From the most popular down: size in GiB, load time in seconds, concurrent requests.
MODEL_TYPES = [(12, 3.15, 4), (10, 2.15, 4), (2, 1.15, 4), (8, 2.15, 4), (12, 3.15, 1), (3, 1.15, 4), (5, 1.15, 4)]
MODELS = {f"m{number}": model_type for number, model_type in enumerate(MODEL_TYPES * NODE_COUNT)}


def generate_conversations(seed):
    """Yield, for each user, a model and each request's delay and duration in seconds."""
    random = Random(seed)
    weights = [1 / (1 + number % len(MODEL_TYPES)) for number in range(len(MODELS))]
    for name in random.choices(list(MODELS), weights, k=USER_COUNT):
        pauses_s = [random.uniform(0, ARRIVAL_PERIOD_S)]
        pauses_s += [0.25 * random.lognormvariate(0, 0.7) for _ in range(random.randrange(10))]
        yield name, [(pause_s, 0.3 * random.lognormvariate(0, 0.4)) for pause_s in pauses_s]


def build_serve_app(models_per_replica):
    from ray import serve

    @serve.deployment(num_replicas=NODE_COUNT, max_replicas_per_node=1, max_ongoing_requests=1000)
    class MultiplexedReplica:
        @serve.multiplexed(max_num_models_per_replica=models_per_replica)
        async def load_model(self, name):
            _, load_s, slots = MODELS[name]
            await asyncio.sleep(load_s)
            return asyncio.Semaphore(slots)

        async def __call__(self, request):
            body = await request.json()
            async with await self.load_model(serve.get_multiplexed_model_id()):
                await asyncio.sleep(body["work_s"])
            return {"model": body["model"]}

    logging_config = {"log_level": "ERROR", "enable_access_log": False}
    return MultiplexedReplica.options(ray_actor_options={"num_cpus": 1}, logging_config=logging_config).bind()


async def measure_endpoint(url, seed):
    """Return the mean and maximum latency in s, a loaded model's median latency in ms, and the failure count."""
    latencies_s, failure_count = [], 0

    async def send_request(name, work_s):
        nonlocal failure_count
        start_s, headers = time.monotonic(), {"serve_multiplexed_model_id": name}
        async with session.post(url, json={"model": name, "work_s": work_s}, headers=headers) as response:
            failure_count += response.status != 200 or (await response.json())["model"] != name
        return time.monotonic() - start_s

    async def run_conversation(name, requests):
        for pause_s, work_s in requests:
            await asyncio.sleep(pause_s)
            latencies_s.append(await send_request(name, work_s))

    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
        await asyncio.gather(*(run_conversation(*conversation) for conversation in generate_conversations(seed)))
        warm_s = [await send_request("m2", 0) for _ in range(200)]
    return statistics.mean(latencies_s), max(latencies_s), statistics.median(warm_s) * 1000, failure_count


async def measure_endpoints(urls, seed):
    return await asyncio.gather(*(measure_endpoint(url, seed) for url in urls))


def main(seed):
    import ray
    from ray import serve

    models = {
        name: build_fake_model(name, "--load-s", load_s, memory=f"{size}GiB", slots=slots)
        for name, (size, load_s, slots) in MODELS.items()
    }
    with LocalRayCluster() as cluster, tempfile.TemporaryDirectory() as directory:
        cluster.add_nodes("head", cpu_count=0)
        cluster.add_nodes(*(f"n{number}" for number in range(NODE_COUNT)), cpu_count=2)
        ray.init(cluster.address, logging_level="ERROR", log_to_driver=False)
        port = find_free_port()
        serve.start(proxy_location="HeadOnly", http_options={"host": "127.0.0.1", "port": port})
        for count in (2, 3):
            serve.run(build_serve_app(count), name=f"by{count}", route_prefix=f"/{count}")
        with run_gateway(
            directory, {"budget": f"{NODE_GIB}GiB", "models": models}, "--ray", cluster.address
        ) as gateway:
            urls = [f"{gateway.url}/v1/chat/completions", *(f"http://127.0.0.1:{port}/{count}" for count in (2, 3))]
            hotseat_result, two_model_result, three_model_result = asyncio.run(measure_endpoints(urls, seed))
        ray.shutdown()

    print_header("metric", "hotseat", "Ray Serve", "ratio", "goal")
    for metric, index, baseline, unit, goal in [
        ("mean latency; Ray Serve with 2 models a node", 0, two_model_result, "s", "2"),
        ("mean latency; with 3, which can overrun the memory", 0, three_model_result, "s", ""),
        ("worst latency", 1, two_model_result, "s", ""),
        ("a loaded model, median", 2, two_model_result, "ms", ""),
    ]:
        ratio = baseline[index] / hotseat_result[index]
        print_row(metric, f"{hotseat_result[index]:.2f} {unit}", f"{baseline[index]:.2f} {unit}", f"{ratio:.1f}", goal)
    print_row("failed requests", hotseat_result[3], two_model_result[3], "", "0")


if __name__ == "__main__":
    if is_isolated():
        main(int(sys.argv[1]) if sys.argv[1:] else 1)
    elif reason := get_isolation_error():
        sys.exit(f"This needs a loopback-only network namespace, which cannot be created here: {reason}")
    else:
        sys.exit(run_isolated([sys.executable, "-m", "benchmarks.cluster", *sys.argv[1:]]).returncode)
