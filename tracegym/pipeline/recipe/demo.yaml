# What `tracegym demo` runs. The settings come from validation runs, with other seeds than the reported ones.
model: HuggingFaceTB/SmolLM2-135M-Instruct
benchmark: minictf:basic
agent: langchain
max_turns: 7
max_tokens: 64
timeout: 3600
concurrency: 56

collect:
  tasks: 160
  difficulty: 1

sft:
  epochs: 1
  batch_size: 2
  lora_scale: 16
  learning_rate: 5e-4

grpo:
  difficulty: [2, 3]  # no teacher shows these, so GRPO has nothing but the rewards
  rewards: {binary: 1, milestones: 1}  # milestones favour reading the log over guessing a file
  advantages: tree
  max_turns: 6  # the longest solution
  tasks_per_step: 7
  learning_rate: 4e-4
  steps: 10
  token_budget: 62000  # failed rollouts are long, so the steps alone would not bound the time

eval:
  tasks: 110
