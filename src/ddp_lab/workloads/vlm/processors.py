"""The model's processor, and how many patches it makes of an image."""

import copy
import functools
import inspect
import os
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from PIL import Image
from transformers import (
    PROCESSOR_MAPPING,
    AutoConfig,
    AutoProcessor,
    LlavaOnevisionConfig,
    LlavaOnevisionImageProcessorPil,
    LlavaOnevisionProcessor,
)
from transformers.image_processing_utils import select_best_resolution

from ddp_lab.core.errors import InvalidInput, suggest
from ddp_lab.workloads.huggingface.chat import byte_tokenizer
from ddp_lab.workloads.huggingface.loading import explaining
from ddp_lab.workloads.vlm.settings import VlmSettings
from ddp_lab.workloads.vlm.shapes import SHAPES

_MEDIA_TOKENS = {"<image>": 258, "<video>": 259}  # they follow the byte tokenizer's own
_CHAT_TEMPLATE = (
    "{% for message in messages %}<|start|>{{ message.role }}\n{% for part in message.content %}"
    "{{ '<image>\n' if part.type == 'image' else part.text }}{% endfor %}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)


def explaining_model(vlm: VlmSettings) -> AbstractContextManager[None]:
    return explaining(f"workload.model={vlm.model}", "an image-text model", SHAPES, vlm.local_files_only)


def load_config(vlm: VlmSettings) -> Any:
    if vlm.model in SHAPES:
        image, video = _MEDIA_TOKENS.values()
        shape = copy.deepcopy(SHAPES[vlm.model])
        return LlavaOnevisionConfig(**shape, image_token_index=image, video_token_index=video)
    with explaining_model(vlm):
        return AutoConfig.from_pretrained(
            os.path.expanduser(vlm.model), local_files_only=vlm.local_files_only, trust_remote_code=False
        )


def load_processor(vlm: VlmSettings) -> Any:
    config = load_config(vlm)
    processor = _byte_processor(config) if vlm.model in SHAPES else _pretrained_processor(vlm, config)
    # Then every row's answer is in the last positions, and only those need logits.
    processor.tokenizer.padding_side = "left"
    if processor.tokenizer.pad_token is None:
        processor.tokenizer.pad_token = processor.tokenizer.eos_token
    if vlm.image_processor:
        settings = processor.image_processor.to_dict()
        for name in vlm.image_processor:
            if name not in settings:
                raise InvalidInput(f"workload.image_processor has no setting {name}. {suggest(name, settings)}")
        try:
            processor.image_processor = type(processor.image_processor).from_dict(settings | vlm.image_processor)
            processor.image_processor(Image.new("RGB", (64, 64)))
        except Exception as error:  # transformers checks most settings only by using them
            raise InvalidInput(
                f"workload.image_processor={vlm.image_processor} does not work: {error}. Correct it, or use null."
            ) from None
    return processor


def patch_counter(image_processor: Any) -> Callable[[int, int], int]:
    """A function from an image's width and height to its patch count."""

    @functools.cache
    def count(width: int, height: int) -> int:
        if grid := getattr(image_processor, "image_grid_pinpoints", None):
            rows_px, columns_px = select_best_resolution((height, width), grid)
            settings = image_processor.to_dict()
            size = settings.get("crop_size") or settings["size"]
            edge = size.get("height") or size["shortest_edge"]
            return 1 + -(-rows_px // edge) * -(-columns_px // edge)  # one more shows the whole image
        if hasattr(image_processor, "get_number_of_image_patches"):
            answer = image_processor.get_number_of_image_patches(height, width, {})
            # Idefics3 adds the rows and columns, and counts an image that it does not split as 0.
            return max(1, answer[0] if isinstance(answer, tuple) else answer)
        return patches_in(image_processor(Image.new("RGB", (width, height)), return_tensors="pt")["pixel_values"])

    return count


def patches_in(pixel_values: torch.Tensor) -> int:
    """Of one image: [1, patches, 3, h, w] or [patches, 3, h, w], or either with each patch flattened."""
    return pixel_values.shape[1 if pixel_values.dim() in (3, 5) else 0]


def _byte_processor(config: Any) -> Any:
    tokenizer, vision = byte_tokenizer(), config.vision_config
    tokenizer.add_tokens(list(_MEDIA_TOKENS), special_tokens=True)
    return without_video(LlavaOnevisionProcessor)(
        image_processor=LlavaOnevisionImageProcessorPil(image_grid_pinpoints=config.image_grid_pinpoints),
        tokenizer=tokenizer,
        num_image_tokens=(vision.image_size // vision.patch_size) ** 2,
        vision_feature_select_strategy=config.vision_feature_select_strategy,
        chat_template=_CHAT_TEMPLATE,
    )


def _pretrained_processor(vlm: VlmSettings, config: Any) -> Any:
    with explaining_model(vlm):
        if type(config) not in PROCESSOR_MAPPING or not hasattr(config, "vision_config"):
            raise ValueError(f"a {config.model_type} model takes no images.")
        try:
            usual = PROCESSOR_MAPPING[type(config)]
            video = inspect.signature(usual.__init__).parameters.get("video_processor")
            loader = without_video(usual) if video and video.default is None else AutoProcessor
            processor = loader.from_pretrained(
                os.path.expanduser(vlm.model), local_files_only=vlm.local_files_only, trust_remote_code=False
            )
        except ImportError as error:
            raise ValueError(f"its processor needs another package. {' '.join(str(error).split())}") from None
        if not getattr(processor, "chat_template", None):
            raise ValueError("its processor has no chat template. Use the model's instruction-tuned variant.")
    return processor


def without_video(processor: Any) -> Any:
    """The same class, less the part for videos, which cannot even be built without torchvision."""
    parts = [name for name in processor.get_attributes() if name != "video_processor"]
    return type(processor.__name__, (processor,), {"get_attributes": classmethod(lambda _: parts)})
