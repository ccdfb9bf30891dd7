"""Models whose processors lay images out in other ways, tiny and saved to a folder."""

import pytest
import torch
import transformers

from ddp_lab.workloads.data.charts import drawn_charts
from ddp_lab.workloads.huggingface.chat import IGNORED, byte_tokenizer
from ddp_lab.workloads.huggingface.names import decoder_shape
from ddp_lab.workloads.vlm.chunk_check import chunking_error
from ddp_lab.workloads.vlm.chunks import Chunked, encode
from ddp_lab.workloads.vlm.processors import load_config, load_processor, without_video
from ddp_lab.workloads.vlm.settings import VlmSettings
from harness import usable

DECODER = {"layers": 1, "width": 32, "mlp": 32, "heads": 2, "kv_heads": 2, "vocabulary": 320}


def template(image):
    return (
        "{% for m in messages %}{{ m.role }}:{% for part in m.content %}"
        f"{{{{ '{image}' if part.type == 'image' else part.text }}}}"
        "{% endfor %}<|end|>\n{% endfor %}{% if add_generation_prompt %}assistant:{% endif %}"
    )


def idefics3():
    images = usable(transformers.Idefics3ImageProcessorPil)(
        size={"longest_edge": 96}, max_image_size={"longest_edge": 32}
    )
    processor = transformers.Idefics3Processor(images, byte_tokenizer(), 4, template("<image>"))
    tower = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    return processor, transformers.Idefics3Config(
        vision_config={**tower, "image_size": 32, "patch_size": 8},
        text_config=decoder_shape("llama", **DECODER),
        image_token_id=processor.image_token_id,
        pad_token_id=None,
    )


def qwen2_vl():
    tokenizer = byte_tokenizer()
    tokenizer.add_tokens(["<|image_pad|>", "<|video_pad|>", "<|vision_start|>"], special_tokens=True)
    processor = without_video(transformers.Qwen2VLProcessor)(
        transformers.Qwen2VLImageProcessorPil(size={"shortest_edge": 28 * 28, "longest_edge": 200 * 200}),
        tokenizer,
        chat_template=template("<|vision_start|><|image_pad|>"),
    )
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 3, 3]}
    return processor, transformers.Qwen2VLConfig(
        vision_config={"depth": 1, "embed_dim": 16, "hidden_size": 32, "num_heads": 2},
        text_config=decoder_shape("qwen2_vl_text", **DECODER) | {"rope_parameters": rope},
        image_token_id=258,
        video_token_id=259,
        vision_start_token_id=260,
    )


@pytest.mark.parametrize("make", [idefics3, qwen2_vl])
def test_chunks_give_the_whole_batchs_gradient(tmp_path, make):
    for part in make():
        part.save_pretrained(tmp_path)
    settings, rows = VlmSettings(model=str(tmp_path)), drawn_charts(3, seed=0)
    torch.manual_seed(0)
    model = Chunked(transformers.AutoModelForImageTextToText.from_config(load_config(settings)), "answer")
    processor = load_processor(settings)
    whole = encode(rows, processor)
    answers = [processor.tokenizer.decode(row[row != IGNORED]) for row in whole["targets"]]
    assert answers == [f"{row.answer}<|end|>" for row in rows]
    assert chunking_error(model, [encode([row], processor) for row in rows], whole)[0] < 1e-4
