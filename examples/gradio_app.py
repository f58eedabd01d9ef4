"""Two tools share one device. A long story pauses, between two tokens, for a quick comparison of sentences.

    pip install ".[transformers]" gradio
    python examples/gradio_app.py

The budget holds one model at a time, so the writer is offloaded during the pause. The story is unaffected.
Stop cancels the story's job, whether it is waiting, running or paused.
"""

from contextlib import aclosing

import gradio as gr
import torch
from transformers import AutoModel, AutoModelForCausalLM, AutoTokenizer

import hotseat

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
WRITER = "HuggingFaceTB/SmolLM2-135M-Instruct"  # 513 MiB
EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"  # 87 MiB
NOTIFICATIONS = {"on_wait": gr.Info, "on_pause": gr.Info, "on_resume": gr.Info}

# One pool for the whole process, so that every browser tab waits in the same queue.
pool = hotseat.Pool(budget="550MiB", device=DEVICE)
pool.add("writer", AutoModelForCausalLM.from_pretrained(WRITER, dtype=torch.float32))
pool.add("embedder", AutoModel.from_pretrained(EMBEDDER))
tokenizers = {"writer": AutoTokenizer.from_pretrained(WRITER), "embedder": AutoTokenizer.from_pretrained(EMBEDDER)}


def generate_story(model, opening, length):
    tokens = tokenizers["writer"].encode(opening or "Once")
    for token_count in range(1, length + 1):
        hotseat.give_way()  # pauses for a comparison, and raises `Cancelled` after a click on Stop
        with torch.no_grad():
            output = model(torch.tensor([tokens], device=DEVICE), use_cache=False, logits_to_keep=1)
        tokens.append(output.logits[0, -1].argmax().item())
        yield tokenizers["writer"].decode(tokens), f"{token_count} of {length} tokens"


async def write_story(opening, length):
    async with aclosing(
        pool.stream("writer", generate_story, opening, length, label="Story", **NOTIFICATIONS)
    ) as updates:
        async for update in updates:
            yield update


def compare_sentences(first, second):
    batch = tokenizers["embedder"]([first, second], padding=True, truncation=True, return_tensors="pt").to(DEVICE)
    with pool.use("embedder", label="Comparison", priority=1, **NOTIFICATIONS) as model, torch.no_grad():
        embeddings = (model(**batch).last_hidden_state * batch.attention_mask[..., None]).sum(1)
        return f"{torch.cosine_similarity(*embeddings, dim=0):.2f}"


with gr.Blocks(title="Two tools, one device", analytics_enabled=False) as app:
    with gr.Row():
        with gr.Column():
            opening = gr.Textbox("The lighthouse keeper found a letter", label="Opening")
            length = gr.Number(100, label="Tokens", precision=0, minimum=1, maximum=2000)
            write_button, stop_button = gr.Button("Write"), gr.Button("Stop")
            outputs = [gr.Textbox(label="Story", lines=8), gr.Textbox(label="Written")]
        with gr.Column():
            first = gr.Textbox("A cat sat on the mat.", label="First sentence")
            second = gr.Textbox("A kitten lay on the rug.", label="Second sentence")
            compare_button = gr.Button("Compare")
            similarity = gr.Textbox(label="Similarity")
    status = gr.Code(lambda: str(pool.status()), every=1, label="Pool")
    writing = write_button.click(write_story, [opening, length], outputs, concurrency_limit=None)
    stop_button.click(None, cancels=writing)
    compare_button.click(compare_sentences, [first, second], similarity, concurrency_limit=16)

if __name__ == "__main__":
    app.launch()
