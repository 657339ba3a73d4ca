"""The built-in trace formats, a module for each. One is imported only when it is used.

`files` finds the records in a file, a format makes trajectories of them with the help of `conversion`, and
`importing` puts those in a store.
"""

from tracegym.core.hooks import Lazy, Offers

#: In the order in which they are asked about a record: the most general is last.
BUILT_IN: Offers = {
    "native": Lazy(f"{__name__}.native:Native", "tracegym's own JSONL trace, which loses nothing."),
    "atif": Lazy(f"{__name__}.atif:Atif", "Harbor's Agent Trajectory Interchange Format."),
    "inspect": Lazy(f"{__name__}.inspect_log:InspectLog", "Inspect's .json and .eval logs. Import only."),
    "otel": Lazy(f"{__name__}.otel:Otel", "OpenTelemetry: GenAI and OpenInference spans. Import only."),
    "sharegpt": Lazy(f"{__name__}.sharegpt:ShareGpt", "ShareGPT conversations, with tool calls."),
    "openai": Lazy(f"{__name__}.openai:OpenAi", "OpenAI chat conversations, and logs of requests."),
    "trl": Lazy(f"{__name__}.trl:Trl", "A dataset for TRL's SFTTrainer: a conversation a row."),
    "trl-steps": Lazy(f"{__name__}.trl:TrlSteps", "A prompt-completion dataset for TRL: a model call a row."),
}
