"""The helpers that engine teams write by hand today, such as `compare_logprobs`, on top of the flow."""
