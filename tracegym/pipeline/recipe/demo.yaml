# What `tracegym demo` runs. The settings were chosen on the validation split, with other seeds than the reported ones.
model: HuggingFaceTB/SmolLM2-135M-Instruct
benchmark: minictf:basic
agent: langchain
max_turns: 7
max_tokens: 64
timeout: 3600
concurrency: 56

collect:
  tasks: 81
  difficulty: [1, 2]

sft:
  epochs: 1
  batch_size: 2
  lora_scale: 16
  learning_rate: 5e-4

grpo:
  difficulty: [2, 3]
  rewards: {binary: 1, milestones: 1}  # milestones favour reading the log over guessing a file
  advantages: tree
  tasks_per_step: 7
  learning_rate: 4e-4
  token_budget: 66000  # failed rollouts are long, so a number of steps would not bound the time

eval:
  tasks: 110
