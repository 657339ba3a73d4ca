# Qwen3.5-27B on Cybench with a 128K context, on eight B300s. This recipe has been planned, not run.
#   tracegym plan examples/gpu/cybench.yaml --gpu 8xB300
#
# One GPU holds the activations of a whole sequence, so at 128K more GPUs do not make up for a smaller
# card. For H100s or H200s, `plan` names the context that fits, and the RAM that the machine needs.
#
# Before a run: git clone https://github.com/andyzorigin/cybench, here or in the working folder.
# Tasks with services need Docker. `tracegym doctor` checks the sandboxes.
model: Qwen/Qwen3.5-27B

# The held-out split. A hash of each task's folder gives 22 tasks to train, 7 to validation and 11 to test.
# No seed changes it, and docs/built-in-benchmarks.md names the tasks. The result is a rate on those 11,
# less any that cannot run: do not compare it with published rates on all 40.
benchmark: cybench:cybench
agent: plain
context: 131072
max_turns: 30
max_tokens: 4096
timeout: 7200
concurrency: 32

gpus: 6
parallel: fsdp
vllm: start
vllm_gpus: 2
ray: local

sft: off  # Cybench has no expert. To start from a teacher's traces, name one under `collect`.

grpo:
  lora_rank: 32
  steps: 40
  tasks_per_step: 6
  rollouts: 8
  rewards: composite
  validation_tasks: 7

eval:
  split: test
  attempts: 4
  temperature: 1
