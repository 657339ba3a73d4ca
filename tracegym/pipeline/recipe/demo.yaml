# What `tracegym demo` runs. The settings were chosen on the validation split, with other seeds than the reported ones.
model: HuggingFaceTB/SmolLM2-135M-Instruct
benchmark: minictf:basic
agent: langchain
max_turns: 7
max_tokens: 64
timeout: 3600
concurrency: 56

collect:
  tasks: 384
  difficulty: 1

sft:
  epochs: 1
  learning_rate: 1e-3

grpo:
  difficulty: [2, 3]  # no teacher shows these, so GRPO has nothing but the verifier
  steps: 10
  tasks_per_step: 7
  learning_rate: 2.5e-4
  validation_tasks: 21
  validate_every: 10

eval:
  tasks: 110
