"""Eight threads share three real models, under a budget that cannot hold all three.

    pip install ".[transformers]"
    python examples/three_models.py

Each answer is compared with the model's answer from before it was added to the pool.
"""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from transformers import logging, pipeline

import hotseat

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
MODELS = {
    "speech": ("automatic-speech-recognition", "openai/whisper-tiny"),  # 151 MB
    "embedding": ("feature-extraction", "sentence-transformers/all-MiniLM-L6-v2"),  # 91 MB
    "chat": ("text-generation", "HuggingFaceTB/SmolLM2-135M-Instruct"),  # 269 MB
}


def transcribe_tone(model, pitch_hz):
    tone = np.sin(2 * np.pi * pitch_hz * np.arange(16_000) / 16_000).astype(np.float32)
    return model(tone, generate_kwargs={"language": "en", "max_new_tokens": 4, "num_beams": 1})["text"]


def embed_text(model, text):
    return np.mean(model(text)[0], axis=0).tolist()


def answer_question(model, question):
    reply = model([{"role": "user", "content": question}], max_new_tokens=8, do_sample=False)
    return reply[0]["generated_text"][-1]["content"]


REQUESTS = [
    ("speech", transcribe_tone, 440),
    ("embedding", embed_text, "Many models, one GPU."),
    ("chat", answer_question, "What is the capital of France?"),
    ("embedding", embed_text, "No thrash."),
    ("chat", answer_question, "Name a colour."),
]


def main():
    logging.set_verbosity_error()
    models = {name: pipeline(task, repository, device=DEVICE) for name, (task, repository) in MODELS.items()}
    expected = {(name, function, prompt): function(models[name], prompt) for name, function, prompt in REQUESTS}

    with hotseat.Pool(budget="400MB", device=DEVICE) as pool:
        for name, model in models.items():
            pool.add(name, model)

        def serve_request(request):
            name, function, prompt = request
            with pool.use(name) as model:
                return function(model, prompt)

        requests = REQUESTS * 4
        with ThreadPoolExecutor(8) as executor:
            answers = list(executor.map(serve_request, requests))
        print(pool.status())

    match_count = sum(answer == expected[request] for request, answer in zip(requests, answers, strict=True))
    print(f"{REQUESTS[2][2]} {answers[2]}")
    print(f"{match_count} of {len(requests)} answers are the same as without hotseat.")
    return match_count != len(requests)


if __name__ == "__main__":
    raise SystemExit(main())
