# tracegym run examples/babyai/recipe.yaml
model: HuggingFaceTB/SmolLM2-135M-Instruct
benchmark: babyai
max_tokens: 32
timeout: 3600

collect:
  model: expert  # a script that reads only what the model reads
  tasks: 550

sft:  # many large updates, since the model has never seen this game
  epochs: 1
  batch_size: 1
  lora_scale: 24
  learning_rate: 3e-4

grpo: off

eval:
  tasks: 100
