# Qwen3-8B with LoRA on one 80 GB card, which it shares with vLLM. This recipe has been planned, not run.
#   tracegym plan examples/gpu/80gb.yaml --gpu 80GB
model: Qwen/Qwen3-8B
benchmark: minictf
agent: langchain
context: 16384
max_turns: 16
max_tokens: 1024
timeout: 3600

vllm: start
vllm_memory: 0.4

collect:
  tasks: 2000

sft:
  epochs: 1
  max_length: 16384

grpo:
  rewards: composite
  curriculum: adaptive
  validation_tasks: 32
  steps: 100
  tasks_per_step: 16
  rollouts: 8
