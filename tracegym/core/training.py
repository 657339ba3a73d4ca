"""The settings of the built-in trainers. They live here so that reading them needs no torch."""

from typing import Literal

from pydantic import Field

from tracegym.core.noun import Settings


class TrainSettings(Settings):
    lora_rank: int = Field(default=16, ge=0, description="The rank of LoRA; 0 trains the full weights.")
    precision: Literal["auto", "fp32", "bf16"] = Field(
        default="auto", description="auto is bf16 on a CUDA GPU that has it, otherwise fp32."
    )
    seed: int = Field(default=0, ge=0, lt=2**32, description="Seeds the weights, the data and the samples.")


class SFTSettings(TrainSettings):
    learning_rate: float | None = Field(
        default=None, gt=0, description="The peak rate. Left out: 5e-4 with LoRA, 2e-5 with full weights."
    )
    epochs: int = Field(default=2, ge=1, description="Passes over the trajectories.")
    batch_size: int = Field(default=4, ge=1, description="Trajectories in an update.")
    max_length: int = Field(default=8192, ge=2, description="A step with more tokens is dropped and counted.")
    min_score: float = Field(default=1.0, description="A scored trajectory below this is left out.")

    @property
    def peak_rate(self) -> float:
        return self.learning_rate or (5e-4 if self.lora_rank else 2e-5)


class GRPOSettings(TrainSettings):
    learning_rate: float | None = Field(
        default=None, gt=0, description="The peak rate. Left out: 6e-5 with LoRA, 2e-6 with full weights."
    )
    steps: int = Field(default=20, ge=1, description="Rounds of rollouts and learning.")
    tasks_per_step: int = Field(default=8, ge=1, description="Tasks in a round.")
    rollouts: int = Field(default=8, ge=2, description="Attempts at each task.")
    temperature: float = Field(default=1.0, gt=0, description="For the rollouts.")
    updates_per_step: int = Field(default=1, ge=1, description="Updates on each round's rollouts.")
    loss_type: Literal["grpo", "dr_grpo", "dapo"] = Field(
        default="dapo", description="How tokens are weighted."
    )
    beta: float = Field(default=0.0, ge=0, description="The weight of the KL term.")
    epsilon: float = Field(default=0.2, gt=0, description="How far below 1 the ratio is clipped.")
    epsilon_high: float = Field(default=0.2, gt=0, description="How far above 1 the ratio is clipped.")
    scale_rewards: bool = Field(default=True, description="Divide advantages by their group's deviation.")
    validation_tasks: int = Field(
        default=0, ge=0, description="Keep the weights that solve most of this many validation tasks."
    )
    validate_every: int = Field(default=5, ge=1, description="Rounds between validations.")

    @property
    def peak_rate(self) -> float:
        return self.learning_rate or (6e-5 if self.lora_rank else 2e-6)
