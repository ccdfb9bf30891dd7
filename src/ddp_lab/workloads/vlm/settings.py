"""The keys under `workload.`, and the combinations that make no sense."""

from dataclasses import dataclass
from typing import Any, Literal

from ddp_lab.core.errors import InvalidInput
from ddp_lab.core.job import Job
from ddp_lab.core.schema import MAX_LEARNING_RATE, MAX_SIZE, setting
from ddp_lab.workloads.data.sources import check_source, local_file
from ddp_lab.workloads.huggingface.names import check_model
from ddp_lab.workloads.vlm.assignment import Assignment, check_world_size

Objective = Literal["probe", "answer"]


@dataclass
class VlmSettings:
    model: str = setting(
        "tiny",
        "An image-text model's hub name or folder; or, with random weights and no download, one of "
        "the shapes tiny, llava-onevision-0.5b and llava-onevision-7b.",
    )
    random_weights: bool = setting(False, "Take only the shape and the processor of a hub model or a folder.")
    local_files_only: bool = setting(False, "Never ask the hub.")
    image_processor: dict[str, Any] | None = setting(
        None, "Settings of the model's image processor to change, such as {size:{longest_edge:1024}}."
    )
    freeze_vision: bool = setting(True, "Leave the vision tower untrained. The projector is always trained.")
    gradient_checkpointing: bool = setting(False, "Compute activations again in the backward pass, to save memory.")

    dataset: str | None = setting(
        None, "A ChartQA folder, a hub data set, or a JSONL, JSON, CSV or Parquet file. Null draws charts."
    )
    dataset_config: str | None = setting(None, "The hub data set's config.")
    dataset_split: str = setting("train", "The split of a hub data set, or of a folder that has several.")
    image_column: str | None = setting(None, "The column of images or their paths. Null tries image and imgname.")
    question_column: str | None = setting(None, "The column of questions. Null tries question and query.")
    answer_column: str | None = setting(None, "The column of answers. Null tries answer and label.")
    filter_column: str | None = setting(None, "Keep the rows for which this is true. In a filter_file: correct.")
    filter_file: str | None = setting(None, "A JSONL, JSON, CSV or Parquet file that has the filter's column.")
    filter_key: str | None = setting(
        None, "The column that pairs the filter_file with the data. Null tries index, then image and question."
    )

    assignment: Assignment = setting(
        "skewed",
        "skewed gives rank 0 the largest images and the others the smallest; random and balanced deal the same "
        "rows differently; text_only takes the last rank's images away.",
    )
    samples_per_rank: int = setting(
        2, "Rows in a rank's batch, which it uses in every micro-step.", at_least=1, at_most=MAX_SIZE
    )
    chunk_size: int | None = setting(
        None, "Rows per forward pass. Null or 0 is one with images, and all without.", at_least=0, at_most=MAX_SIZE
    )
    loss: Objective = setting(
        "probe", "probe is the mean of the last two positions' logits; answer the cross-entropy on the answer."
    )
    learning_rate: float = setting(1e-6, "For AdamW.", above=0, at_most=MAX_LEARNING_RATE)
    sync_each_chunk: bool = setting(False, "Wait for the GPU after each chunk, so that an error shows at its chunk.")
    trace_chunks: bool = setting(False, "Write each chunk's entry and exit, with memory, to chunks_rank{r}.csv.")

    def __post_init__(self) -> None:
        # The key workload.loss has the name of the method that the loop calls, and must not hide it.
        self.objective: Objective = vars(self).pop("loss")

    def check(self, job: Job) -> None:
        check_model(self.model, "workload.model")
        check_world_size(self.assignment, job.world_size)
        if self.chunk_size and self.chunk_size > self.samples_per_rank:
            sizes = {1: "1", 2: "1 or 2"}.get(self.samples_per_rank, f"1 to {self.samples_per_rank}")
            raise InvalidInput(
                f"workload.chunk_size={self.chunk_size} is larger than the batch of {self.samples_per_rank}. "
                f"Use {sizes}, or null for the default."
            )
        if self.dataset is not None:
            check_source(self.dataset)
        elif self.filter_column or self.filter_file:
            raise InvalidInput("The drawn charts cannot be filtered. Set workload.dataset, or remove the filter.")
        if self.filter_file is not None:
            local_file(self.filter_file, "workload.filter_file")
        elif self.filter_key is not None:
            raise InvalidInput(f"workload.filter_key={self.filter_key} needs a workload.filter_file. Set one.")
