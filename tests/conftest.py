import os

# Strands looks for AWS credentials, and litellm for a price list, unless told not to.
os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
os.environ["LITELLM_LOCAL_MODEL_COST_MAP"] = "True"
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
os.environ["LANGSMITH_TRACING"] = "false"
