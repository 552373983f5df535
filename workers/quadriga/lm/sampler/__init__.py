"""The batched sampler, which continues prompts with a key-value cache."""
