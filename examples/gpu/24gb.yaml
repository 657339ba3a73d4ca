# Qwen3-4B with QLoRA on one 24 GB card. This recipe has been planned, not run.
#   tracegym plan examples/gpu/24gb.yaml --gpu 24GB
model: Qwen/Qwen3-4B
benchmark: minictf
agent: langchain
qlora: true
context: 8192
max_turns: 12
max_tokens: 512
timeout: 3600

collect:
  tasks: 1000

sft:
  epochs: 1
  max_length: 8192

grpo:
  rewards: composite
  curriculum: adaptive
  validation_tasks: 32
  steps: 50
  tasks_per_step: 8
  rollouts: 8
